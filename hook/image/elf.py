"""The few facts that gpuhook needs of an ELF file, which may be a stranger's."""

from __future__ import annotations

import _struct as struct
import os

from hook.architecture import CACHE_FLAGS
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PT_LOAD, _PT_DYNAMIC, _PT_INTERP = 1, 2, 3
_SHT_NOTE = 7
_DT_NULL, _DT_STRTAB, _DT_SONAME = 0, 5, 14
_READ_LIMIT = 1 << 16
_NOTE_SECTION_LIMIT = 16


class _Layout(Record):
    """Struct formats that pick the same fields out of either word size."""

    header: str  # machine, program and section table offsets, then their entry sizes and counts
    segment: str  # type, offset, address, size
    section: str  # type, offset, size
    dynamic: str  # tag, value


_LAYOUTS = {
    32: _Layout("<18xH8xII6xHHHH", "<III4xI", "<4xI8xII", "<iI"),
    64: _Layout("<18xH12xQQ6xHHHH", "<I4xQQ8xQ", "<4xI16xQQ", "<qQ"),
}


class Elf:
    """Every method raises ValueError for a file that is not what it claims to be."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        identity = self._read(0, 6)
        if identity[:4] != b"\x7fELF" or identity[4:] not in (b"\1\1", b"\2\1"):
            raise ValueError("not a little-endian ELF file")
        self.bits = 32 * identity[4]
        self._layout = _LAYOUTS[self.bits]
        header = self._unpack(self._layout.header, self._read(0, 64), 0)
        self.machine: int = header[0]
        self._segments = header[1], header[3], header[4]
        self._sections = header[2], header[5], header[6]

    def cache_flags(self) -> int | None:
        return CACHE_FLAGS.get((self.machine, self.bits))

    def is_whole(self) -> bool:
        """False for one that is still being written. Its table of sections comes last."""
        offset, step, count = self._sections
        segments = self._table(self._layout.segment, *self._segments)
        ends = [offset + step * count, *(start + size for _, start, _, size in segments)]
        return bool(max(ends) <= os.fstat(self._fd).st_size)

    def interpreter(self) -> str:
        for kind, offset, _, size in self._table(self._layout.segment, *self._segments):
            if kind == _PT_INTERP:
                return os.fsdecode(self._read(offset, size).partition(b"\0")[0])
        return ""

    def soname(self) -> str:
        segments = self._table(self._layout.segment, *self._segments)
        tags: dict[int, int] = {}
        step = struct.calcsize(self._layout.dynamic)
        for _, offset, _, size in [one for one in segments if one[0] == _PT_DYNAMIC][:1]:
            count = min(size, _READ_LIMIT) // step
            for tag, value in self._table(self._layout.dynamic, offset, step, count):
                if tag == _DT_NULL:
                    break
                tags[tag] = value
        if _DT_SONAME not in tags or _DT_STRTAB not in tags:
            return ""
        for kind, offset, address, size in segments:
            if kind == _PT_LOAD and address <= tags[_DT_STRTAB] < address + size:
                start = offset + tags[_DT_STRTAB] - address + tags[_DT_SONAME]
                return os.fsdecode(self._read(start, 256).partition(b"\0")[0])
        raise ValueError("its string table is in no segment")

    def notes(self) -> list[tuple[bytes, int, bytes]]:
        """The owner, type and content of each note."""
        sections = self._table(self._layout.section, *self._sections)
        found = []
        for _, offset, size in [one for one in sections if one[0] == _SHT_NOTE][
            :_NOTE_SECTION_LIMIT
        ]:
            data = self._read(offset, size)
            position = 0
            while position + 12 <= len(data):
                owner_size, content_size, kind = self._unpack("<III", data, position)
                content_start = position + 12 + owner_size + -owner_size % 4
                owner = data[position + 12 : position + 12 + owner_size].rstrip(b"\0")
                found.append((owner, kind, data[content_start : content_start + content_size]))
                position = content_start + content_size + -content_size % 4
        return found

    def _read(self, offset: int, size: int) -> bytes:
        if offset >= 1 << 62:
            raise ValueError("an offset is out of range")
        return os.pread(self._fd, min(size, _READ_LIMIT), offset)

    def _table(self, layout: str, offset: int, step: int, count: int) -> list[tuple[Any, ...]]:
        if count and step < struct.calcsize(layout):
            raise ValueError("a table's entries are too small")
        data = self._read(offset, step * count)
        return [self._unpack(layout, data, step * index) for index in range(count)]

    @staticmethod
    def _unpack(layout: str, data: bytes, offset: int) -> tuple[Any, ...]:
        if offset + struct.calcsize(layout) > len(data):
            raise ValueError("it is cut short")
        return struct.unpack_from(layout, data, offset)
