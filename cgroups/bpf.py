"""The bpf(2) commands that device filters need."""

from __future__ import annotations

import errno
import os

from cgroups._native import ffi, lib
from cgroups.ebpf import INSTRUCTION_SIZE
from cgroups.rules import CgroupError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_COMMANDS = {
    "PROG_LOAD": 5,
    "OBJ_PIN": 6,
    "OBJ_GET": 7,
    "PROG_ATTACH": 8,
    "PROG_DETACH": 9,
    "PROG_GET_FD_BY_ID": 13,
    "OBJ_GET_INFO_BY_FD": 15,
    "PROG_QUERY": 16,
    "LINK_UPDATE": 29,
    "LINK_GET_FD_BY_ID": 30,
    "LINK_GET_NEXT_ID": 31,
}
ALLOW_MULTI = 2
_REPLACE = 4
_PROG_TYPE_CGROUP_DEVICE = 15
_CGROUP_DEVICE = 6
_LINK_TYPE_CGROUP = 3
_MAX_PROGRAMS = 4096
NAME = "gpuhook"


class Handle(int):
    """The descriptor of a program, a link or a cgroup, which `with` closes."""

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self)


def open_cgroup(directory: str) -> Handle:
    return Handle(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))


def _call(command: str, attr: Any) -> int:
    result: int = lib.bpf(_COMMANDS[command], attr, ffi.sizeof(attr[0]))
    if result < 0:
        raise CgroupError(ffi.errno, f"bpf(BPF_{command}): {os.strerror(ffi.errno)}")
    return result


def load(code: bytes, name: str = NAME) -> Handle:
    instructions, licence = ffi.from_buffer(code), ffi.new("char[]", b"Apache")
    count = len(code) // INSTRUCTION_SIZE
    attr = ffi.new("struct prog_load *", (_PROG_TYPE_CGROUP_DEVICE, count, instructions, licence))
    attr.prog_name = name.encode()
    try:
        return Handle(_call("PROG_LOAD", attr))
    except CgroupError as error:
        if error.errno != errno.EPERM or not _lift_memory_lock_limit():
            raise
    return Handle(_call("PROG_LOAD", attr))


def _lift_memory_lock_limit() -> bool:
    """Before Linux 5.11, every program of a user counts against RLIMIT_MEMLOCK."""
    import resource

    try:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
    except (ValueError, OSError):
        return False
    return True


def attached(cgroup: int, inherited: bool = False) -> tuple[list[int], int]:
    """The ids of the cgroup's device filters, and the flags that they were attached with."""
    ids = ffi.new("uint32_t[]", _MAX_PROGRAMS)
    query = ffi.new(
        "struct prog_query *", (cgroup, _CGROUP_DEVICE, int(inherited), 0, ids, _MAX_PROGRAMS)
    )
    _call("PROG_QUERY", query)
    return list(ids[0 : query.prog_cnt]), query.attach_flags


def open_program(program_id: int) -> Handle:
    return Handle(_call("PROG_GET_FD_BY_ID", ffi.new("struct by_id *", (program_id,))))


def _fill(fd: int, info: Any) -> Any:
    _call("OBJ_GET_INFO_BY_FD", ffi.new("struct get_info *", (fd, ffi.sizeof(info[0]), info)))
    return info


def identify(program: int) -> tuple[int, str]:
    """A program's id and name."""
    info = _fill(program, ffi.new("struct prog_info *"))
    return info.id, ffi.string(info.name).decode(errors="replace")


def dump(program: int) -> bytes:
    """A program's instructions, or b"" when the kernel withholds them."""
    size = _fill(program, ffi.new("struct prog_info *")).xlated_prog_len
    code = ffi.new("char[]", size)
    info = ffi.new("struct prog_info *", {"xlated_prog_len": size, "xlated_prog_insns": code})
    return bytes(ffi.buffer(code)) if size and _fill(program, info).xlated_prog_insns else b""


def attach(cgroup: int, program: int, flags: int = ALLOW_MULTI, replacing: int = 0) -> None:
    attr = ffi.new("struct prog_attach *", (cgroup, program, _CGROUP_DEVICE, flags, replacing))
    _call("PROG_ATTACH", attr)


def detach(cgroup: int, program: int) -> None:
    _call("PROG_DETACH", ffi.new("struct prog_attach *", (cgroup, program, _CGROUP_DEVICE)))


def replace(cgroup: int, old: int, new: int, flags: int) -> None:
    """Put `new` in the place of `old`. At no moment is the cgroup without either."""
    if not flags & ALLOW_MULTI:
        attach(cgroup, new, flags)
        return
    try:
        attach(cgroup, new, ALLOW_MULTI | _REPLACE, old)
    except CgroupError as error:
        if error.errno == errno.EINVAL:  # Before Linux 5.6.
            attach(cgroup, new)
            detach(cgroup, old)
        elif error.errno != errno.ENOENT or not _update_link(cgroup, old, new):
            raise


def _update_link(cgroup: int, old: int, new: int) -> bool:
    wanted = (_LINK_TYPE_CGROUP, identify(old)[0], os.fstat(cgroup).st_ino)
    for link_id in _link_ids():
        try:
            link = Handle(_call("LINK_GET_FD_BY_ID", ffi.new("struct by_id *", (link_id,))))
        except CgroupError:
            continue  # It went away meanwhile.
        with link:
            info = _fill(link, ffi.new("struct link_info *"))
            if (info.type, info.prog_id, info.cgroup_id) == wanted:
                _call("LINK_UPDATE", ffi.new("struct link_update *", (link, new, _REPLACE, old)))
                return True
    return False


def _link_ids() -> list[int]:
    ids = [0]
    while True:
        cursor = ffi.new("struct by_id *", (ids[-1],))
        try:
            _call("LINK_GET_NEXT_ID", cursor)
        except CgroupError:
            return ids[1:]
        ids.append(cursor.next_id)


def open_pin(path: str) -> Handle:
    name = ffi.new("char[]", os.fsencode(path))
    return Handle(_call("OBJ_GET", ffi.new("struct pin *", (name,))))


def pin(program: int, path: str) -> None:
    name = ffi.new("char[]", os.fsencode(path))
    _call("OBJ_PIN", ffi.new("struct pin *", (name, program)))
