"""Reading a request from what an engine took out of our CDI spec."""

from __future__ import annotations

from hook.config.cdi_specs import WITHOUT_VARIABLE
from hook.request import environment
from hook.request.model import CDI

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hook.oci import Spec
    from hook.request.model import Asked, GivenNodes

# How the paths begin of the nodes that lead to a GPU, on any platform.
GPU_NODES = ("/dev/nvidia", "/dev/nvgpu/", "/dev/nvhost-", "/dev/nvmap", "/dev/dxg")


def identity_variable(node_path: str) -> str:
    """A CDI device sets this to the identity of what that node stood for."""
    return "GPUHOOK_CDI_" + node_path.rpartition("/")[2].replace("-", "_").upper()


def read(spec: Spec, is_rootless: bool) -> Asked:
    """An image can set the identity variables too. So one counts only if its node is in the spec,
    and the plan refuses to go beyond those nodes."""
    env, given = spec.environment(), _given_nodes(spec, is_rootless)
    named = [env[name] for name in sorted(map(identity_variable, given)) if name in env]
    without = [
        word
        for hook in spec.items("hooks.createRuntime", dict)
        for variable in hook.get("env") or ()
        if str(variable).startswith(f"{WITHOUT_VARIABLE}=")
        for word in variable.partition("=")[2].split(",")
    ]
    asked = environment.needs_of_image(spec, env, CDI)
    return asked.replace(named=named, given_nodes=given, without=without)


def _given_nodes(spec: Spec, is_rootless: bool) -> GivenNodes:
    nodes: dict[str, tuple[object, object] | None] = {
        str(device.get("path")): (device.get("major"), device.get("minor", 0))
        for device in spec.items("linux.devices", dict)
    }
    if is_rootless:  # Podman then turns a device into a mount.
        nodes |= {target: None for source, target in spec.mounts() if source.endswith(target)}
    return {path: numbers for path, numbers in nodes.items() if path.startswith(GPU_NODES)}
