"""Finding damage in the store that leaves a file's size and time as they were."""

import filecmp
import os
import zlib
from collections.abc import Iterator

from hook import files, jsonio
from hook.driver.store.manifest import DriverFile, DriverFiles

# For when only the store has a file. An older gpuhook passes over a name with a dot.
CHECKSUMS = ".checksums.json"
_FORMAT = 1


def examine(driver_files: DriverFiles) -> Iterator[tuple[DriverFile, bool]]:
    """Each file, and whether it is sound. Reading them all takes seconds."""
    recorded = _recorded(driver_files)
    for file in driver_files.files:
        try:
            if not is_only_copy(file):
                is_sound = os.path.samefile(file.origin, file.source) or filecmp.cmp(
                    file.origin, file.source, shallow=False
                )
            else:
                is_sound = file.path not in recorded or recorded[file.path][1] == _checksum(file)
        except OSError:
            is_sound = False
        yield file, is_sound


def record(driver_files: DriverFiles) -> None:
    """Of files that are known to be sound. One that the host has replaced is read again."""
    recorded, sums = _recorded(driver_files), {}
    for file in driver_files.files:
        changed, known = os.stat(file.source).st_mtime_ns, recorded.get(file.path)
        is_known = known and (known[0] == changed or is_only_copy(file))
        sums[file.path] = known if is_known else [changed, _checksum(file)]
    if sums != recorded:
        document = jsonio.dumps({"format": _FORMAT, "files": sums})
        files.write_atomic(f"{driver_files.home}/{CHECKSUMS}", document)


def is_same(source: str, target: str) -> bool:
    if not os.path.exists(target):
        return False
    one, other = os.stat(source), os.stat(target)
    return (one.st_size, one.st_mtime_ns) == (other.st_size, other.st_mtime_ns)


def is_only_copy(file: DriverFile) -> bool:
    return os.path.realpath(file.origin) == os.path.realpath(file.source)


def _recorded(driver_files: DriverFiles) -> dict[str, list[int]]:
    """By path, the file's time and its checksum."""
    document = files.read_document(f"{driver_files.home}/{CHECKSUMS}", _FORMAT) or {}
    return document["files"] if isinstance(document.get("files"), dict) else {}


def _checksum(file: DriverFile) -> int:
    value = 0
    with open(file.source, "rb") as opened:
        while chunk := opened.read(files.MIB):
            value = zlib.crc32(chunk, value)
    return value
