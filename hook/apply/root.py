"""Writing a plan's links, files and library entries into a container's root."""

from __future__ import annotations

import errno
import os

from hook import files, log, paths
from hook.errors import ContainerError
from hook.image import layout, ldcache, sites
from hook.linux import selinux
from hook.plan.places import around, relative
from hook.plan.root import DRIVER_DIR, SCRATCH_DIR, listed_directories, plan_root, searched_first

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.image.root import Image
    from hook.plan.model import Mount, Plan, RootEdits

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

    def attempt(self, path: str) -> Outcome:
        """For a `with` block that writes `path`."""
        self._path = path
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: object, __: object) -> bool:
        if isinstance(error, OSError):
            self.skip(self._path, error)
        return isinstance(error, OSError)

    def report(self) -> None:
        if self.skipped:
            path, error = self.skipped[0]
            others = f" and {len(self.skipped) - 1} more" * (len(self.skipped) > 1)
            log.warning(
                "image", f"could not create {path}{others} in the container: {error.strerror}"
            )


def edits_for(plan: Plan, image: Image, driver_dir: str = DRIVER_DIR) -> RootEdits:
    """Look at the root, and have the part of the plan made that depends on it."""
    found = layout.inspect(image, searched_first(plan), listed_directories(plan), plan.compat_dir)
    linked = sites.occupants(image, (path for path, _ in plan.view.links))
    real = [path for path, one in linked.items() if one.kind == sites.DIRECTORY and not one.target]
    edits = plan_root(plan, found.replace(real_directories=real), driver_dir)
    places = [link.path for link in edits.links]
    targets = [
        link.target
        for link in edits.links
        if link.target.startswith("/") and not link.target.startswith(driver_dir)
    ]
    parents = sites.real_parents(image, [*places, *targets, driver_dir])
    return around(edits, sites.occupants(image, places), parents)


def write(image: Image, edits: RootEdits) -> Outcome:
    """Call this under `files.Umask`."""
    outcome = Outcome()
    cache = read_cache(image)
    merged = merged_cache(cache, edits.libraries, edits.unlisted, edits.stale_directories)
    for link in edits.links:
        with outcome.attempt(link.path):
            image.symlink(link.path, link.target)
    for path in edits.removals:
        parent, name = image.place(path)
        files.remove(name, parent)
    for file in edits.files:
        with outcome.attempt(file.path):
            image.write(file.path, os.fsencode(file.text))
    # These matter only to a later start without us.
    with Outcome().attempt(DRIVER_DIR):
        _keep_displaced(image, cache, edits)
    for file in edits.placeholders:
        with Outcome().attempt(file.path):
            image.add(file.path, os.fsencode(file.text), file.mode)
    try:
        image.write(ldcache.PATH, merged)
    except OSError as error:
        if error.errno not in IN_THE_WAY:
            raise
        outcome.unwritten_cache = merged
    return outcome


def _keep_displaced(image: Image, cache: ldcache.Cache, edits: RootEdits) -> None:
    """With nothing mounted on it, the driver's directory leads to the image's own libraries."""
    found_anyway = [one.removeprefix("/usr") for one in edits.default_directories]
    for ours, theirs in cache.displaced:
        is_theirs = theirs[:1] == "/" and not theirs.startswith((DRIVER_DIR, SCRATCH_DIR))
        is_lost = os.path.dirname(theirs).removeprefix("/usr") not in found_anyway
        if is_theirs and is_lost and ours.path.startswith(DRIVER_DIR):
            image.symlink(ours.path, relative(theirs, ours.path))


def keep_texts(mounts: Sequence[Mount]) -> bool:
    """Write on the host the files of our own making that are to be mounted."""
    for mount in mounts:
        if mount.text and files.read_text(mount.source) != mount.text:
            if not paths.remember(os.path.basename(mount.source), mount.text.encode()):
                return False
            selinux.share(mount.source)
    return True


def read_cache(image: Image) -> ldcache.Cache:
    try:
        return ldcache.Cache(image.read(ldcache.PATH, ldcache.SIZE_LIMIT))
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EFBIG:
            raise ContainerError(
                f"the image's {ldcache.PATH} is larger than the limit of "
                f"{ldcache.SIZE_LIMIT >> 20} MiB",
                "rebuild it with ldconfig",
            ) from None
        # The loader can make nothing of it either, and goes by its default directories.
        return ldcache.Cache()


def merged_cache(
    cache: ldcache.Cache,
    libraries: Sequence[ldcache.Entry],
    unlisted: Sequence[ldcache.Entry],
    stale_directories: Sequence[str],
) -> bytes:
    """Stale entries are those of an earlier start, here or before the image was committed."""
    additions = [*libraries, *(one for one in unlisted if not cache.has(one))]
    return cache.merged(additions, [f"{directory}/" for directory in stale_directories])
