"""What a root has at the places where a plan would put something."""

from __future__ import annotations

import os
import stat

from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence

    from hook.image.root import Image

DIRECTORY, FILE, EMPTY, OTHER = "directory", "file", "empty", "other"


class Sites(Record):
    is_read_only: bool
    # Where the entries that must stay visible really are. Their last names are not followed.
    visible: Sequence[str]
    # Where each mount point really is, and what those are that exist.
    real: Mapping[str, str]
    is_directory: Mapping[str, bool]
    # For a mount point with links in its path, every place that the path leads through.
    trails: Mapping[str, Sequence[str]] = {}
    # The mount points that are links themselves.
    links: Sequence[str] = ()


class Occupant(Record):
    # For a link, the kind of what it leads to. OTHER if that is nothing, or out of reach.
    kind: str
    # For a link, what it says, and where that leads in the end.
    target: str = ""
    real: str = ""


def survey(image: Image, visible: Sequence[str], mount_points: Sequence[str]) -> Sites:
    found = {path: status for path in mount_points if (status := image.status(path))}
    real = {path: image.resolve(path) for path in mount_points}
    indirect = [path for path in mount_points if real[path] != path]
    return Sites(
        bool(os.fstatvfs(image.fd).f_flag & os.ST_RDONLY),
        [
            f"{parent}/{name}"
            for written, names in _by_parent(visible).items()
            for parent in [image.resolve(f"{written}/").rstrip("/")]
            for name in names
        ],
        real,
        {path: stat.S_ISDIR(status.st_mode) for path, status in found.items()},
        {path: image.trail(path) for path in indirect},
        [path for path in indirect if image.link_target(*os.path.split(path))],
    )


def real_parents(image: Image, paths: Iterable[str]) -> dict[str, str]:
    """Each path's directory, with no link left in it. One on a volume stays as it is."""
    return {parent: _real(image, f"{parent}/") or parent for parent in _by_parent(paths)}


def occupants(image: Image, paths: Iterable[str]) -> dict[str, Occupant]:
    found = {}
    for parent, names in _by_parent(paths).items():
        for name, status in image.entries(parent, names).items():
            path = f"{parent}/{name}"
            if stat.S_ISLNK(status.st_mode):
                kind = _kind(image.status(path))
                found[path] = Occupant(kind, image.link_target(parent, name), _real(image, path))
            else:
                found[path] = Occupant(_kind(status))
    return found


def _real(image: Image, path: str) -> str:
    try:
        return image.resolve(path).rstrip("/")
    except OSError:
        return ""


def _kind(status: os.stat_result | None) -> str:
    if status and stat.S_ISREG(status.st_mode):
        return FILE if status.st_size else EMPTY
    return DIRECTORY if status and stat.S_ISDIR(status.st_mode) else OTHER


def _by_parent(paths: Iterable[str]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for parent, _, name in (path.rpartition("/") for path in paths):
        names.setdefault(parent, []).append(name)
    return names
