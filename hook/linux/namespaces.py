"""Working inside a container's mount namespace, before it has pivoted to its root."""

from __future__ import annotations

import os
import sys

from hook import files
from hook.errors import ContainerError
from hook.files import Descriptor
from hook.linux import descriptors, mounts, syscalls

# What a caller may prepare beside the root, on the tmpfs that it builds the container in.
_STAGED = ("dev", "tmp")
# The inode of the one that the kernel boots with.
_FIRST_PID_NAMESPACE = 0xEFFFFFFC


class Caller:
    # Whether it runs us in the container's mount namespace. A process that we left behind there
    # would be moved into the image with all the others.
    is_inside = False


def _namespace(pid: int | str, kind: str) -> tuple[int, int]:
    return descriptors.identity(os.stat(f"/proc/{pid}/ns/{kind}"))


def shares(pid: int, kind: str, other: int | str = "self") -> bool:
    try:
        return _namespace(pid, kind) == _namespace(other, kind)
    except PermissionError:
        return False


def _has_hosts_mounts(pid: int) -> bool:
    """After `unshare --mount-proc`, process 1 is the caller, and the host's /proc lies beneath."""
    # Under `hidepid`, an ordinary user sees no process 1.
    if not os.path.exists("/proc/1") or not shares(pid, "mnt", 1):
        return False
    if _namespace("self", "pid")[1] == _FIRST_PID_NAMESPACE:
        return True
    rows = (line.split(" ") for line in files.read_text("/proc/self/mountinfo").split("\n"))
    return len({row[2] for row in rows if row[4:5] == ["/proc"]}) < 2


def mapped_root(pid: int) -> tuple[int, int] | None:
    """Who the process's root user is for us, or None when it has our user namespace."""
    if shares(pid, "user"):
        return None
    uid, gid = (
        _lowest_outside_id(files.read_text(f"/proc/{pid}/{kind}_map")) for kind in ("uid", "gid")
    )
    return uid, gid


def _lowest_outside_id(id_map: str) -> int:
    ranges = [tuple(map(int, line.split())) for line in id_map.splitlines()]
    return min(ranges)[1] if ranges else 0


class FileOwner:
    """Create files as a user namespace's root, which its filesystems insist on."""

    def __init__(self, owner: tuple[int, int] | None) -> None:
        self._owner = owner

    def __enter__(self) -> None:
        if self._owner:
            syscalls.set_file_owner(*self._owner)

    def __exit__(self, *_: object) -> None:
        if self._owner:
            syscalls.set_file_owner(os.geteuid(), os.getegid())


