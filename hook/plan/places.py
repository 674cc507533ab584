"""Fitting a plan's links around what a root has. What the image owns is covered, never replaced."""

from __future__ import annotations

from hook.image.sites import DIRECTORY, EMPTY, FILE
from hook.plan.model import Mount

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from hook.image.sites import Occupant
    from hook.plan.model import Link, RootEdits

# In the path of the driver's directory, wherever that goes.
_OWN_NAMES = ("/gpuhook-driver/", "/.gpuhook/")


def around(
    edits: RootEdits, occupants: Mapping[str, Occupant], real_parents: Mapping[str, str]
) -> RootEdits:
    """`real_parents` has the directories of the links, and of their absolute targets."""
    driver_dir = edits.mounts[0].target

    def real(path: str) -> str:
        # The driver's directory will be a real one, whatever is in its place now.
        top = driver_dir if path.startswith(f"{driver_dir}/") else path
        parent = top.rpartition("/")[0]
        return real_parents.get(parent, parent) + path.removeprefix(parent)

    links, covers = [], {}
    # Two paths may be one place, as /lib and /usr/lib are. The later link has it.
    for link in {real(link.path): link for link in edits.links}.values():
        target = relative(real(link.target), real(link.path)) if "/" in link.target else link.target
        occupant = occupants.get(link.path)
        if not occupant or occupant.target == target != "" or is_litter(occupant):
            if link.target:
                links.append(link.replace(target=target))
        elif occupant.real not in edits.borrowed and (place := _place_to_cover(link, occupant)):
            covers[real(place)] = Mount(link.source, place, executable=True)
    return edits.replace(
        links=links,
        mounts=(*edits.mounts, *covers.values()),
        removals=[
            link.path
            for link in edits.links
            if not link.target and link.path in occupants and _is_ours(occupants[link.path])
        ],
    )


def is_litter(occupant: Occupant) -> bool:
    """Whether an earlier start left it: ours, or NVIDIA's, which leaves empty files."""
    return occupant.kind == EMPTY or _is_ours(occupant)


def relative(target: str, path: str) -> str:
    """For a link at `path`. It then also works from outside, as under /proc/PID/root."""
    here, there = path.split("/")[:-1], target.split("/")
    while here and there[1:] and here[0] == there[0]:
        del here[0], there[0]
    return "/".join([*[".."] * len(here), *there])


def _is_ours(occupant: Occupant) -> bool:
    is_of_a_chain = "/" not in occupant.target
    return _leads_to_driver(occupant.real if is_of_a_chain else occupant.target)


def _leads_to_driver(path: str) -> bool:
    return any(name in path for name in _OWN_NAMES)


def _place_to_cover(link: Link, occupant: Occupant) -> str:
    """A link's file, if that is the same thing: the runtime can mount there, and not on a link."""
    if not link.source or (occupant.kind == DIRECTORY and not occupant.target):
        return ""
    if not occupant.target or not link.target:
        return link.path
    if _leads_to_driver(occupant.real):
        return ""
    stem = link.path.rpartition("/")[2].partition(".")[0]
    is_same_thing = occupant.real.rpartition("/")[2].partition(".")[0] == stem
    return occupant.real if occupant.kind == FILE and is_same_thing else link.path
