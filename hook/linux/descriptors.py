"""What /proc tells of an open descriptor. It is reached through a descriptor too, since the
/proc of another mount namespace may be anyone's."""

from __future__ import annotations

import os

from hook import files
from hook.files import Descriptor

_own_proc: dict[int, int] = {}


def own_proc() -> int:
    """/proc/self. Call it once before leaving the host's mount namespace."""
    pid = os.getpid()
    if pid not in _own_proc:
        _own_proc[pid] = os.open("/proc/self", os.O_PATH | os.O_DIRECTORY)
    return _own_proc[pid]


def reopen(fd: int, flags: int) -> Descriptor:
    """Open the very file that an O_PATH descriptor holds."""
    return Descriptor(os.open(f"fd/{fd}", flags, dir_fd=own_proc()))


def path_of(fd: int) -> str:
    return os.readlink(f"fd/{fd}", dir_fd=own_proc())


def read_own(name: str) -> str:
    with Descriptor(os.open(name, os.O_RDONLY, dir_fd=own_proc())) as fd:
        return os.fsdecode(files.read_all(fd, name, 256 * files.MIB))


def mount_id(fd: int) -> str:
    return read_own(f"fdinfo/{fd}").partition("mnt_id:")[2].split(None, 1)[0]


def identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def detach(name: str, keep: int) -> int:
    """Close every descriptor but `keep`, which may move: a runtime waits for its hook's pipes."""
    while keep < 3:
        keep = os.dup(keep)
    os.closerange(0, keep)
    os.closerange(keep + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    for _ in range(3):
        os.open(os.devnull, os.O_RDWR)
    os.chdir("/")
    try:
        with Descriptor(os.open("/proc/self/comm", os.O_WRONLY)) as comm:
            os.write(comm, name.encode())
    except OSError:
        pass
    return keep
