"""Letting a container open its devices."""

from __future__ import annotations

import cgroups
from hook import files, log
from hook.apply import grant as grants
from hook.driver import nodes as host_nodes
from hook.errors import ContainerError, describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from hook.apply.grant import Grant
    from hook.driver.nodes import Node
    from hook.oci import Spec

ACCESS = "rw"


def rule_for(node: Node) -> cgroups.Rule:
    return cgroups.Rule("c", node.major, node.minor, ACCESS)


def subgroup(spec: Spec | None) -> str:
    """The child of its systemd scope in which crun puts a container."""
    name = spec.get("annotations", dict).get("run.oci.systemd.subgroup") if spec else None
    return name or "container"


def grant(pid: int, given: Grant, guard: bool, spec: Spec | None) -> None:
    """Add to what a container has that is being started."""
    if spec and files.read_text(f"/proc/{pid}/cgroup") == files.read_text("/proc/self/cgroup"):
        return  # The runtime manages no cgroups, and this one is its caller's.
    try:
        grant_to(cgroups.locate(pid, subgroup(spec)), given, guard, spec)
    except OSError as error:
        raise ContainerError(f"cannot allow the devices in the cgroup: {describe(error)}") from None


def guard(pid: int) -> None:
    try:
        cgroups.guard(cgroups.locate(pid))
    except OSError as error:
        raise ContainerError(f"cannot guard the cgroup: {describe(error)}") from None


def grant_to(cgroup: cgroups.Cgroup, given: Grant, guard: bool, spec: Spec | None) -> None:
    if cgroup.unit:
        host_nodes.link_by_number(given.nodes)
    cgroups.allow(cgroup, [*map(rule_for, given.nodes)], policy=policy_of(spec), guard=guard)
    if earlier := grants.read(cgroup.path):
        nodes = {node.path: node for node in (*earlier.nodes, *given.nodes)}
        given = given.replace(nodes=[*nodes.values()], devices={**earlier.devices, **given.devices})
    try:
        grants.write(cgroup.path, given)
    except OSError as error:
        log.event("info", "start", f"the grant could not be noted: {describe(error)}")


def enforce(cgroup: cgroups.Cgroup, given: Grant, guard: bool, spec: Spec | None) -> None:
    """Make the rules of a running container say what its grant does."""
    if cgroup.unit:
        host_nodes.link_by_number(given.held())
    allowed, withheld = [*map(rule_for, given.held())], [*map(rule_for, given.revoked)]
    cgroups.set_grant(cgroup, allowed, withheld, policy=policy_of(spec), guard=guard)


def policy_of(spec: Spec | None) -> list[cgroups.Rule] | None:
    """The spec's device list, or None when there is no telling what the runtime made of it."""
    if spec is None:
        return None
    try:
        return [parse_rule(entry) for entry in spec.items("linux.resources.devices", dict)]
    except ValueError:
        return None


def parse_rule(entry: dict[str, Any]) -> cgroups.Rule:
    kind = entry.get("type") or "a"
    allow = entry.get("allow") is True
    if kind == "a" and not allow:
        return cgroups.Rule("a", None, None, "rwm", allow)
    major, minor = (None if entry.get(key) == -1 else entry.get(key) for key in ("major", "minor"))
    return cgroups.Rule(kind, major, minor, entry.get("access") or "", allow)


def spec_rule(node: Node) -> dict[str, object]:
    return {"allow": True, "type": "c", "major": node.major, "minor": node.minor, "access": ACCESS}
