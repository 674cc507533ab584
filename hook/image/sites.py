"""What a root has at the places where a plan would put something."""

from __future__ import annotations

import os
import stat

from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence

    from hook.image.root import Image


class Sites(Record):
    is_read_only: bool
    # Where the entries that must stay visible really are. Their last names are not followed.
    visible: Sequence[str]
    # Where each mount point really is, and what those are that exist.
    real: Mapping[str, str]
    is_directory: Mapping[str, bool]


def survey(image: Image, visible: Sequence[str], mount_points: Sequence[str]) -> Sites:
    found = {path: status for path in mount_points if (status := image.status(path))}
    return Sites(
        bool(os.fstatvfs(image.fd).f_flag & os.ST_RDONLY),
        [
            f"{real}/{name}"
            for parent, names in _by_parent(visible).items()
            for real in [image.resolve(f"{parent}/").rstrip("/")]
            for name in names
        ],
        {path: image.resolve(path) for path in mount_points},
        {path: stat.S_ISDIR(status.st_mode) for path, status in found.items()},
    )


def occupants(image: Image, paths: Iterable[str]) -> dict[str, bool]:
    """The paths that are directories (True) or files with something in them (False)."""
    found = {}
    for parent, names in _by_parent(paths).items():
        for name, status in image.entries(parent, names).items():
            if stat.S_ISDIR(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_size):
                found[f"{parent}/{name}"] = stat.S_ISDIR(status.st_mode)
    return found


def _by_parent(paths: Iterable[str]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for parent, _, name in (path.rpartition("/") for path in paths):
        names.setdefault(parent, []).append(name)
    return names
