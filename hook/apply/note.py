"""The shim's note in a spec: what it added, so that a second run can take that out first."""

from __future__ import annotations

import os
import stat

from hook import files, jsonio
from hook.oci import SHIM_FIELD
from hook.places import HOOK_NAMES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from hook.oci import Spec

FORMAT = 1


class Additions:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._added: dict[str, list[Any]] = {}

    def extend(self, field: str, items: Sequence[Any]) -> None:
        if not items:
            return
        existing = self._spec.get(field, list)
        parent = self._spec.document
        *path, name = field.split(".")
        for step in path:
            parent[step] = parent.get(step) or {}
            parent = parent[step]
        parent[name] = [*existing, *items]
        self._added.setdefault(field, []).extend(items)

    def note(self, nodes: object, pending: Sequence[str]) -> None:
        """`pending` is what is left for `gpuhook prestart --finish`: "files", "access" or both."""
        note = {"format": FORMAT, "nodes": nodes, "added": self._added, "pending": pending}
        self._spec.document[SHIM_FIELD] = note


def undo(spec: Spec) -> bool:
    """Take out what an earlier run added. False if there was none."""
    if SHIM_FIELD not in spec.document:
        return False
    for field, items in spec.get(f"{SHIM_FIELD}.added", dict).items():
        present = spec.get(field, list)
        present.reverse()
        for item in items if isinstance(items, list) else ():
            if item in present:
                present.remove(item)
        present.reverse()
    del spec.document[SHIM_FIELD]
    return True


def is_gpu_hook(hook: dict[str, Any]) -> bool:
    """Whether a hook entry is ours or NVIDIA's, asking by the container's environment."""
    name, args = os.path.basename(str(hook.get("path"))), hook.get("args")
    return name in HOOK_NAMES or (
        name == "gpuhook" and isinstance(args, list) and "prestart" in args
    )


def drop_gpu_hooks(spec: Spec) -> None:
    """The shim has done their work."""
    for stage in ("hooks.prestart", "hooks.createRuntime"):
        hooks = spec.items(stage, dict)
        hooks[:] = [hook for hook in hooks if not is_gpu_hook(hook)]


def save(spec: Spec) -> None:
    path = os.path.realpath(spec.path) if os.path.islink(spec.path) else spec.path
    status = os.stat(path)
    owner = (status.st_uid, status.st_gid) if os.geteuid() == 0 else None
    files.write_atomic(path, jsonio.dumps(spec.document), stat.S_IMODE(status.st_mode), owner)
