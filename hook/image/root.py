"""Writing inside a container's root. Nothing that the image holds is ever opened for writing."""

from __future__ import annotations

import errno
import os
import stat

from hook import files
from hook.errors import ContainerError
from hook.files import Descriptor
from hook.image.confined import CONFINED, WALK_INSTEAD, Root, list_names, path_error
from hook.linux import descriptors, syscalls
from hook.linux.namespaces import MountNamespace

_MAX_DEPTH = 100


class Image(Root):
    """A container's root. Volumes and the host's filesystems in it are out of reach (EXDEV).

    `own_mounts` are the ids of other mounts that may be used, such as the container's /dev.
    """

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.own_mounts: set[str] = set()
        self._mount_id = ""
        self._directories: dict[str, Descriptor] = {}

    def __enter__(self) -> Image:
        return self

    def __exit__(self, *_: object) -> None:
        self.forget_directories()
        os.close(self.fd)

    def claim(self, namespace: MountNamespace) -> None:
        """Inside the container's namespace, learn which of its mounts are its own."""
        if descriptors.identity(os.fstat(self.fd)) == descriptors.identity(os.stat("/")):
            raise ContainerError(f"{self.path} is the host's root", "give the container its own")
        self.own_mounts = namespace.claim(self.fd)

    def adopt(self, mounted: int) -> None:
        """Make a mount of ours usable."""
        self.own_mounts.add(descriptors.mount_id(mounted))
        self.forget_directories()

    def forget_directories(self) -> None:
        """After a mount, the descriptors kept from before would lead beneath it."""
        while self._directories:
            os.close(self._directories.popitem()[1])

    def open(self, path: str) -> Descriptor:
        try:
            return syscalls.openat2(self.fd, path, os.O_PATH, CONFINED | syscalls.RESOLVE_NO_XDEV)
        except OSError as error:
            if error.errno not in (errno.EXDEV, *WALK_INSTEAD):
                raise
        fd = super().open(path)
        self._mount_id = self._mount_id or descriptors.mount_id(self.fd)
        mount = descriptors.mount_id(fd)
        if mount == self._mount_id or (mount in self.own_mounts and not _is_kernel_file(fd)):
            return fd
        os.close(fd)
        raise OSError(errno.EXDEV, "it is on a volume, which gpuhook leaves alone", path)

    def open_anywhere(self, path: str) -> Descriptor:
        """Also on a volume. For looking at what is there, never for reading or writing."""
        return super().open(path)

    def peek(self, directory: str, limit: int) -> list[str]:
        """The names in a directory, also on a volume."""
        try:
            with self.open_anywhere(directory) as fd:
                return list_names(fd, limit)
        except OSError:
            return []

    def directory(self, path: str, _follow: bool = True) -> int:
        """Like `mkdir -p`. The descriptor stays this object's."""
        if path not in self._directories:
            try:
                fd = self.open(f"{path}/.")
            except FileNotFoundError:
                self._make_directory(path, _follow)
                fd = self.open(f"{path}/.")
            self._directories[path] = fd
        return self._directories[path]

    def _make_directory(self, path: str, follow: bool) -> None:
        parent, name = os.path.split(path.rstrip("/"))
        if not name or path.count("/") > _MAX_DEPTH:
            raise path_error(errno.ELOOP, path)
        parent_fd = self.directory(parent, follow)
        try:
            os.mkdir(name, 0o755, dir_fd=parent_fd)
        except FileExistsError:
            if follow:
                # A link to a directory that is not there yet, as /var/run often is.
                self.directory(self.resolve(path), _follow=False)

    def place(self, path: str) -> tuple[int, str]:
        """The parent directory of `path`, made if need be, and its last name."""
        parent, _, name = path.rpartition("/")
        if name in ("", ".", ".."):
            raise path_error(errno.EINVAL, path)
        return self.directory(parent or "/"), name

    def write(self, path: str, data: bytes) -> None:
        """Put a new file in the place of whatever is there. That is never opened."""
        parent, name = self.place(path)
        with files.Replacement(name, parent) as draft, files.create(draft, 0o644, parent) as fd:
            files.write_all(fd, data)

    def add(self, path: str, data: bytes, mode: int) -> None:
        """Make a file, unless something is there."""
        parent, name = self.place(path)
        try:
            with files.create(name, mode, parent) as fd:
                files.write_all(fd, data)
        except FileExistsError:
            pass

    def symlink(self, path: str, target: str) -> None:
        """Put a link in the place of whatever is there."""
        parent, name = self.place(path)
        try:
            os.symlink(target, name, dir_fd=parent)
        except FileExistsError:
            is_link = stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode)
            if not is_link or os.readlink(name, dir_fd=parent) != target:
                with files.Replacement(name, parent) as draft:
                    os.symlink(target, draft, dir_fd=parent)

    def mount_point(self, path: str, is_directory: bool) -> tuple[int, str]:
        """Make `path` fit to mount on, and return it as `place` does. A file can cover a link."""
        parent, name = self.place(path)
        try:
            kind = stat.S_IFMT(os.lstat(name, dir_fd=parent).st_mode)
        except FileNotFoundError:
            kind = None
        if kind not in (None, stat.S_IFLNK):
            os.close(self.open(path))  # Refuses a volume: a mount there might show on the host.
        if kind == stat.S_IFDIR and not is_directory:
            raise path_error(errno.EISDIR, path)
        if is_directory and kind not in (None, stat.S_IFDIR):
            os.unlink(name, dir_fd=parent)
            kind = None
        try:
            if kind is None and is_directory:
                os.mkdir(name, 0o755, dir_fd=parent)
            elif kind is None:
                os.close(files.create(name, 0o644, parent))
        except FileExistsError:
            pass  # Another container on the same root got there first.
        return parent, name


def _is_kernel_file(fd: int) -> bool:
    """As in the container's /proc, which is not masked yet, and shows root the host's secrets."""
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        return False
    room = os.fstatvfs(fd)
    return not room.f_blocks and not room.f_files
