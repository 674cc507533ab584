"""Where an image's loader and shell look, and what they would find there."""

from __future__ import annotations

import errno
import os

from hook.image import ldcache
from hook.image.compat import CudaCompat, read_compat
from hook.image.elf import Elf
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence

    from hook.image.root import Image

LOADER_CONF_DIR = "/etc/ld.so.conf.d"
LOADER_CONF = f"{LOADER_CONF_DIR}/00-gpuhook.conf"
_TEXT_LIMIT = 1 << 16
_MAX_CONF_FILES = _MAX_CONF_DIRECTORIES = 64
_MAX_UNLISTED = 4096
_MUSL_DEFAULT = ("/lib", "/usr/local/lib", "/usr/lib")


class Shadow(Record):
    """A file of the image that would be found before the driver's file of that name."""

    name: str
    path: str
    # As in ld.so.cache. None for what is no library.
    flags: int | None
    # What the libcuda in its directory is, if there is one.
    compat: CudaCompat | None


def shadows(image: Image, searched: Mapping[str, Sequence[str]]) -> list[Shadow]:
    found = []
    for directory, names in searched.items():
        present = image.entries(directory, names)
        compat = _compat_behind(image, directory) if present else None
        for name in present:
            try:
                real = image.resolve(f"{directory}/{name}")
                flags = _describe(image, real)[1]
                # A link to some other program, such as `true`, is in the way, and not that program.
                if not real.rpartition("/")[2].startswith(name.partition(".")[0]):
                    real = f"{image.resolve(directory)}/{name}"
            except OSError:
                continue
            found.append(Shadow(name, real, flags, compat))
    return found


def _compat_behind(image: Image, directory: str) -> CudaCompat | None:
    """Its libcuda may be a link to a compat directory, such as one that an earlier start made."""
    try:
        real = image.resolve(f"{directory}/libcuda.so.1")
    except OSError:
        return None
    return read_compat(image, os.path.dirname(real))


def _describe(image: Image, path: str) -> tuple[str, int | None]:
    """A regular file's soname and cache flags."""
    with image.open_file(path) as fd:
        try:
            elf = Elf(fd)
            return elf.soname(), elf.cache_flags()
        except ValueError:
            return "", None


def musl_path(image: Image, path_file: str) -> Sequence[str]:
    try:
        text = os.fsdecode(image.read(path_file, _TEXT_LIMIT))
    except OSError as error:
        if error.errno == errno.EFBIG:
            raise
        return _MUSL_DEFAULT
    return [directory for directory in text.replace(":", "\n").split("\n") if directory]


def unlisted_libraries(image: Image, system: Sequence[str]) -> list[ldcache.Entry]:
    """The libraries in those directories of ld.so.conf that changed after the cache was built.

    NVIDIA's toolkit runs ldconfig at each start, and images that forgot to have come to rely on it.
    """
    cache = image.status(ldcache.PATH)
    built = cache.st_mtime_ns if cache and cache.st_size else -1
    defaults = [one for path in (*system, "/usr/lib") for one in (path, path.removeprefix("/usr"))]
    paths: list[str] = []
    for directory, listed in _configured(image).items():
        status = None if directory in defaults else image.status(directory)
        if status and max(status.st_mtime_ns, listed) > built:
            names = image.names(directory, _MAX_UNLISTED)
            paths += [f"{directory}/{one}" for one in names if one[:3] == "lib" and ".so" in one]
    entries: dict[tuple[str, int], ldcache.Entry] = {}
    for entry in _entries(image, paths[:_MAX_UNLISTED]):
        # The copy that loads without a GPU must load with one.
        if not any(image.status(f"{directory}/{entry.name}") for directory in defaults):
            entries.setdefault((entry.name, entry.flags), entry)
    return list(entries.values())


def _entries(image: Image, paths: Sequence[str]) -> Iterator[ldcache.Entry]:
    for path in paths:
        try:
            soname, flags = _describe(image, path)
        except OSError:
            continue
        name = path.rpartition("/")[2]
        if flags and soname and "/" not in soname:
            yield ldcache.Entry(soname, path, flags)
        if flags and (name.endswith(".so") or not soname):
            yield ldcache.Entry(name, path, flags)


def _configured(image: Image) -> dict[str, int]:
    """Each directory in the loader's configuration, with the time of the file that lists it."""
    names = image.names(LOADER_CONF_DIR, _MAX_CONF_FILES)
    paths = [f"{LOADER_CONF_DIR}/{name}" for name in names if name.endswith(".conf")]
    directories: dict[str, int] = {}
    for path in (*paths, "/etc/ld.so.conf"):
        if path == LOADER_CONF:
            continue
        try:
            with image.open_file(path) as fd:
                text, changed = os.fsdecode(os.read(fd, _TEXT_LIMIT)), os.fstat(fd).st_mtime_ns
        except OSError:
            continue
        for line in text.split("\n", 1024)[:1024]:
            directory = line.partition("#")[0].strip().rstrip("/")
            usable = directory.startswith("/") and directory.isprintable()
            if usable and len(directories) < _MAX_CONF_DIRECTORIES:
                directories.setdefault(directory, changed)
    return directories
