"""Reading inside a root directory. Every link resolves inside it, and we act on descriptors."""

from __future__ import annotations

import errno
import os
import stat

from hook import files
from hook.files import Descriptor
from hook.linux import descriptors, syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

MAX_LINKS = 40
# Names in one path and all its links, where we follow them ourselves.
MAX_STEPS = 256
CONFINED = syscalls.RESOLVE_IN_ROOT | syscalls.RESOLVE_NO_MAGICLINKS
# No such call, a seccomp filter that does not know it, or a rename that raced with it.
WALK_INSTEAD = (errno.ENOSYS, errno.EPERM, errno.EAGAIN)


def path_error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def list_names(fd: int, limit: int) -> list[str]:
    with descriptors.reopen(fd, os.O_RDONLY | os.O_DIRECTORY) as opened, os.scandir(opened) as each:
        return sorted(entry.name for _, entry in zip(range(limit), each, strict=False))


class Root:
    """A driver root, or with `Image`, a container's root."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.fd = Descriptor(os.open(path, os.O_PATH | os.O_DIRECTORY))
        self._prefix = ""

    def __enter__(self) -> Root:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)

    def open(self, path: str) -> Descriptor:
        """An O_PATH descriptor, which opens no device and waits for no FIFO."""
        try:
            return syscalls.openat2(self.fd, path, os.O_PATH, CONFINED)
        except OSError as error:
            if error.errno not in WALK_INSTEAD:
                raise
        try:
            return self._walk(path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None

    def _walk(self, path: str) -> Descriptor:
        """What openat2 does, for Linux before 5.6."""
        # ".." pops this stack. Asking the kernel would follow a directory that was moved out.
        stack = [os.dup(self.fd)]
        pending = path.split("/")[::-1]
        links = steps = 0
        try:
            while pending:
                name = pending.pop()
                steps += 1
                if steps > MAX_STEPS:
                    raise path_error(errno.ELOOP, path)
                if not stat.S_ISDIR(os.fstat(stack[-1]).st_mode):
                    raise path_error(errno.ENOTDIR, path)
                if name == ".." and len(stack) > 1:
                    os.close(stack.pop())
                if name in ("", ".", ".."):
                    continue
                stack.append(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=stack[-1]))
                if stat.S_ISLNK(os.fstat(stack[-1]).st_mode):
                    links += 1
                    if links > MAX_LINKS:
                        raise path_error(errno.ELOOP, path)
                    target = os.readlink("", dir_fd=stack[-1])
                    os.close(stack.pop())
                    while target.startswith("/") and len(stack) > 1:
                        os.close(stack.pop())
                    pending += target.split("/")[::-1]
            return Descriptor(stack.pop())
        finally:
            for fd in stack:
                os.close(fd)

    def status(self, path: str) -> os.stat_result | None:
        """None for whatever cannot be reached."""
        try:
            with self.open(path) as fd:
                return os.fstat(fd)
        except OSError:
            return None

    def entries(self, directory: str, names: Iterable[str]) -> dict[str, os.stat_result]:
        """What is there of these names, link or not."""
        try:
            fd = self.open(f"{directory}/.")
        except OSError:
            return {}
        found = {}
        with fd:
            for name in names:
                try:
                    found[name] = os.lstat(name, dir_fd=fd)
                except OSError:
                    continue
        return found

    def is_directory(self, path: str) -> bool:
        status = self.status(path)
        return status is not None and stat.S_ISDIR(status.st_mode)

    def host_path(self, path: str) -> str:
        """Where `path` really is, with no link left in it."""
        with self.open(path) as fd:
            return descriptors.path_of(fd)

    def resolve(self, path: str) -> str:
        """Where `path` is inside the root, or would be once made, with no link left in it.

        The answer is for deciding. To act on it, open it again through this object.
        """
        self._prefix = self._prefix or descriptors.path_of(self.fd)
        try:
            return self.host_path(path).removeprefix(self._prefix.rstrip("/")) or "/"
        except FileNotFoundError:
            return self.trail(path)[-1]

    def trail(self, path: str) -> list[str]:
        """Each place that `path` leads through, links among them, and last where it ends."""
        real, pending = "", path.split("/")[::-1]
        visited: list[str] = []
        for _ in range(MAX_STEPS):
            if not pending:
                return [*visited, real or "/"]
            name = pending.pop()
            if name == "..":
                real = real.rpartition("/")[0]
            elif name not in ("", "."):
                visited.append(f"{real}/{name}")
                if target := self.link_target(real, name):
                    real = "" if target.startswith("/") else real
                    pending += target.split("/")[::-1]
                else:
                    real = f"{real}/{name}"
        raise path_error(errno.ELOOP, path)

    def link_target(self, directory: str, name: str) -> str:
        try:
            with self.open(f"{directory}/.") as parent:
                return os.readlink(name, dir_fd=parent)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EINVAL):
                raise
        return ""

    def open_file(self, path: str) -> Descriptor:
        """Open a regular file for reading, and nothing else."""
        with self.open(path) as fd:
            if not stat.S_ISREG(os.fstat(fd).st_mode):
                raise OSError(errno.EINVAL, "not a regular file", path)
            return descriptors.reopen(fd, os.O_RDONLY | os.O_NONBLOCK)

    def read(self, path: str, limit: int) -> bytes:
        with self.open_file(path) as fd:
            if os.fstat(fd).st_size > limit:
                raise files.too_large(path, limit)
            return files.read_all(fd, path, limit)

    def names(self, path: str, limit: int = 100_000) -> list[str]:
        """The first `limit` entries of a directory, sorted. Empty when it cannot be reached."""
        try:
            with self.open(path) as fd:
                return list_names(fd, limit)
        except OSError:
            return []
