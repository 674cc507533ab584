"""Mounting on descriptors, with the calls that Linux 4.18 has."""

from __future__ import annotations

import errno
import os
import stat

from hook.files import Descriptor
from hook.linux import descriptors, syscalls

READ_ONLY = 1
NO_SUID = 2
NO_DEV = 4
NO_EXEC = 8
_REMOUNT = 32
_BIND = 4096
_RECURSIVE = 16384
_PRIVATE = 1 << 18
_SLAVE = 1 << 19


def _mount(source: str, target: int, filesystem: str, flags: int, options: str = "") -> None:
    # mount(2) takes no descriptors, but follows the links in /proc/self/fd.
    os.fchdir(descriptors.own_proc())
    syscalls.mount(source, f"fd/{target}", filesystem, flags, options)


def bind(source: int, parent: int, name: str, flags: int) -> None:
    """Mount `source` on the entry `name` of `parent`: on a link, and never through it."""
    with Descriptor(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)) as target:
        _mount(f"fd/{source}", target, "", _BIND)
    # The old descriptor lies beneath the new mount, and the name may have been swapped since.
    with _entry(parent, name) as mounted:
        if descriptors.identity(os.fstat(mounted)) != descriptors.identity(os.fstat(source)):
            raise OSError(errno.EBUSY, "it was replaced while it was being mounted", name)
        restrict(mounted, flags)
        if stat.S_ISDIR(os.fstat(mounted).st_mode):
            # It may be a peer of the host's mount, which would then show whatever is mounted in it.
            stop_propagation(mounted)


def bind_as_it_is(source: int, target: int, recursive: bool) -> None:
    """Show `source` on `target`, with the flags and the propagation that it has."""
    _mount(f"fd/{source}", target, "", _BIND | (_RECURSIVE if recursive else 0))


def restrict(mounted: int, flags: int) -> None:
    # statvfs has the same bits. A user namespace may not clear any of them.
    present = os.fstatvfs(mounted).f_flag & (READ_ONLY | NO_SUID | NO_DEV | NO_EXEC)
    _mount("", mounted, "", _REMOUNT | _BIND | flags | present)


def new(filesystem: str, parent: int, name: str, flags: int, options: str) -> Descriptor:
    """Mount a new filesystem on the entry `name` of `parent`, and return its root.

    `options` can name one of our descriptors as fd/N.
    """
    with _entry(parent, name) as target:
        _mount(filesystem, target, filesystem, flags, options)
        mounted = _entry(parent, name)
        if os.fstat(mounted).st_dev == os.fstat(target).st_dev:
            os.close(mounted)
            raise OSError(errno.EBUSY, "it was replaced while it was being mounted", name)
    return mounted


def stop_propagation(mount_root: int) -> None:
    _mount("", mount_root, "", _SLAVE)


def make_private(mount_root: int) -> None:
    _mount("", mount_root, "", _PRIVATE | _RECURSIVE)


def detach(mount_root: int) -> None:
    """Unmount it, with all that is mounted in it."""
    os.fchdir(descriptors.own_proc())
    syscalls.unmount(f"fd/{mount_root}")


def _entry(parent: int, name: str) -> Descriptor:
    fd = Descriptor(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent))
    if stat.S_ISLNK(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.ELOOP, "a link is in the place of a mount point", name)
    return fd
