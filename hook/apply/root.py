"""Writing a plan's links, files and library entries into a container's root."""

from __future__ import annotations

import errno
import os

from hook import log
from hook.errors import ContainerError
from hook.image import layout, ldcache, sites
from hook.plan.root import DRIVER_DIR, SCRATCH_DIR, around, plan_root, searched_first

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.image.root import Image
    from hook.plan.model import Link, Plan, RootEdits

# The image has something else there, or does not let us write. The start goes on without.
IN_THE_WAY = frozenset(
    getattr(errno, name)
    for name in (
        *("EROFS", "EACCES", "EPERM", "EXDEV", "EBUSY", "ENOSPC", "EDQUOT", "EOVERFLOW"),
        *("ENOTDIR", "EISDIR", "ELOOP", "ENOENT", "ENAMETOOLONG"),
    )
)


class Outcome:
    """What writing could not do."""

    def __init__(self) -> None:
        self.unwritten_cache = b""
        self.skipped: list[tuple[str, OSError]] = []

    def skip(self, path: str, error: OSError) -> None:
        if error.errno not in IN_THE_WAY:
            raise OSError(error.errno, error.strerror, path)
        self.skipped.append((path, error))

    def report(self) -> None:
        if self.skipped:
            path, error = self.skipped[0]
            others = f" and {len(self.skipped) - 1} more" * (len(self.skipped) > 1)
            log.warning(
                "image", f"could not create {path}{others} in the container: {error.strerror}"
            )


def edits_for(plan: Plan, image: Image, driver_dir: str = DRIVER_DIR) -> RootEdits:
    """Look at the root, and have the part of the plan made that depends on it."""
    return fitted(plan_root(plan, layout.inspect(image, searched_first(plan)), driver_dir), image)


def fitted(edits: RootEdits, image: Image) -> RootEdits:
    return around(edits, sites.occupants(image, (link.path for link in edits.links)))


def write(image: Image, edits: RootEdits) -> Outcome:
    """Call this under `files.Umask`."""
    outcome = Outcome()
    cache = merged_cache(image, edits.libraries, edits.unlisted)
    write_links(image, edits.links, outcome)
    for file in edits.files:
        try:
            image.write(file.path, os.fsencode(file.text))
        except OSError as error:
            outcome.skip(file.path, error)
    try:
        image.write(ldcache.PATH, cache)
    except OSError as error:
        if error.errno not in IN_THE_WAY:
            raise
        outcome.unwritten_cache = cache
    return outcome


def write_links(image: Image, links: Sequence[Link], outcome: Outcome) -> None:
    for link in links:
        try:
            image.symlink(link.path, link.target)
        except OSError as error:
            outcome.skip(link.path, error)


def merged_cache(
    image: Image, libraries: Sequence[ldcache.Entry], unlisted: Sequence[ldcache.Entry] = ()
) -> bytes:
    try:
        cache = ldcache.Cache(image.read(ldcache.PATH, ldcache.SIZE_LIMIT))
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EFBIG:
            raise ContainerError(
                f"the image's {ldcache.PATH} is larger than the limit of "
                f"{ldcache.SIZE_LIMIT >> 20} MiB",
                "rebuild it with ldconfig",
            ) from None
        # The loader can make nothing of it either, and goes by its default directories.
        cache = ldcache.Cache()
    # Entries of an earlier start, on this host or before the image was committed.
    stale = [f"{DRIVER_DIR}/", f"{SCRATCH_DIR}/", f"{layout.COMPAT_DIR}/"]
    return cache.merged([*libraries, *(one for one in unlisted if not cache.has(one))], stale)
