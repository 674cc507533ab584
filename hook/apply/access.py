"""Letting a container open its devices, and noting what was granted for `check` and `repair`.

The note is an attribute of the cgroup: the container cannot forge it, and it goes when that does.
"""

from __future__ import annotations

import os

import cgroups
from hook import files, jsonio, log
from hook.driver import nodes as host_nodes
from hook.driver.nodes import Node
from hook.errors import ContainerError, describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from hook.oci import Spec

ACCESS = "rw"
FORMAT = 1
_ATTRIBUTE = "trusted.gpuhook.grant"


def rule_for(node: Node) -> cgroups.Rule:
    return cgroups.Rule("c", node.major, node.minor, ACCESS)


def subgroup(spec: Spec | None) -> str:
    """The child of its systemd scope in which crun puts a container."""
    name = spec.get("annotations", dict).get("run.oci.systemd.subgroup") if spec else None
    return name or "container"


def grant(pid: int, nodes: Sequence[Node], guard: bool, spec: Spec | None) -> None:
    if spec and files.read_text(f"/proc/{pid}/cgroup") == files.read_text("/proc/self/cgroup"):
        return  # The runtime manages no cgroups, and this one is its caller's.
    try:
        grant_to(cgroups.locate(pid, subgroup(spec)), nodes, guard, spec)
    except OSError as error:
        raise ContainerError(f"cannot allow the devices in the cgroup: {describe(error)}") from None


def grant_to(cgroup: cgroups.Cgroup, nodes: Sequence[Node], guard: bool, spec: Spec | None) -> None:
    if cgroup.unit:
        host_nodes.link_by_number(nodes)
    rules = [rule_for(node) for node in nodes]
    cgroups.allow(cgroup, rules, policy=policy_of(spec), guard=guard)
    known = {node.path: node for node in (*noted(cgroup), *nodes)}
    note = {"format": FORMAT, "nodes": encode(list(known.values()))}
    try:
        os.setxattr(cgroup.path, _ATTRIBUTE, jsonio.dumps(note))
    except OSError as error:
        log.event("info", "start", f"the grant could not be noted: {describe(error)}")


def noted(cgroup: cgroups.Cgroup) -> list[Node]:
    try:
        return decode(jsonio.loads(os.getxattr(cgroup.path, _ATTRIBUTE)))
    except (OSError, ValueError):
        return []


def encode(nodes: Sequence[Node]) -> list[list[object]]:
    return [[node.path, node.major, node.minor] for node in nodes]


def decode(note: Any) -> list[Node]:
    """The nodes in a cgroup's note, or in the shim's record."""
    try:
        rows = note["nodes"] if note["format"] == FORMAT else []
        return [
            Node(str(path), int(major), int(minor), source=str(path)) for path, major, minor in rows
        ]
    except (LookupError, TypeError, ValueError):
        return []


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
