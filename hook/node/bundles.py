"""The node's copies of gpuhook: DIR/bundles/<name>, and the link DIR/current that engines call.

A bundle is complete before it gets its name and is never changed after, and the link is switched
in one step. So the runtime's path leads to a whole bundle at every moment.
"""

import fcntl  # noqa: F401  For files.lock, which runs after the image is out of reach.
import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from hook import __version__, files

CURRENT = "current"
PREVIOUS = "previous"
# What a bundle consists of. The node's copies may lie beside these, as in an unpacked tarball.
PARTS = ("_internal", "bin", "compat")
_DRAFT = ".draft"
_LOCK = ".lock"


class Bundles:
    def __init__(self, directory: str) -> None:
        # Resolved, as in the paths that a bundle finds for itself and writes into specs.
        self.directory = Path(os.path.realpath(directory))
        self.shelf = self.directory / "bundles"
        self.current = self.directory / CURRENT

    def lock(self) -> files.Descriptor:
        """Held for any change. It ends at an exec, by when the copy shows as being in use."""
        files.make_directories(str(self.shelf))
        return files.lock(str(self.shelf / _LOCK))

    def add(self, source: Path, parts: Collection[str] = ()) -> Path:
        """A sound copy of `source`, or of the `parts` of it that are named.

        One that is damaged is passed over, and pruned in its turn.
        """
        wanted = digest(source, parts)
        stem = f"{__version__}-{wanted[:12]}"
        for attempt in itertools.count():
            copy = self.shelf / (f"{stem}.{attempt}" if attempt else stem)
            if not copy.exists():
                self._copy(source, copy, parts)
                break
            if digest(copy) == wanted:
                break
        return copy

    def switch_to(self, bundle: Path) -> bool:
        """Returns whether that was a change."""
        target = f"{self.shelf.name}/{bundle.name}"
        if self.current.is_symlink():
            if os.readlink(self.current) == target:
                return False
            # A start may have followed the link a moment ago, and not yet show in /proc.
            self._link(PREVIOUS, os.readlink(self.current))
        self._link(CURRENT, target)
        return True

    def prune(self, mentions: Iterable[str]) -> list[str]:
        """Remove the bundles that are neither linked nor named in `mentions`."""
        linked = {(self.directory / link).resolve().name for link in (CURRENT, PREVIOUS)}
        unused = {path.name for path in self.shelf.iterdir()} - linked - {_LOCK, _DRAFT}
        for text in mentions if unused else ():
            unused = {name for name in unused if f"/{self.shelf.name}/{name}/" not in text}
        for name in unused:
            self._discard(self.shelf / name)
        return sorted(unused)

    def is_called_by(self, record: str) -> bool:
        """Whether the text names a program of any bundle."""
        bundle = f"{re.escape(str(self.current))}|{re.escape(str(self.shelf))}/[^/]+"
        return re.search(f"({bundle})/(bin|compat)/", record) is not None

    def paths(self) -> list[Path]:
        """All that is ours. The directory itself may hold other things."""
        return [self.current, self.directory / PREVIOUS, self.shelf]

    def remove(self) -> None:
        for link in (CURRENT, PREVIOUS):
            files.remove(str(self.directory / link))
        shutil.rmtree(self.shelf)
        with suppress(OSError):
            self.directory.rmdir()

    def _copy(self, source: Path, copy: Path, parts: Collection[str]) -> None:
        draft = self.shelf / _DRAFT
        shutil.rmtree(draft, ignore_errors=True)
        try:
            _copy_tree(source, draft, parts)
            draft.rename(copy)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        _flush(self.shelf)

    def _discard(self, bundle: Path) -> None:
        draft = self.shelf / _DRAFT
        shutil.rmtree(draft, ignore_errors=True)
        shutil.rmtree(bundle.rename(draft))

    def _link(self, name: str, target: str) -> None:
        draft = f"{self.directory}/.{name}{_DRAFT}"
        with files.Replacement(f"{self.directory}/{name}", draft=draft):
            os.symlink(target, draft)
        _flush(self.directory)


def digest(root: Path, parts: Collection[str] = ()) -> str:
    total = hashlib.sha256()
    for path in _walk(root, parts):
        if path.is_symlink():
            content = f"link {os.readlink(path)}"
        elif path.is_dir():
            content = "directory"
        else:
            with path.open("rb") as file:
                content = f"{_mode(path):o} {hashlib.file_digest(file, 'sha256').hexdigest()}"
        total.update(os.fsencode(f"{path.relative_to(root)}\0{content}\0"))
    return total.hexdigest()


def _walk(directory: Path, parts: Collection[str] = ()) -> Iterator[Path]:
    for path in sorted([directory / name for name in parts] or directory.iterdir()):
        yield path
        if path.is_dir() and not path.is_symlink():
            yield from _walk(path)


def _mode(file: Path) -> int:
    return 0o755 if file.stat().st_mode & 0o100 else 0o644


def _copy_tree(source: Path, target: Path, parts: Collection[str]) -> None:
    """Without the image's extended attributes, and flushed: a power cut must not spoil it."""
    # Listed first, or a target inside the source would be copied into itself.
    listed = [*_walk(source, parts)]
    files.make_directories(str(target))
    for path in listed:
        copy = target / path.relative_to(source)
        if path.is_symlink():
            copy.symlink_to(os.readlink(path))
        elif path.is_dir():
            files.make_directories(str(copy))
        else:
            files.write_atomic(str(copy), path.read_bytes(), _mode(path))
    # Afterwards, so that the files share a commit of the journal.
    for path in (*_walk(target), target):
        if not path.is_symlink():
            _flush(path)


def _flush(path: Path) -> None:
    with files.Descriptor(os.open(path, os.O_RDONLY)) as fd:
        os.fsync(fd)
