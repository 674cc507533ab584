"""glibc's ld.so.cache, read as untrusted data, and extended without running ldconfig.

A cache is a header, a table of entries in descending name order, strings, and optionally an
extension. Entries stay as plain words, so that a merge costs little even with thousands.
"""

from __future__ import annotations

import _struct as struct
import os

from hook.architecture import NATIVE
from hook.files import MIB
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

PATH = "/etc/ld.so.cache"
SIZE_LIMIT = 4 * MIB

_MAGIC = b"glibc-ld.so.cache1.1"
_OLD_MAGIC = b"ld.so-1.7.0"
_HEADER_SIZE, _OLD_HEADER_SIZE = 48, 16
_OLD_ENTRY_WORDS = 3
# An entry is: flags, name, path, OS version, and two words of hardware capabilities.
_ENTRY_WORDS = 6
_ENTRY_SIZE = 4 * _ENTRY_WORDS
_LITTLE_ENDIAN = 2
_EXTENSION_MAGIC = 0xEAA42174
_HWCAPS_SECTION = 1
_STRING_LIMIT = 4096
_NAME_LIMIT = 255
_HIGH_BYTE_SHIFT = 256 if NATIVE.has_signed_chars else 0


class Entry(Record):
    name: str
    path: str
    flags: int


def _words(data: bytes, start: int, count: int) -> list[int]:
    chunk = data[start : start + 4 * count]
    if len(chunk) != 4 * count:
        raise ValueError("it is cut short")
    return memoryview(chunk).cast("I").tolist()


def _pack(words: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(words)}I", *words)


def sort_key(name: bytes) -> list[int]:
    """The loader's order: a run of digits counts as a number, and is above any other character."""
    key: list[int] = []
    in_number = False
    for char in name:
        if not 48 <= char <= 57:
            key.append(char if char < 128 else char - _HIGH_BYTE_SHIFT)
            in_number = False
        elif in_number:
            key[-1] = 256 + (key[-1] - 256) * 10 + char - 48
        else:
            key.append(256 + char - 48)
            in_number = True
    return [*key, 0]


