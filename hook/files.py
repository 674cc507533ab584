"""Reading and writing the host's own files. Files of an image go through `hook.image.root`."""

from __future__ import annotations

import errno
import os

from hook import jsonio

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MIB = 1 << 20
LOCK_SECONDS = 600
_CHUNK = 1 << 16


class Descriptor(int):
    """A file descriptor that `with` closes."""

    def __enter__(self) -> Descriptor:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self)


class Umask:
    """Modes mean what they say inside this block, whatever umask the engine gave us."""

    def __enter__(self) -> None:
        self._previous = os.umask(0)

    def __exit__(self, *_: object) -> None:
        os.umask(self._previous)


class Replacement:
    """Gives the name of a draft, and renames that over `path` if the block succeeds.

    A caller that holds a lock can name the `draft`, so that a killed run's is cleared away.
    """

    def __init__(self, path: str, parent: int | None = None, draft: str = "") -> None:
        if draft:
            remove(draft, parent)
        unique = f".gpuhook-{os.urandom(6).hex()}.tmp"
        self._draft = draft or os.path.join(os.path.dirname(path), unique)
        self._path = path
        self._parent = parent

    def __enter__(self) -> str:
        return self._draft

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            remove(self._draft, self._parent)
            return
        try:
            os.rename(self._draft, self._path, src_dir_fd=self._parent, dst_dir_fd=self._parent)
        except OSError:
            remove(self._draft, self._parent)
            raise


def read_all(fd: int, name: str, limit: int) -> bytes:
    chunks = []
    size = 0
    while chunk := os.read(fd, _CHUNK):
        size += len(chunk)
        if size > limit:
            raise too_large(name, limit)
        chunks.append(chunk)
    return b"".join(chunks)


def too_large(name: str, limit: int) -> OSError:
    size = f"{limit / MIB:g} MiB" if limit >= MIB else f"{limit / 1024:g} KiB"
    return OSError(errno.EFBIG, f"larger than the limit of {size}", name)


def read(path: str, limit: int = 16 * MIB) -> bytes:
    # O_NONBLOCK: a FIFO in a file's place reads as empty, where it would hang.
    with Descriptor(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)) as fd:
        try:
            return read_all(fd, path, limit)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None


def read_text(path: str) -> str:
    """A kernel file's text, or "" when it is not there or cannot be read."""
    try:
        return os.fsdecode(read(path))
    except OSError:
        return ""


def read_document(path: str, version: int) -> dict[str, Any] | None:
    """A JSON file of ours, or None when it is missing, damaged or in another format."""
    try:
        document = jsonio.loads(read(path))
    except (OSError, ValueError):
        return None
    return document if isinstance(document, dict) and document.get("format") == version else None


def list_directory(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


def write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


def write_atomic(
    path: str,
    data: bytes,
    mode: int = 0o644,
    owner: tuple[int, int] | None = None,
    durable: bool = False,
) -> None:
    """Readers see the old file or the new one. `durable` makes that hold after a power cut."""
    try:
        with Replacement(path) as draft, create(draft, 0o600) as fd:
            if owner is not None:
                os.fchown(fd, *owner)
            os.fchmod(fd, mode)
            write_all(fd, data)
            if durable:
                os.fsync(fd)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def create(path: str, mode: int, parent: int | None = None) -> Descriptor:
    """A new file, never one that is there already."""
    return Descriptor(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=parent))


def remove(path: str, parent: int | None = None) -> None:
    try:
        os.unlink(path, dir_fd=parent)
    except OSError:
        pass


def make_directories(path: str) -> None:
    """Like `mkdir -p`, with every new level open to a container's users."""
    if os.path.isdir(path):
        return
    make_directories(os.path.dirname(os.path.abspath(path)))
    try:
        with Umask():
            os.mkdir(path, 0o755)
    except FileExistsError:
        if not os.path.isdir(path):
            raise


def lock(path: str, wait: bool = True, seconds: float = LOCK_SECONDS) -> Descriptor:
    """Take an exclusive lock, which ends with its holder.

    Raises BlockingIOError if not `wait`, and TimeoutError after `seconds`: it may be suspended.
    """
    import fcntl
    import time

    fd = Descriptor(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    end, pause = time.monotonic() + seconds, 0.002
    try:
        while True:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return fd
            except BlockingIOError:
                if not wait:
                    raise
            if time.monotonic() >= end:
                reason = f"another gpuhook has held it for {seconds:g} s; end or resume that one"
                raise TimeoutError(errno.ETIMEDOUT, reason, path)
            time.sleep(pause := min(pause * 1.5, 0.05))
    except BaseException:
        os.close(fd)
        raise
