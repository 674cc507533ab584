"""Looking at other processes, and signalling them."""

from __future__ import annotations

import ctypes
import errno
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress

from hook import files

Device = tuple[int, int]

_AT_FDCWD, _AT_STATX_DONT_SYNC, _STATX_TYPE = -100, 0x4000, 1
# Of struct statx: stx_mode, stx_rdev_major and stx_rdev_minor.
_STATX = struct.Struct("=28xH98xII120x")
_statx = getattr(ctypes.CDLL(None, use_errno=True), "statx", None)


def pids() -> list[int]:
    return sorted(int(name) for name in os.listdir("/proc") if name.isdecimal())


def name(pid: int) -> str:
    return files.read_text(f"/proc/{pid}/comm").removesuffix("\n")


def is_in_our_namespace(pid: int) -> bool:
    """Of pids. A process that has just ended counts, since it is nobody's obstacle."""
    try:
        return os.readlink(f"/proc/{pid}/ns/pid") == os.readlink("/proc/self/ns/pid")
    except OSError as error:
        return error.errno in (errno.ENOENT, errno.ESRCH)


def parse_stat(text: str) -> tuple[str, int] | None:
    """The state and the start time in /proc/PID/stat, where the name may hold anything."""
    fields = text.rpartition(") ")[2].split()
    return (fields[0], int(fields[19])) if len(fields) > 19 and fields[19].isdecimal() else None


def status(pid: int) -> tuple[str, int] | None:
    return parse_stat(files.read_text(f"/proc/{pid}/stat"))


def live_thread(pid: int) -> int:
    """Once the first thread has ended, only the others show the process's files."""
    threads = [int(tid) for tid in files.list_directory(f"/proc/{pid}/task")]
    return next((tid for tid in threads if tid != pid), pid)


def open_devices(pid: int) -> Iterator[Device]:
    """Raises OSError when the process has gone or is not ours to see."""
    for fd in os.listdir(f"/proc/{pid}/fd"):
        if device := _character_device(f"/proc/{pid}/fd/{fd}"):
            words = files.read_text(f"/proc/{pid}/fdinfo/{fd}").partition("flags:")[2].split()
            # An O_PATH descriptor never reached the driver.
            if words and not int(words[0], 8) & os.O_PATH:
                yield device


def parse_maps(text: str) -> dict[str, str]:
    """A path for each file in /proc/PID/maps, by the name of one of its links in map_files."""
    found = {}
    for row in (line.split(None, 5) for line in text.split("\n")):
        if len(row) == 6 and row[5].startswith("/"):
            link = "-".join(address.lstrip("0") or "0" for address in row[0].split("-"))
            found[row[3], row[4]] = link, row[5]
    return dict(found.values())


def mapped_devices(pid: int) -> Iterator[Device]:
    """A mapping holds a device after its descriptor is closed."""
    with open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
        mapped = parse_maps(maps.read())
    for link, path in mapped.items():
        try:
            device = _character_device(f"/proc/{pid}/map_files/{link}")
        except PermissionError:  # These links need CAP_SYS_ADMIN.
            is_node = path.startswith("/dev/")
            device = _character_device(f"/proc/{pid}/root{path}") if is_node else None
        if device:
            yield device


def _character_device(path: str) -> Device | None:
    """By statx, which can be told not to ask a file server: it may be down."""
    buffer = ctypes.create_string_buffer(_STATX.size)
    arguments = _AT_FDCWD, os.fsencode(path), _AT_STATX_DONT_SYNC, _STATX_TYPE, buffer
    if _statx and _statx(*arguments) == 0:
        mode, major, minor = _STATX.unpack(buffer)
    elif _statx and ctypes.get_errno() not in (errno.ENOSYS, errno.EPERM, errno.EACCES):
        return None
    else:
        try:
            found = os.stat(path)
        except PermissionError as error:
            if error.errno == errno.EPERM:
                raise
            return None
        except OSError:
            return None
        mode, major, minor = found.st_mode, os.major(found.st_rdev), os.minor(found.st_rdev)
    return (major, minor) if stat.S_ISCHR(mode) else None


def send(pid: int, started: int, *signals: int) -> bool:
    """Signal the process that started at `started`, and never a later one with its pid."""
    if pid in (1, os.getpid()):
        return False
    try:
        # A descriptor of this directory is a pidfd, and stays with the process that it found.
        handle = files.Descriptor(os.open(f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY))
    except OSError:
        return False
    with handle, suppress(ProcessLookupError):
        if (now := status(pid)) and now[1] == started:
            for number in signals:
                if not _send_by_pidfd(handle, number):
                    os.kill(pid, number)
            return True
    return False


def _send_by_pidfd(handle: int, number: int) -> bool:
    """False before Linux 5.1. Python's own wrapper is missing when built on older headers."""
    pidfd_send_signal = 424
    if ctypes.CDLL(None, use_errno=True).syscall(pidfd_send_signal, int(handle), number, None, 0):
        if ctypes.get_errno() == errno.ESRCH:
            raise ProcessLookupError
        return False
    return True