class MountNamespace:
    """Inside this block we are in the process's mount namespace, and nothing can be imported."""

    def __init__(self, pid: int) -> None:
        if _has_hosts_mounts(pid):
            raise ContainerError(
                f"process {pid} has the host's mount namespace", "give the container one of its own"
            )
        self._pid = pid
        self._may_return = True
        # Who creates the container's files, once inside.
        self.owner = mapped_root(pid)

    def __enter__(self) -> MountNamespace:
        descriptors.own_proc()
        self._home = Descriptor(os.open("/proc/self/ns/mnt", os.O_RDONLY))
        self._home_root = Descriptor(os.open("/", os.O_PATH))
        # This file shows the namespace that it was opened in.
        self._home_mounts = Descriptor(os.open("/proc/self/mountinfo", os.O_RDONLY))
        self._is_home = shares(self._pid, "mnt")
        # `hidepid` keeps it from an ordinary user, who can write only where that user could anyway.
        self._hosts_mounts = files.read_text("/proc/1/mountinfo") if self._is_home else ""
        if self.owner and os.geteuid() != 0:
            self._join("user", syscalls.CLONE_NEWUSER)
            self.owner, self._may_return = None, False
        self._join("mnt", syscalls.CLONE_NEWNS)
        self._finders, sys.meta_path = sys.meta_path, []
        return self

    def __exit__(self, *_: object) -> None:
        with self._home, self._home_root, self._home_mounts:
            if self._may_return:
                syscalls.setns(self._home, syscalls.CLONE_NEWNS)
                # setns forgets a chroot.
                os.fchdir(self._home_root)
                os.chroot(".")
            os.chdir("/")
        sys.meta_path = self._finders

    def _join(self, name: str, kind: int) -> None:
        try:
            with Descriptor(os.open(f"/proc/{self._pid}/ns/{name}", os.O_RDONLY)) as fd:
                syscalls.setns(fd, kind)
        except PermissionError:
            # crun closes its process to its own user, unless an engine's namespace is around both.
            raise ContainerError(
                f"this user may not enter the namespaces of process {self._pid}",
                "start the container with Podman, with runc, or through gpuhook-runtime",
            ) from None

    def claim(self, root: int) -> set[str]:
        """The ids of the mounts under `root` that are the container's alone, such as its /dev.

        A volume is not: what is written there lands on the host, and so may what is mounted.
        """
        root_id, prefix = descriptors.mount_id(root), descriptors.path_of(root) + "/"
        table = descriptors.read_own("mountinfo")
        home = (
            b""
            if self._is_home
            else files.read_all(self._home_mounts, "mountinfo", 256 * files.MIB)
        )
        own = {root_id}
        escaped = prefix.replace("\\", "\\134").replace(" ", "\\040")
        for line in table.split("\n"):
            if escaped not in line and not line.startswith(f"{root_id} "):
                continue
            head, _, tail = line.partition(" - ")
            mount, _, device, _, point, _, *tags = head.split(" ")
            if mount == root_id:
                groups = [tag for tag in tags if tag.startswith("shared:")]
                if groups and (self._is_home or f" {groups[0]} ".encode() in home):
                    with Descriptor(os.open(_unescape(point), os.O_PATH)) as fd:
                        mounts.stop_propagation(fd)
            elif tail.startswith(("tmpfs ", "proc ")) and _is_private(device, escaped, table):
                own.add(mount)
        if self._is_home:
            own |= staged(table, self._hosts_mounts, root_id, escaped)
        return own


def staged(table: str, outside: str, root_id: str, prefix: str) -> set[str]:
    """The ids of the mounts that the caller made for this container out of a tmpfs of its own.

    Apptainer mounts one that the host does not have, and puts the root and /dev side by side in it.
    """
    rows = {row[0]: row for row in (line.split(" ") for line in table.split("\n") if line)}
    stage = rows.get(root_id)
    while stage and f"{stage[4]}/" == prefix:
        stage = rows.get(stage[1]) if stage[1] != stage[0] else None
    if not stage or stage[stage.index("-", 6) + 1] != "tmpfs" or f" {stage[2]} " in outside:
        return set()
    # Never the caller's own /dev or /tmp, whatever they lie on.
    callers = {row[3] for row in rows.values() if row[2] == stage[2] and row[4][1:] in _STAGED}
    places = [prefix + name for name in _STAGED]
    return {
        mount
        for mount, _, device, part, point, *_ in rows.values()
        if device == stage[2] and point in places and part not in callers
    }


def mounted_on(root: int) -> list[str]:
    """The paths in `root` that other mounts cover, but for those inside one another."""
    root_id, prefix = descriptors.mount_id(root), descriptors.path_of(root)
    rows = [line.split(" ") for line in descriptors.read_own("mountinfo").split("\n") if line]
    points = {_unescape(row[4]) for row in rows if row[1] == root_id}
    inside = [point.removeprefix(prefix) for point in points if point.startswith(f"{prefix}/")]
    return [path for path in inside if not any(path.startswith(f"{one}/") for one in inside)]


def _is_private(device: str, prefix: str, table: str) -> bool:
    """Whether every mount of this filesystem lies under `prefix`."""
    return all(rest.split(" ", 2)[1].startswith(prefix) for rest in table.split(f" {device} ")[1:])


def _unescape(field: str) -> str:
    """Undo mountinfo's octal escapes."""
    first, *escaped = field.split("\\")
    return first + "".join(chr(int(part[:3], 8)) + part[3:] for part in escaped)
