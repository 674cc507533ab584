"""What the devices of a CDI spec add to an OCI spec, as an engine would have it."""

from __future__ import annotations

import os
import stat

from hook.driver.nodes import Node
from hook.errors import DeviceError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from hook.config.cdi_specs import Edits
    from hook.oci import Spec
    from hook.request.model import CdiDevice

_KINDS = {stat.S_IFCHR: "c", stat.S_IFBLK: "b", stat.S_IFIFO: "p"}


def edits(devices: Sequence[CdiDevice], spec: Spec) -> tuple[dict[str, list[Any]], list[Node]]:
    """What to append to each list of the spec, and the nodes that may be read and written.

    What is there already is left out: the engine may have resolved the same annotation.
    """
    added: dict[str, list[Any]] = {}
    granted = []
    taken = {str(device.get("path")) for device in spec.items("linux.devices", dict)}

    def add(field: str, item: object) -> None:
        # A variable must come last to win.
        is_there = field != "process.env" and item in spec.get(field, list)
        if not is_there and item not in added.setdefault(field, []):
            added[field].append(item)

    for device in devices:
        for part in (device.common, device.edits):
            for variable in part.get("env", ()):
                add("process.env", variable)
            for node in (one for one in part.get("deviceNodes", ()) if one["path"] not in taken):
                entry, access = _node(node, device, spec), node.get("permissions", "rwm")
                taken.add(node["path"])
                add("linux.devices", entry)
                numbers = {key: entry[key] for key in ("type", "major", "minor")}
                if entry["type"] in ("b", "c"):
                    add("linux.resources.devices", {"allow": True, **numbers, "access": access})
                if entry["type"] == "c" and "r" in access and "w" in access:
                    source = node.get("hostPath", node["path"])
                    granted.append(
                        Node(node["path"], entry["major"], entry["minor"], source=source)
                    )
            for mount in part.get("mounts", ()):
                rest = {key: mount[key] for key in ("type", "options") if key in mount}
                add(
                    "mounts",
                    {"destination": mount["containerPath"], "source": mount["hostPath"], **rest},
                )
            for hook in part.get("hooks", ()):
                add(
                    f"hooks.{hook['hookName']}",
                    {key: hook[key] for key in hook if key != "hookName"},
                )
            for gid in filter(None, part.get("additionalGids", ())):
                add("process.user.additionalGids", gid)
    return {field: items for field, items in added.items() if items}, granted


def sort_mounts(spec: Spec) -> None:
    """As an engine does after such edits, so that a directory does not hide a volume inside it."""
    mounts = spec.items("mounts", dict)
    mounts.sort(key=lambda mount: os.path.normpath(str(mount.get("destination"))).count("/"))


def _node(node: Edits, device: CdiDevice, spec: Spec) -> dict[str, Any]:
    """What the CDI spec leaves out comes from the host's node, and the owner from the process."""
    entry = {"major": 0, "minor": 0, **node}
    source = entry.pop("hostPath", node["path"])
    entry.pop("permissions", None)
    for name in ("uid", "gid"):
        entry.setdefault(name, spec.get(f"process.user.{name}", int))
    status = os.stat(source) if os.path.exists(source) else None
    kind = _KINDS.get(stat.S_IFMT(status.st_mode)) if status else None
    if status and kind:
        entry.setdefault("fileMode", stat.S_IMODE(status.st_mode))
    if "type" in node and (entry["major"] or node["type"] == "p"):
        return entry
    if not status or not kind or entry.setdefault("type", kind) != kind:
        raise DeviceError(
            f"{device.name} needs the node {source}, which the host does not have",
            f"load its driver, or generate {device.spec} again",
        )
    if not entry["major"]:
        entry["major"], entry["minor"] = os.major(status.st_rdev), os.minor(status.st_rdev)
    return entry
