"""The system calls that `os` lacks, raising OSError as `os` does."""

from __future__ import annotations

import os

from hook.files import Descriptor
from hook.linux._native import ffi, lib

RESOLVE_NO_XDEV = 0x01
RESOLVE_NO_MAGICLINKS = 0x02
RESOLVE_IN_ROOT = 0x10

CLONE_NEWNS = 0x00020000
CLONE_NEWUSER = 0x10000000

_MNT_DETACH = 2
# OPEN_TREE_CLONE, AT_EMPTY_PATH and AT_RECURSIVE.
_COPY_TREE = 0x1 | 0x1000 | 0x8000
# MOVE_MOUNT_F_EMPTY_PATH and MOVE_MOUNT_T_EMPTY_PATH.
_BY_DESCRIPTORS = 0x4 | 0x40
_MOVE_MOUNT_BENEATH = 0x200


def _check(result: int, subject: str) -> int:
    if result < 0:
        raise OSError(ffi.errno, os.strerror(ffi.errno), subject)
    return result


def openat2(directory: int, path: str, flags: int, resolve: int) -> Descriptor:
    if "\0" in path:
        raise ValueError("embedded null byte")
    fd = lib.open_resolved(directory, os.fsencode(path), flags | os.O_CLOEXEC, resolve)
    return Descriptor(_check(fd, path))


def mount(source: str, target: str, filesystem: str, flags: int, options: str = "") -> None:
    source_name, target_name, kind = map(os.fsencode, (source, target, filesystem))
    _check(lib.mount(source_name, target_name, kind, flags, os.fsencode(options)), "mount")


def unmount(target: str) -> None:
    """Lazily: whoever has a file of it open keeps that."""
    _check(lib.umount2(os.fsencode(target), _MNT_DETACH), "umount")


def open_tree(top: int) -> Descriptor:
    """A copy of the mounts at and below `top`, which belongs to no namespace yet. Linux 5.2."""
    return Descriptor(_check(lib.copy_tree(top, _COPY_TREE | os.O_CLOEXEC), "open_tree"))


def move_mount(tree: int, target: int, beneath: bool = False) -> None:
    """`beneath` the mount that `target` is the root of takes Linux 6.5."""
    flags = _BY_DESCRIPTORS | _MOVE_MOUNT_BENEATH * beneath
    _check(lib.place_tree(tree, target, flags), "move_mount")


def unshare(kind: int) -> None:
    _check(lib.unshare(kind), "unshare")


def setns(fd: int, kind: int) -> None:
    _check(lib.setns(fd, kind), "setns")


def set_file_owner(uid: int, gid: int) -> None:
    """Files that we create from now on belong to this user. Our capabilities stay."""
    _check(lib.set_file_owner(uid, gid), "setfsuid")
