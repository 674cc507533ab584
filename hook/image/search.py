"""Where an image's loader and shell look, and what they would find there."""

from __future__ import annotations

import errno
import os

from hook.errors import ContainerError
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
_MAX_CONF_FILES = _MAX_CONF_DIRECTORIES = 1024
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
                flags = _describe(image, f"{directory}/{name}")[1]
            except OSError:
                continue
            found.append(Shadow(name, f"{directory}/{name}", flags, compat))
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
            names = image.names(directory, 4 * _MAX_UNLISTED)
            paths += [f"{directory}/{one}" for one in names if one[:3] == "lib" and ".so" in one]
            if len(paths) > _MAX_UNLISTED or len(names) == 4 * _MAX_UNLISTED:
                raise ContainerError(
                    f"the image's ld.so.cache is older than over {_MAX_UNLISTED} libraries",
                    "run ldconfig in the image",
                )
    entries: dict[tuple[str, int], ldcache.Entry] = {}
    for entry in _entries(image, paths):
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
    names = image.names(LOADER_CONF_DIR, _MAX_CONF_FILES + 1)
    if len(names) > _MAX_CONF_FILES:
        raise _too_long(f"{LOADER_CONF_DIR} has over {_MAX_CONF_FILES} files")
    paths = [f"{LOADER_CONF_DIR}/{name}" for name in names if name.endswith(".conf")]
    directories: dict[str, int] = {}
    room = _TEXT_LIMIT * 4
    for path in (*paths, "/etc/ld.so.conf"):
        if path == LOADER_CONF:
            continue
        try:
            with image.open_file(path) as fd:
                status = os.fstat(fd)
                text, changed = os.read(fd, min(status.st_size, room + 1)), status.st_mtime_ns
        except OSError:
            continue
        if (room := room - len(text)) < 0:
            raise _too_long(f"ld.so.conf, with {path}, is over {_TEXT_LIMIT * 4 >> 10} KiB")
        for line in os.fsdecode(text).split("\n"):
            directory = line.partition("#")[0].strip().rstrip("/")
            if directory.startswith("/") and directory.isprintable():
                directories.setdefault(directory, changed)
    if len(directories) > _MAX_CONF_DIRECTORIES:
        raise _too_long(f"ld.so.conf lists over {_MAX_CONF_DIRECTORIES} directories")
    return directories


def _too_long(cause: str) -> ContainerError:
    return ContainerError(f"the image's {cause}", "shorten the loader's configuration")
