"""Mounts, nodes and files of the lab's own machine."""

import ctypes
import os
import re
import shutil
import stat
from pathlib import Path

from tests.lab.base import require_lab

MS_RDONLY, MS_BIND, MNT_DETACH = 1, 4096, 2
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result, path):
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))


def mount(source, target, kind="", flags=0, options=""):
    """By system call, since starting mount(8) is slow under emulation."""
    require_lab()
    source, path, kind, options = map(os.fsencode, (source, target, kind, options))
    _check(_libc.mount(source, path, kind, ctypes.c_ulong(flags), options), target)


def mount_points():
    lines = Path("/proc/self/mountinfo").read_text().splitlines()
    return [re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), line.split()[4]) for line in lines]


def unmount_beneath(*paths):
    """Unmount everything at or beneath these paths."""
    require_lab()
    prefixes = tuple(f"{path}/" for path in paths)
    # Hidden mounts show only once their cover is gone.
    while points := [point for point in mount_points() if f"{point}/".startswith(prefixes)]:
        outermost = min(points, key=len)
        _check(_libc.umount2(os.fsencode(outermost), MNT_DETACH), outermost)


def remove(*paths):
    """Remove files or trees, and whatever is mounted in them."""
    unmount_beneath(*paths)
    for path in paths:
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        elif os.path.lexists(path):
            os.unlink(path)


def make_node(path, major, minor, mode=0o666):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    os.mknod(path, stat.S_IFCHR, os.makedev(major, minor))
    path.chmod(mode)
