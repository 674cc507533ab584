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


def setns(fd: int, kind: int) -> None:
    _check(lib.setns(fd, kind), "setns")


def set_file_owner(uid: int, gid: int) -> None:
    """Files that we create from now on belong to this user. Our capabilities stay."""
    _check(lib.set_file_owner(uid, gid), "setfsuid")