class Cache:
    """Raises ValueError for data that the loader would not accept. b"" is an empty cache."""

    def __init__(self, data: bytes = b"") -> None:
        # After a merge, each addition that replaced an entry, with that entry's path.
        self.displaced: list[tuple[Entry, str]] = []
        self._table: list[int] = []
        self._data = b""  # What the table's string offsets count from.
        self._strings_start = 0
        self._hwcaps: list[int] = []
        self._keys: dict[int, list[int]] = {}
        self._runs: dict[tuple[int, int], list[int]] = {}
        if data.startswith(_OLD_MAGIC):
            self._read_old(data)
        elif data:
            self._read_new(data, standalone=True)
        if not self._are_strings(self._table[1::_ENTRY_WORDS] + self._table[2::_ENTRY_WORDS]):
            self._drop_damaged_entries()
        if not self._are_strings(self._hwcaps):
            self._hwcaps = []

    def _are_strings(self, offsets: list[int]) -> bool:
        return not offsets or self._strings_start <= min(offsets) <= max(offsets) < len(self._data)

    def _drop_damaged_entries(self) -> None:
        """The loader goes on finding the others, so they must stay."""
        words, self._table = self._table, []
        for start in range(0, len(words), _ENTRY_WORDS):
            if self._are_strings(words[start + 1 : start + 3]):
                self._table += words[start : start + _ENTRY_WORDS]

    def _read_old(self, data: bytes) -> None:
        (count,) = _words(data, _OLD_HEADER_SIZE - 4, 1)
        old = _words(data, _OLD_HEADER_SIZE, count * _OLD_ENTRY_WORDS)
        end = _OLD_HEADER_SIZE + 4 * len(old)
        # Until glibc 2.32, ldconfig wrote both formats, the new one inside the old one's strings.
        embedded = data[end + -end % 8 :]
        if embedded.startswith(_MAGIC):
            self._read_new(embedded, standalone=False)
            return
        self._data = data[end : data.rfind(b"\0") + 1]
        for start in range(0, len(old), _OLD_ENTRY_WORDS):
            self._table += (*old[start : start + _OLD_ENTRY_WORDS], 0, 0, 0)

    def _read_new(self, data: bytes, standalone: bool) -> None:
        if not data.startswith(_MAGIC):
            raise ValueError("it is not an ld.so.cache")
        count, strings_size, flags, extension = _words(data, len(_MAGIC), 4)
        if flags & 3 not in (0, _LITTLE_ENDIAN):
            raise ValueError("it is for another byte order")
        self._table = _words(data, _HEADER_SIZE, count * _ENTRY_WORDS)
        self._strings_start = _HEADER_SIZE + count * _ENTRY_SIZE
        # The loader does not go by the stated size, so a wrong one must cost no entry.
        furthest = max(self._table[1::_ENTRY_WORDS] + self._table[2::_ENTRY_WORDS], default=0)
        end = data.find(b"\0", max(furthest, self._strings_start + strings_size - 1))
        self._data = data[: (end if end >= 0 else data.rfind(b"\0")) + 1]
        # Without the extension the loader passes over glibc-hwcaps entries, to the plain ones.
        if extension and standalone:
            try:
                self._read_extension(data, extension)
            except ValueError:
                self._hwcaps = []

    def _read_extension(self, data: bytes, extension: int) -> None:
        magic, sections = _words(data, extension, 2)
        for number in range(min(sections, 16) if magic == _EXTENSION_MAGIC else 0):
            tag, _, start, size = _words(data, extension + 8 + 16 * number, 4)
            if tag == _HWCAPS_SECTION:
                self._hwcaps = _words(data, start, size // 4)

    def __len__(self) -> int:
        return len(self._table) // _ENTRY_WORDS

    def _string(self, index: int, word: int, limit: int = _STRING_LIMIT) -> bytes:
        start = self._table[index * _ENTRY_WORDS + word]
        end = self._data.find(b"\0", start, start + limit)
        return self._data[start : end if end >= 0 else start + limit]

    def entries(self) -> list[Entry]:
        return [
            Entry(
                os.fsdecode(self._string(index, 1)),
                os.fsdecode(self._string(index, 2)),
                self._table[index * _ENTRY_WORDS],
            )
            for index in range(len(self))
        ]

    def _key(self, index: int) -> list[int]:
        offset = self._table[index * _ENTRY_WORDS + 1]
        if offset not in self._keys:
            self._keys[offset] = sort_key(self._string(index, 1, _NAME_LIMIT))
        return self._keys[offset]

    def path_of(self, name: str, flags: int) -> str | None:
        """That of the first entry with this name and these flags."""
        key = sort_key(os.fsencode(name))
        matches = self._matches(key, flags, self._first_not_above(key, 0))
        return os.fsdecode(self._string(matches[0], 2)) if matches else None

    def has(self, entry: Entry) -> bool:
        return self.path_of(entry.name, entry.flags) is not None

    def _matches(self, key: list[int], flags: int, first: int) -> list[int]:
        if first == len(self) or self._key(first) != key:
            return []
        # Kept, since a whole table can have one key, and so can thousands of names: so.1, so.01.
        if (first, flags) not in self._runs:
            end = first + 1
            while end < len(self) and self._key(end) == key:
                end += 1
            run = range(first, end)
            self._runs[first, flags] = [i for i in run if self._table[i * _ENTRY_WORDS] == flags]
        return self._runs[first, flags]

    def _first_not_above(self, key: list[int], low: int) -> int:
        if low == len(self) or self._key(low) <= key:
            return low  # A driver's libraries are mostly neighbours.
        high = len(self)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self._key(middle) > key else (low, middle)
        return low

    def merged(self, additions: Sequence[Entry], stale_prefixes: Sequence[str] = ()) -> bytes:
        """This cache with `additions`, in the new format, which every glibc since 2.2 reads.

        An addition replaces the entries with its name and flags. Entries whose path starts
        with one of `stale_prefixes` go as well.
        """
        prefixes = tuple(p.encode() for p in stale_prefixes if p.encode() in self._data)
        everything = range(len(self) if prefixes else 0)
        dropped = {index for index in everything if self._string(index, 2).startswith(prefixes)}
        strings = bytearray(self._data[self._strings_start :])
        inserted: dict[int, list[int]] = {}
        position = 0
        keyed = [(sort_key(os.fsencode(one.name)), one.flags, one.path, one) for one in additions]
        for key, *_, entry in sorted(keyed, key=lambda item: item[:3], reverse=True):
            position = self._first_not_above(key, position)
            if matches := self._matches(key, entry.flags, position):
                dropped.update(matches)
                self.displaced.append((entry, os.fsdecode(self._string(matches[-1], 2))))
            # A root that is started again and again reuses its strings, and does not grow.
            path = self._intern(strings, entry.path, search=bool(prefixes))
            if entry.path.endswith(f"/{entry.name}"):
                name = path + len(os.fsencode(entry.path[: -len(entry.name)]))
            else:
                name = self._intern(strings, entry.name, search=True)
            inserted.setdefault(position, []).extend((entry.flags, name, path, 0, 0, 0))

        table: list[int] = []
        copied = 0
        for index in sorted({*inserted, *dropped}):
            table += self._table[copied * _ENTRY_WORDS : index * _ENTRY_WORDS]
            table += inserted.get(index, ())
            copied = index + (index in dropped)
        table += self._table[copied * _ENTRY_WORDS :]
        return self._serialise(table, bytes(strings))

    def _intern(self, strings: bytearray, text: str, search: bool) -> int:
        encoded = os.fsencode(text) + b"\0"
        offset = strings.find(encoded) if search else -1
        if offset < 0:
            offset = len(strings)
            strings += encoded
        return self._strings_start + offset

    def _serialise(self, table: list[int], strings: bytes) -> bytes:
        strings_start = _HEADER_SIZE + 4 * len(table)
        shift = strings_start - self._strings_start
        for word in (1, 2):
            table[word::_ENTRY_WORDS] = [offset + shift for offset in table[word::_ENTRY_WORDS]]
        extension_start = 0
        extension = b""
        if self._hwcaps:
            strings += bytes(-len(strings) % 4)
            extension_start = strings_start + len(strings)
            section = (_HWCAPS_SECTION, 0, extension_start + 24, 4 * len(self._hwcaps))
            names = (offset + shift for offset in self._hwcaps)
            extension = _pack((_EXTENSION_MAGIC, 1, *section, *names))
        header = len(table) // _ENTRY_WORDS, len(strings), _LITTLE_ENDIAN, extension_start
        return _MAGIC + _pack((*header, 0, 0, 0, *table)) + strings + extension
