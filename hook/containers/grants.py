"""What a running container was granted, from sources that it cannot write."""

from __future__ import annotations

import os
import stat

import cgroups
from hook import oci, pipeline, request
from hook.apply import access, note
from hook.config import Config
from hook.config.settings import CAPABILITIES
from hook.containers.discovery import Container
from hook.driver.nodes import Node
from hook.image.confined import Root
from hook.oci import Spec
from hook.request import Request, capabilities, devices


def granted(container: Container, config: Config) -> list[Node]:
    """Empty for a container with no GPU. Raises GpuhookError when there is no telling."""
    spec = container.spec
    nodes = access.noted(container.cgroup)
    if spec and oci.SHIM_FIELD in spec.document:
        nodes += access.decode(spec.document[oci.SHIM_FIELD]) if not config.no_cgroups else []
    elif spec:
        nodes += _from_device_list(spec) + ([] if nodes else _from_hook(container, spec, config))
    return list({node.path: node for node in nodes}.values())


def _from_device_list(spec: Spec) -> list[Node]:
    """CDI, NVIDIA's runtime and the device plugin put the nodes and their rules in the spec."""
    if access.allows_everything(spec.items("linux.resources.devices", dict)):
        return []  # It lists every device of the host, and has asked for none.
    policy = access.policy_of(spec) or []
    nodes = [
        Node(path, device.get("major", 0), device.get("minor", 0), source=path)
        for device in spec.items("linux.devices", dict)
        if device.get("type") == "c"
        and (path := str(device.get("path"))).startswith(("/dev/nvidia", "/dev/dri/"))
    ]
    if not any(node.path.startswith("/dev/nvidia") for node in nodes):
        return []
    return [node for node in nodes if cgroups.permits(policy, access.rule_for(node))]


def _from_hook(container: Container, spec: Spec, config: Config) -> list[Node]:
    """NVIDIA's hook keeps no record: this is what the spec asked for and the container has."""
    asked = _hook_request(spec, config)
    if asked is None or config.no_cgroups:
        return []
    with Root(f"/proc/{container.pid}/root") as root:
        if root.status("/dev/nvidiactl") is None:
            return []  # The hook left it untouched.
        asked = asked.replace(requirements=(), needed=())
        plan = pipeline.plan_for(asked, config.replace(wait_seconds=0, load_kmods=False))
        return [node for node in plan.nodes if _has(root, node)]


def _hook_request(spec: Spec, config: Config) -> Request | None:
    for hook in (*spec.items("hooks.prestart", dict), *spec.items("hooks.createRuntime", dict)):
        if note.is_gpu_hook(hook):
            return request.from_spec(spec, config)
        # `ctr run --gpus` and nerdctl call the CLI through containerd.
        args = [str(word) for word in hook.get("args") or ()]
        calls_cli = any(os.path.basename(word) == "nvidia-container-cli" for word in args)
        if calls_cli and "configure" in args and "--no-cgroups" not in args:
            lists = [word.partition("=")[2] for word in args if word.startswith("--device=")]
            flagged = [name for name in CAPABILITIES if f"--{name}" in args]
            chosen = capabilities.with_implied(flagged, config)
            return Request(devices.normalise(devices.split(lists)) or (), chosen, ())
    return None


def _has(root: Root, node: Node) -> bool:
    status = root.status(node.path)
    return (
        status is not None
        and stat.S_ISCHR(status.st_mode)
        and status.st_rdev == os.makedev(node.major, node.minor)
    )
