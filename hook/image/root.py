"""Paths inside a root directory. Every link resolves inside it, and we act on descriptors only."""

from __future__ import annotations

import errno
import os
import stat

from hook import files
from hook.files import Descriptor
from hook.linux import descriptors, syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

MAX_LINKS = 40
_CONFINED = syscalls.RESOLVE_IN_ROOT | syscalls.RESOLVE_NO_MAGICLINKS
# No such call, a seccomp filter that does not know it, or a rename that raced with it.
_WALK_INSTEAD = (errno.ENOSYS, errno.EPERM, errno.EAGAIN)


class Root:
    """A driver root, or with `Image`, a container's root."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.fd = Descriptor(os.open(path, os.O_PATH | os.O_DIRECTORY))

    def __enter__(self) -> Root:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)

    def open(self, path: str) -> Descriptor:
        """An O_PATH descriptor, which opens no device and waits for no FIFO."""
        try:
            return syscalls.openat2(self.fd, path, os.O_PATH, _CONFINED)
        except OSError as error:
            if error.errno not in _WALK_INSTEAD:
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
        links = 0
        try:
            while pending:
                name = pending.pop()
                if not stat.S_ISDIR(os.fstat(stack[-1]).st_mode):
                    raise _error(errno.ENOTDIR, path)
                if name == ".." and len(stack) > 1:
                    os.close(stack.pop())
                if name in ("", ".", ".."):
                    continue
                stack.append(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=stack[-1]))
                if stat.S_ISLNK(os.fstat(stack[-1]).st_mode):
                    links += 1
                    if links > MAX_LINKS:
                        raise _error(errno.ELOOP, path)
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

    def is_directory(self, path: str) -> bool:
        status = self.status(path)
        return status is not None and stat.S_ISDIR(status.st_mode)

    def host_path(self, path: str) -> str:
        """Where `path` really is, with no link left in it."""
        with self.open(path) as fd:
            return descriptors.path_of(fd)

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
            with (
                self.open(path) as fd,
                descriptors.reopen(fd, os.O_RDONLY | os.O_DIRECTORY) as directory,
                os.scandir(directory) as entries,
            ):
                return sorted(entry.name for _, entry in zip(range(limit), entries, strict=False))
        except OSError:
            return []


class Image(Root):
    """A container's root. Volumes and the host's filesystems in it are out of reach (EXDEV).

    `own_mounts` are the ids of other mounts that may be used, such as the container's /dev.
    """

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.own_mounts: Container[str] = ()
        self._mount_id = ""
        self._directories: dict[str, Descriptor] = {}

    def __enter__(self) -> Image:
        return self

    def __exit__(self, *_: object) -> None:
        self.forget_directories()
        os.close(self.fd)

    def forget_directories(self) -> None:
        """After a mount, the descriptors kept from before would lead beneath it."""
        while self._directories:
            os.close(self._directories.popitem()[1])

    def open(self, path: str) -> Descriptor:
        try:
            return syscalls.openat2(self.fd, path, os.O_PATH, _CONFINED | syscalls.RESOLVE_NO_XDEV)
        except OSError as error:
            if error.errno not in (errno.EXDEV, *_WALK_INSTEAD):
                raise
        fd = super().open(path)
        self._mount_id = self._mount_id or descriptors.mount_id(self.fd)
        mount = descriptors.mount_id(fd)
        if mount != self._mount_id and mount not in self.own_mounts:
            os.close(fd)
            raise OSError(errno.EXDEV, "it is on a volume, which gpuhook leaves alone", path)
        return fd

    def open_anywhere(self, path: str) -> Descriptor:
        """Also on a volume. For looking at what is there, never for reading or writing."""
        return super().open(path)

    def directory(self, path: str, _links: int = 0) -> int:
        """Like `mkdir -p`. The descriptor stays this object's."""
        if path not in self._directories:
            try:
                fd = self.open(f"{path}/.")
            except FileNotFoundError:
                self._make_directory(path, _links)
                fd = self.open(f"{path}/.")
            self._directories[path] = fd
        return self._directories[path]

    def _make_directory(self, path: str, links: int) -> None:
        parent, name = os.path.split(path.rstrip("/"))
        if links > MAX_LINKS or not name or path.count("/") > 100:
            raise _error(errno.ELOOP, path)
        parent_fd = self.directory(parent, links)
        try:
            os.mkdir(name, 0o755, dir_fd=parent_fd)
        except FileExistsError:
            if stat.S_ISLNK(os.lstat(name, dir_fd=parent_fd).st_mode):
                # A link to a directory that is not there yet, as /var/run often is.
                target = os.readlink(name, dir_fd=parent_fd)
                self.directory(os.path.join(parent, target), links + 1)

    def place(self, path: str) -> tuple[int, str]:
        """The parent directory of `path`, made if need be, and its last name."""
        parent, name = os.path.split(path)
        if name in ("", ".", ".."):
            raise _error(errno.EINVAL, path)
        return self.directory(parent), name

    def entry(self, path: str) -> os.stat_result | None:
        """What is at `path` itself, link or not. Makes the parent directory."""
        parent, name = self.place(path)
        try:
            return os.lstat(name, dir_fd=parent)
        except FileNotFoundError:
            return None

    def write(self, path: str, data: bytes) -> None:
        """Put a new file in the place of whatever is there. That is never opened."""
        parent, name = self.place(path)
        with _Replacement(parent, name) as temporary:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with Descriptor(os.open(temporary, flags, 0o644, dir_fd=parent)) as fd:
                files.write_all(fd, data)

    def symlink(self, path: str, target: str) -> None:
        """Put a link in the place of whatever is there."""
        parent, name = self.place(path)
        try:
            os.symlink(target, name, dir_fd=parent)
        except FileExistsError:
            is_link = stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode)
            if not is_link or os.readlink(name, dir_fd=parent) != target:
                with _Replacement(parent, name) as temporary:
                    os.symlink(target, temporary, dir_fd=parent)

    def mount_point(self, path: str, is_directory: bool) -> tuple[int, str]:
        """Make `path` a real file or directory, and return it as `place` does."""
        parent, name = self.place(path)
        status = self.entry(path)
        kind = stat.S_IFMT(status.st_mode) if status else None
        if kind == stat.S_IFDIR and not is_directory:
            raise _error(errno.EISDIR, path)
        if kind == stat.S_IFLNK or (is_directory and kind not in (None, stat.S_IFDIR)):
            os.unlink(name, dir_fd=parent)
            status = None
        try:
            if status is None and is_directory:
                os.mkdir(name, 0o755, dir_fd=parent)
            elif status is None:
                os.close(os.open(name, os.O_CREAT | os.O_EXCL, 0o644, dir_fd=parent))
        except FileExistsError:
            pass  # Another container on the same root got there first.
        return parent, name


class _Replacement:
    """Gives a temporary name, and renames it over the real one if the block succeeds."""

    def __init__(self, parent: int, name: str) -> None:
        self._parent = parent
        self._name = name
        self._temporary = f".gpuhook-{os.urandom(6).hex()}"

    def __enter__(self) -> str:
        return self._temporary

    def __exit__(self, failure: object, *_: object) -> None:
        parent = self._parent
        try:
            if not failure:
                os.rename(self._temporary, self._name, src_dir_fd=parent, dst_dir_fd=parent)
        finally:
            try:
                os.unlink(self._temporary, dir_fd=parent)
            except OSError:
                pass


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)
