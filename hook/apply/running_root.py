"""The root of a container that runs, and whose processes may race us. We work on descriptors."""

import errno
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from hook import files, paths
from hook.errors import ContainerError
from hook.files import Descriptor
from hook.image.root import Image
from hook.linux import descriptors, mount_table, mounts, selinux, syscalls, workshop
from hook.linux.mount_table import Entry
from hook.linux.namespaces import FileOwner, MountNamespace

_PARENT = re.compile(r"^PPid:\s*(\d+)", re.MULTILINE)


@dataclass(frozen=True)
class Target:
    """What is known of a container from outside it."""

    pid: int
    # The path of its root for the runtime, and that root's device and inode. Either may be empty.
    rootfs: str = ""
    root: Sequence[int] = ()
    # Where its spec has mounts that are not ours. None if the spec is not known.
    volumes: Sequence[str] | None = None
    selinux_label: str = ""

    def outsiders(self) -> list[str]:
        """Processes with the host's mounts. An engine may have a namespace of its own."""
        return ["self", *_PARENT.findall(files.read_text(f"/proc/{self.pid}/status"))]

    def roots(self) -> dict[tuple[int, ...], str]:
        """Each identity that its root may have, with a path to it from outside or ""."""
        found: dict[tuple[int, ...], str] = {}
        for path in (f"/proc/{one}/root{self.rootfs}" for one in self.outsiders() if self.rootfs):
            if os.path.isdir(path):
                found.setdefault(descriptors.identity(os.stat(path)), path)
        return {(*self.root,): found.get((*self.root,), "")} if self.root else found


