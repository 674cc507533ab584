"""The character devices that a process has open or mapped."""

import ctypes
import errno
import os
import stat
import struct
from collections.abc import Iterator

from hook import files

Device = tuple[int, int]

_AT_FDCWD, _AT_STATX_DONT_SYNC, _STATX_TYPE = -100, 0x4000, 1
# Of struct statx: stx_mode, stx_rdev_major and stx_rdev_minor.
_STATX = struct.Struct("=28xH98xII120x")
_statx = getattr(ctypes.CDLL(None, use_errno=True), "statx", None)


def opened(pid: int) -> Iterator[Device]:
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


def mapped_files(pid: int) -> dict[str, str]:
    with open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
        return parse_maps(maps.read())


def mapped(pid: int) -> Iterator[Device]:
    """A mapping holds a device after its descriptor is closed."""
    for link, path in mapped_files(pid).items():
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
        except OSError as error:
            if error.errno == errno.EPERM:
                raise
            return None
        mode, major, minor = found.st_mode, os.major(found.st_rdev), os.minor(found.st_rdev)
    return (major, minor) if stat.S_ISCHR(mode) else None
