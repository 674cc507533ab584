"""The hook in our own spec. The engine has added the nodes; this adds the driver, and makes the
device rules last."""

from __future__ import annotations

from hook import cdi, log, oci, pipeline, places, request
from hook.errors import DeviceError
from hook.request import devices

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hook.config import Config
    from hook.plan import Plan
    from hook.request import Request

    # By path, the major and minor. A node that came as a mount has none.
    Given = dict[str, tuple[object, object] | None]

_OUT_OF_DATE = "the CDI spec is out of date; run `gpuhook refresh`, or generate it again"


def run() -> int:
    return pipeline.run_hook(_inject)


def _inject(state: oci.State, spec: oci.Spec) -> None:
    config, broken = pipeline.load_config()
    if broken:
        raise broken
    log.Sinks.debug_file = config.hook_log
    rootfs = spec.rootfs()
    given = given_nodes(spec)
    asked = request_of(spec, given, config)
    if asked is None:
        return
    try:
        plan = pipeline.plan_for_start(asked, config)
    except DeviceError as error:
        raise DeviceError(f"{error.args[0].partition(';')[0]}: {_OUT_OF_DATE}") from None
    if plan is None:
        return
    check_nodes(plan, given)
    from hook.apply import access, live

    if oci.SHIM_FIELD not in spec.document:
        live.apply_files(plan, state.pid, rootfs, spec.get("linux.mountLabel", str))
    access.grant(state.pid, plan.nodes, config, spec)


def request_of(spec: oci.Spec, given: Given, config: Config) -> Request | None:
    """The devices that the engine gave, with the image's requirements, and nothing more.

    An image can set the identity variables too. So one counts only if its node is in the spec,
    and `check_nodes` refuses a plan that goes beyond those.
    """
    env = spec.environment()
    variables = sorted(map(cdi.identity_variable, given))
    names = [env[variable] for variable in variables if variable in env]
    dropped = ("NVIDIA_MIG_", "NVIDIA_IMEX_", f"{devices.VARIABLE}=")
    process = spec.document["process"]
    original = spec.items("process.env", str)
    process["env"] = [entry for entry in original if not entry.startswith(dropped)]
    process["env"].append(f"{devices.VARIABLE}=none")
    by_variable = config.replace(
        accept_envvar_unprivileged=True, accept_volume_mounts=False, swarm_resource=()
    )
    asked = request.from_spec(spec, by_variable, every_capability=True)
    process["env"] = original
    return asked and asked.replace(devices=tuple(dict.fromkeys(names)), features=())


def check_nodes(plan: Plan, given: Given) -> None:
    for node in plan.nodes:
        name = node.path.rpartition("/")[2].removeprefix("nvidia").removeprefix("-cap")
        if not name.isdigit():
            continue
        if node.path not in given:
            raise DeviceError(f"the device that was asked for is now {node.path}: {_OUT_OF_DATE}")
        # An engine can put any node at any path, as with --device /dev/nvidia3:/dev/nvidia0.
        if given[node.path] not in (None, (node.major, node.minor)):
            raise DeviceError(
                f"the container's {node.path} is not the host's; give each device its own name, "
                "or run `gpuhook refresh`"
            )


def given_nodes(spec: oci.Spec) -> Given:
    """Without root, Podman turns a device into a mount."""
    nodes: Given = {
        str(device.get("path")): (device.get("major"), device.get("minor", 0))
        for device in spec.items("linux.devices", dict)
    }
    if places.is_rootless():
        nodes |= {target: None for source, target in spec.mounts() if source.endswith(target)}
    return {path: numbers for path, numbers in nodes.items() if path.startswith("/dev/nvidia")}