class RunningRoot:
    def __init__(self, target: Target, stack: ExitStack) -> None:
        """This enters the container's mount namespace, until `stack` is closed."""
        self.target = target
        self._workshop = None
        if workshop.is_possible():
            context = selinux.mount_option(target.selinux_label)
            self._workshop = workshop.Workshop(stack, f"{paths.run_dir()}/workshop", context)
        outside = [
            entry
            for one in target.outsiders()
            for entry in mount_table.parse(files.read_text(f"/proc/{one}/mountinfo"))
        ]
        self._outer_devices = {entry.device for entry in outside}
        self._outer_groups = {tag for one in outside for tag in one.tags if "shared:" in tag}
        host_root = descriptors.identity(os.stat("/"))
        from_outside = {
            identity: stack.enter_context(Image(path)) if path else None
            for identity, path in target.roots().items()
        }
        if not from_outside:
            raise ContainerError(
                f"the root of process {target.pid} is not on record",
                "name its runtime's state directory with --runtime-root",
            )
        namespace = stack.enter_context(MountNamespace(target.pid))
        self.can_mknod = namespace.owner is None
        # The namespace's root, and not the process's, which chroot can move onto a volume.
        self.image = self.writer = stack.enter_context(Image("/"))
        identity = descriptors.identity(os.fstat(self.image.fd))
        if identity == host_root or identity not in from_outside:
            raise ContainerError(
                f"process {target.pid} is not in the root that its runtime gave it",
                "try again if it is just starting, and otherwise restart it",
            )
        # A root that only the runtime made read-only is written from outside, as at a start.
        if os.fstatvfs(self.image.fd).f_flag & os.ST_RDONLY:
            self.writer = from_outside[identity] or self.image
        stack.enter_context(files.Umask())
        stack.enter_context(FileOwner(namespace.owner))
        self._volumes = {*(target.volumes or ())}
        for path in target.volumes or ():
            with suppress(OSError), self.image.open_anywhere(path) as fd:
                self._volumes.add(descriptors.path_of(fd))  # The runtime followed its links.
        self._survey()

    def is_volume(self, entry: Entry) -> bool:
        """As far as is known."""
        return entry.point in self._volumes

    @property
    def can_mount(self) -> bool:
        return self._workshop is not None

    @property
    def workshop(self) -> workshop.Workshop:
        if not self._workshop:
            raise no_open_tree("mount anything in a running container")
        return self._workshop

    def _survey(self) -> None:
        self.mounts = {one.id: one for one in mount_table.parse(descriptors.read_own("mountinfo"))}
        self.image.own_mounts = {one.id for one in self.mounts.values() if self._is_own(one)}
        self.image.forget_directories()

    def _is_own(self, entry: Entry) -> bool:
        if entry.filesystem == "overlay":
            return ",upperdir=fd/" in entry.options  # Laid over a read-only root at the start.
        if entry.filesystem == "proc":
            return entry.point == "/proc"
        is_made_for_it = entry.root == "/" or not self.is_volume(entry)
        return (
            entry.filesystem == "tmpfs"
            and is_made_for_it
            and entry.device not in self._outer_devices
        )

    @contextmanager
    def _entry(self, path: str) -> Iterator[tuple[int, Descriptor, Entry | None]]:
        """The directory of `path`, what is at `path`, and the mount that this is the root of."""
        directory, name = os.path.split(path)
        with (
            self.image.open(f"{directory}/.") as parent,
            Descriptor(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)) as fd,
        ):
            mount = descriptors.mount_id(fd)
            is_mounted = mount != descriptors.mount_id(parent)
            if is_mounted and mount not in self.mounts:
                raise OSError(errno.EBUSY, "it was mounted on meanwhile", path)
            yield parent, fd, self.mounts[mount] if is_mounted else None

    def mounted_at(self, path: str) -> Entry | None:
        try:
            with self._entry(path) as (_, _, mounted):
                return mounted
        except OSError:
            return None

    def unmount(self, path: str, is_ours: Callable[[Entry], bool]) -> None:
        while (found := self.mounted_at(path)) and is_ours(found):
            with self._entry(path) as (parent, fd, mounted):
                if mounted != found:
                    raise OSError(errno.EBUSY, "it was replaced meanwhile", path)
                self._keep_off_the_host(parent)
                mounts.detach(fd)
            self._survey()

    def mount(
        self, tree: int, path: str, is_ours: Callable[[Entry], bool] = lambda _: False
    ) -> None:
        """Put `tree` on `path`, in the place of a mount that `is_ours`."""
        with self._entry(path) as (parent, fd, mounted):
            if mounted and not is_ours(mounted):
                raise OSError(errno.EXDEV, "it is a volume, which gpuhook leaves alone", path)
            self._keep_off_the_host(parent)
            is_placed = not mounted or _slipped_beneath(tree, fd)
            if mounted:
                mounts.detach(fd)
            else:
                syscalls.move_mount(tree, fd)
        self._survey()
        if not is_placed:
            self.mount(tree, path, is_ours)

    def make_mount_point(self, path: str, is_directory: bool) -> None:
        if self.mounted_at(path):
            return
        try:
            self.image.mount_point(path, is_directory)
        except OSError as error:
            if error.errno != errno.EROFS:
                raise
            self.writer.mount_point(path, is_directory)

    def _keep_off_the_host(self, directory: int) -> None:
        entry = self.mounts.get(descriptors.mount_id(directory))
        if entry and self._outer_groups.intersection(entry.tags):
            with self.image.open(entry.point) as top:
                if descriptors.mount_id(top) != entry.id:
                    raise OSError(errno.EBUSY, "it was replaced meanwhile", entry.point)
                mounts.stop_propagation(top)


def _slipped_beneath(tree: int, mounted: int) -> bool:
    """The path is then never without a mount. False before Linux 6.5."""
    try:
        syscalls.move_mount(tree, mounted, beneath=True)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


def no_open_tree(what: str) -> ContainerError:
    return ContainerError(
        f"this kernel lacks open_tree and move_mount (Linux 5.2), so gpuhook cannot {what}",
        "restart the container with the GPUs that it needs",
    )
