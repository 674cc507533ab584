"""The shim's record in a spec: what it added, so that a second run can take that out first."""

from __future__ import annotations

import os
import stat

from hook import files, jsonio
from hook.oci import SHIM_FIELD
from hook.programs import HOOK_NAMES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any

    from hook.apply.grant import Grant
    from hook.oci import Spec

FORMAT = 1


def add(
    spec: Spec,
    edits: Mapping[str, Sequence[Any]],
    container_id: str,
    given: Grant,
    pending: Sequence[str] = (),
    **more: object,
) -> None:
    """Append to the spec's lists, and record that. `pending` is left for `prestart --finish`."""
    # With the id, since a bundle can be used again while this container runs.
    fresh = {"format": FORMAT, "id": container_id, "added": {}, "nodes": []}
    record = spec.document.setdefault(SHIM_FIELD, fresh)
    fields = given.encode()
    record.update(fields, nodes=[*record["nodes"], *fields["nodes"]], pending=pending, **more)
    for field, items in edits.items():
        existing = spec.get(field, list)
        parent = spec.document
        *path, name = field.split(".")
        for step in path:
            parent[step] = parent.get(step) or {}
            parent = parent[step]
        parent[name] = [*existing, *items]
        record["added"].setdefault(field, []).extend(items)


def undo(spec: Spec) -> None:
    """Take out what an earlier run added."""
    for field, items in spec.get(f"{SHIM_FIELD}.added", dict).items():
        present = spec.get(field, list)
        present.reverse()
        for item in items if isinstance(items, list) else ():
            if item in present:
                present.remove(item)
        present.reverse()
    spec.document.pop(SHIM_FIELD, None)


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
