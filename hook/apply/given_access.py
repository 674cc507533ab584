"""Making the access last that an engine gave from a CDI spec. No device is added.

The runtime knows those rules, but systemd may not: some releases of runc leave out a device that
has no link in /dev/char. And a reload opens the same gaps as for any other container.
"""

from __future__ import annotations

import os

import cgroups
from hook import files, log, oci, paths
from hook.apply import access
from hook.apply.grant import Grant
from hook.driver.nodes import Node
from hook.errors import GpuhookError, describe
from hook.linux import syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hook.config import Config

_NODES = ("/dev/nvidia", "/dev/dri/")


def given_nodes(spec: oci.Spec) -> list[Node]:
    """The GPU nodes that the spec both lists and allows. None, if it restricts nothing."""
    policy = access.policy_of(spec)
    if not policy or oci.allows_everything(spec.items("linux.resources.devices", dict)):
        return []
    nodes = [
        Node(path, device.get("major", 0), device.get("minor", 0), source=path)
        for device in spec.items("linux.devices", dict)
        if device.get("type") == "c" and (path := str(device.get("path"))).startswith(_NODES)
    ]
    return [node for node in nodes if cgroups.permits(policy, access.rule_for(node))]


def keep(pid: int, spec: oci.Spec, config: Config) -> None:
    """From the runtime's own namespaces."""
    if nodes := _to_keep(spec, config):
        access.grant(pid, Grant(nodes), config.guard_cgroup, spec)


def keep_from_inside(pid: int, spec: oci.Spec, config: Config) -> None:
    """From a createContainer hook, which is in the container's cgroup and has the host's mounts.

    The container has its devices already, so it starts even if this fails.
    """
    try:
        if not os.path.isdir("/run/systemd/system") or not (nodes := _to_keep(spec, config)):
            return
        # In the container's cgroup namespace, its own cgroup would read as the top.
        with files.Descriptor(os.open("/proc/1/ns/cgroup", os.O_RDONLY)) as hosts:
            syscalls.setns(hosts, 0)
        cgroup = cgroups.locate(pid, access.subgroup(spec))
        # Any other scope is the engine's, or a login session's.
        if cgroup.unit.endswith(f"{_scope_name(spec)}.scope"):
            access.grant_to(cgroup, Grant(nodes), config.guard_cgroup, spec)
    except (OSError, ValueError, GpuhookError) as error:
        log.to_stderr(f"nvidia-cdi-hook: warning: GPU access may not last: {describe(error)}")


def _to_keep(spec: oci.Spec, config: Config) -> list[Node]:
    return [] if config.no_cgroups or paths.is_rootless() else given_nodes(spec)


def _scope_name(spec: oci.Spec) -> str:
    """Under the systemd cgroup driver the path is SLICE:PREFIX:NAME."""
    path = spec.get("linux.cgroupsPath", str)
    return path.rpartition(":")[2] if path.count(":") == 2 else "/"
