"""The record of what a container has.

It is an attribute of the cgroup: the container cannot forge it, and it goes when that does. The
shim puts the same keys in the spec, and those count until something writes the attribute.
"""

from __future__ import annotations

import os

from hook import jsonio
from hook.driver.gpus.inventory import Inventory
from hook.driver.nodes import Node
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence
    from typing import Any

    from hook.driver.gpus.inventory import Gpu, Mig
    from hook.plan.model import Plan
    from hook.request.model import Request

# Only `nodes` is required, and keys may be added without a new format.
FORMAT = 1
DEVICES, DRIVER = "devices", "driver"
# For a GPU that has no node with a number in its name.
_NO_MINOR = -1
_ATTRIBUTE = "trusted.gpuhook.grant"
_WORD_LISTS = ("capabilities", "mig_management", "without", "earlier_versions")


class Grant(Record):
    nodes: Sequence[Node] = ()
    # The UUID of each GPU and MIG device, with the minor that the GPU had when it was given.
    devices: Mapping[str, int] = {}
    # Of the driver directory. "" if the container has none from the host.
    version: str = ""
    # As in the request.
    capabilities: Sequence[str] = ()
    mig_management: Sequence[str] = ()
    without: Sequence[str] = ()
    # The device and inode of its root, which its processes could leave for another.
    root: Sequence[int] = ()
    # Taken away since the start, and to be kept away. These numbers outweigh `nodes`.
    revoked: Sequence[Node] = ()
    # Drivers that it had before, whose libraries its processes may still have loaded.
    earlier_versions: Sequence[str] = ()
    # DEVICES, or DRIVER for that too, while the container is being changed to match this record.
    unfinished: str = ""

    def held(self) -> list[Node]:
        revoked = numbers(self.revoked)
        return [node for node in self.nodes if (node.major, node.minor) not in revoked]

    def encode(self) -> dict[str, Any]:
        fields = {name: value for name in self._fields if (value := getattr(self, name))}
        for name in {"nodes", "revoked"} & {"nodes", *fields}:
            fields[name] = [[node.path, node.major, node.minor] for node in getattr(self, name)]
        return {"format": FORMAT, **fields}


def numbers(nodes: Iterable[Node]) -> set[tuple[int, int]]:
    return {(node.major, node.minor) for node in nodes}


def name_of(gpu: Gpu, mig: Mig | None = None) -> str:
    return mig.uuid if mig else gpu.name()


def devices_of(plan: Plan, request: Request) -> dict[str, int]:
    named = Inventory(plan.gpus).look_up(request.devices).values()
    chosen = [(gpu, None) for gpu in plan.gpus] if "all" in request.devices else named
    return {name_of(gpu, mig): _NO_MINOR if gpu.minor is None else gpu.minor for gpu, mig in chosen}


def of(plan: Plan, request: Request, rootfs: str) -> Grant:
    try:
        status = os.stat(rootfs)
        root = [status.st_dev, status.st_ino]
    except OSError:
        root = []  # The applier names the fault.
    return Grant(
        plan.nodes,
        devices_of(plan, request),
        plan.version if plan.view.directory else "",
        plan.capabilities,
        request.mig_management,
        plan.without,
        root,
    )


def decode(record: Any) -> Grant | None:
    """None for anything but a record of a format that we know."""
    try:
        if record["format"] != FORMAT:
            return None
        given = Grant(
            _nodes(record["nodes"]),
            {str(name): int(minor) for name, minor in record.get("devices", {}).items()},
            str(record.get("version", "")),
            root=[*map(int, record.get("root", ()))],
            revoked=_nodes(record.get("revoked", ())),
            unfinished=str(record.get("unfinished", "")),
            **{name: [*map(str, record.get(name, ()))] for name in _WORD_LISTS},
        )
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        return None
    return given if given.nodes or given.revoked else None


def _nodes(rows: Any) -> list[Node]:
    return [
        Node(str(path), int(major), int(minor), source=str(path)) for path, major, minor in rows
    ]


def read(cgroup: str) -> Grant | None:
    try:
        return decode(jsonio.loads(os.getxattr(cgroup, _ATTRIBUTE)))
    except (OSError, ValueError):
        return None


def write(cgroup: str, given: Grant) -> None:
    os.setxattr(cgroup, _ATTRIBUTE, jsonio.dumps(given.encode()))
