"""Finding one driver version's files under a root, wherever the distribution keeps them."""

import os
import re
import stat
import time
from collections.abc import Iterable, Iterator, Sequence

from hook.architecture import NATIVE
from hook.config import Config
from hook.driver import kernel
from hook.driver.store import catalog
from hook.driver.store.manifest import NVML, DriverFile, Stamps, stamp, stamp_of
from hook.files import read_text
from hook.image import ldcache
from hook.image.confined import Root
from hook.image.elf import Elf
from hook.linux import descriptors

_OWN_FLAGS = [one.cache_flags for one in (NATIVE, NATIVE.compat32) if one]
_LIBRARY_DIRS = (
    *(
        f"{prefix}/{directory}"
        for prefix in ("/usr", "")
        for directory in (
            f"lib/{NATIVE.triplet}",
            "lib64",
            "lib",
            *((f"lib/{NATIVE.compat32.triplet}", "lib32") if NATIVE.compat32 else ()),
        )
    ),
    *("/usr/local/lib64", "/usr/local/lib", "/opt/nvidia/current/usr/lib64"),
    *("/usr/local/nvidia/lib64", "/usr/local/nvidia/lib"),
    *("/run/opengl-driver/lib", "/run/opengl-driver-32/lib"),
)
_LIBRARY_SUBDIRS = ("vdpau", "tls", "xorg/modules/drivers", "xorg/modules/extensions")
_PROGRAM_DIRS = (
    *("/usr/bin", "/usr/sbin", "/bin", "/sbin", "/usr/local/bin", "/opt/bin"),
    *("/usr/lib/nvidia/current", "/run/current-system/sw/bin", "/usr/local/nvidia/bin"),
)
_DATA_DIRS = (
    *("/etc", "/usr/local/share", "/usr/share", "/share", "/run/opengl-driver/share"),
    # GKE has vulkan/ beside lib64/.
    *("", "/usr/local/nvidia", "/usr/local/nvidia/share"),
)
# Where Debian has them, whichever driver its alternatives select.
_DEBIAN_DATA_DIR = "/etc/nvidia/current"
_ABSOLUTE_LIBRARY = re.compile(r'(?:^|"library_path"\s*:\s*")(/[^"\s\0]+)')
_FIRMWARE_DIRS = (
    *("/lib/firmware", "/usr/lib/firmware", "/lib/firmware/updates"),
    *("/firmware", "/usr/local/nvidia/firmware"),
)
# A file that is younger than this may still be being written.
_SETTLING_SECONDS = 10


def installed_versions(root_path: str, config: Config) -> list[str]:
    """The driver versions whose NVML is under this root."""
    try:
        with Root(root_path) as root:
            return Search(root, config.ldcache).versions()
    except OSError:
        return []


class Search:
    def __init__(self, root: Root, cache_path: str = ldcache.PATH) -> None:
        self._root = root
        self._cache_path = cache_path
        self.stamps: Stamps = {}

    def versions(self) -> list[str]:
        found = {
            version
            for directory, name in self.library_candidates()
            if kernel.is_version(version := name.removeprefix(f"{NVML}.so."))
            for file in self._library(f"{directory}/{name}", NVML, True, ())
            if file.path.startswith("lib/")
        }
        return sorted(found)

    def files(self, version: str) -> list[DriverFile]:
        found: dict[str, DriverFile] = {}
        for file in (
            *self._libraries(version),
            *self._programs(),
            *self._data_files(),
            *self._firmware(version),
        ):
            found.setdefault(file.path, file)
        for path in self._absolute_library_paths(found.values()):
            name = os.path.basename(path)
            for file in list(found.values()):
                if file.path == f"lib/{name}" or (name in file.names and file.path[:4] == "lib/"):
                    found[file.path] = file.replace(places=(*file.places, path))
        return list(found.values())

    def _absolute_library_paths(self, found: Iterable[DriverFile]) -> list[str]:
        """Fedora's and NixOS's ICD files name the host's path, so the container needs it too."""
        paths = []
        for file in found:
            if file.path.endswith((".json", ".icd")):
                paths += _ABSOLUTE_LIBRARY.findall(read_text(file.source))
        return list(dict.fromkeys(paths))

    def _watch(self, path: str) -> bool:
        """Stamp `path` before it is read. False if it is missing."""
        try:
            host_path, exists = self._root.host_path(path), True
        except OSError:
            host_path, exists = os.path.join(self._root.path, path.lstrip("/")), False
        self.stamps.setdefault(host_path, stamp(host_path))
        return exists

    def _watch_name(self, path: str) -> bool:
        """Also what it comes to stand for, if it is a link. False if it is missing."""
        directory, name = os.path.split(path)
        host_path = f"{self._root.host_path(directory)}/{name}"
        self.stamps.setdefault(host_path, stamp(host_path))
        return self._watch(path)

    def _cached_directories(self) -> list[str]:
        """Where the root's own loader finds the driver, before and after its links."""
        try:
            self._watch(self._cache_path)
            entries = ldcache.Cache(self._root.read(self._cache_path, ldcache.SIZE_LIMIT)).entries()
        except (OSError, ValueError):
            return []
        paths = []
        for entry in entries:
            if "nvidia" in entry.name or entry.name.startswith(("libcuda.", "libnvcuvid.")):
                paths += [entry.path, self._resolve(entry.path)]
        return [os.path.dirname(path) for path in paths if path]

    def _resolve(self, path: str) -> str:
        """`path` without links, as seen from inside the root."""
        try:
            return self._root.resolve(path) if self._root.status(path) else ""
        except OSError:
            return ""

    def _library_directories(self) -> list[str]:
        directories = []
        for top in dict.fromkeys(map(self._resolve, (*self._cached_directories(), *_LIBRARY_DIRS))):
            if top:
                # Debian has nvidia/current beside nvidia/tesla-470, and Ubuntu nvidia/xorg.
                flavours = [f"nvidia/{name}" for name in self._root.names(f"{top}/nvidia")]
                below = (*_LIBRARY_SUBDIRS, "nvidia", *flavours)
                directories += [top, *(self._resolve(f"{top}/{name}") for name in below)]
        return [path for path in dict.fromkeys(directories) if self._root.is_directory(path)]

    def library_candidates(self) -> Iterator[tuple[str, str]]:
        for directory in self._library_directories():
            self._watch(directory)
            yield from ((directory, name) for name in self._root.names(directory) if ".so" in name)

    def _libraries(self, version: str) -> Iterator[DriverFile]:
        candidates = [*self.library_candidates()]
        names = {name for _, name in candidates}
        for directory, name in candidates:
            stem, _, suffix = name.partition(".so.")
            if suffix == version or stem in catalog.UNVERSIONED_LIBRARIES:
                aliases = [*{f"{stem}.so"} & names, *catalog.ALIASES.get(stem, ())]
                yield from self._library(f"{directory}/{name}", stem, suffix == version, aliases)
            elif name == catalog.XORG_DRIVER:
                place = f"{{xorg}}/drivers/{name}"
                yield from self._plain([f"{directory}/{name}"], f"lib/{name}", ["display"], [place])

    def _library(
        self, path: str, stem: str, versioned: bool, aliases: Sequence[str]
    ) -> Iterator[DriverFile]:
        name = os.path.basename(path)
        try:
            with self._root.open_file(path) as fd:
                status, source = os.fstat(fd), descriptors.path_of(fd)
                elf = self._whole_elf(fd, source)
                soname, flags = elf.soname() or name, elf.cache_flags()
        except (OSError, ValueError):
            return  # A dangling link, an empty file that another toolkit left, or half a file.
        if flags is None or flags not in _OWN_FLAGS or "/" in soname:
            return
        # One with a version of its own goes by its soname, so that an upgrade replaces it.
        name = name if versioned else soname
        yield DriverFile(
            f"{'lib' if elf.bits == 64 else 'lib32'}/{name}",
            source,
            source,
            status.st_size,
            catalog.capabilities_of(stem, catalog.LIBRARIES),
            catalog.PLUGIN_PATHS.get(stem, ()),
            list(dict.fromkeys((soname, *aliases))),
            flags,
            status.st_mode & 0o777,
        )

    def _whole_elf(self, fd: int, source: str) -> Elf:
        """A directory's stamp does not move as a file fills, so such a file gets its own."""
        seen = stamp(source)
        try:
            if not (elf := Elf(fd)).is_whole():
                raise ValueError("it is cut short")
        except ValueError:
            self.stamps.setdefault(source, seen)
            raise
        self._watch_if_young(source, os.fstat(fd))
        return elf

    def _watch_if_young(self, source: str, status: os.stat_result) -> None:
        if not status.st_size or abs(time.time() - status.st_mtime) < _SETTLING_SECONDS:
            self.stamps.setdefault(source, stamp_of(status))

    def _programs(self) -> Iterator[DriverFile]:
        """The host's directories change with every package, so there each name is watched."""
        directories = []
        for directory in _PROGRAM_DIRS:
            if real := self._resolve(directory):
                directories += [real] * (real not in directories)
            # From outside another root, its links would lead to the host's files.
            if not real or self._root.path != "/":
                self._watch(directory)
        for capability, names in catalog.PROGRAMS.items():
            for name in names:
                candidates = filter(self._watch_name, (f"{one}/{name}" for one in directories))
                yield from self._plain(
                    candidates, f"bin/{name}", [capability], [f"/usr/bin/{name}"]
                )

    def _data_files(self) -> Iterator[DriverFile]:
        for landing, table in catalog.DATA_FILES.items():
            for capability, names in table.items():
                for name in names:
                    for usual in ("/etc", "/usr/share"):
                        self._watch(os.path.dirname(f"{usual}/{name}"))
                    candidates = [f"{directory}/{name}" for directory in _DATA_DIRS]
                    candidates.append(f"{_DEBIAN_DATA_DIR}/{os.path.basename(name)}")
                    yield from self._plain(
                        candidates, f"share/{name}", [capability], [f"{landing}/{name}"]
                    )

    def _firmware(self, version: str) -> Iterator[DriverFile]:
        self._watch(f"/lib/firmware/nvidia/{version}")
        for top in _FIRMWARE_DIRS:
            directory = f"{top}/nvidia/{version}"
            for name in self._root.names(directory):
                path = f"firmware/nvidia/{version}/{name}"
                yield from self._plain([f"{directory}/{name}"], path, [], [])

    def _plain(
        self,
        candidates: Iterable[str],
        path: str,
        capabilities: Sequence[str],
        places: Sequence[str],
    ) -> Iterator[DriverFile]:
        """The first of `candidates` that is a file with something in it."""
        for candidate in candidates:
            status = self._root.status(candidate)
            if not status or not stat.S_ISREG(status.st_mode):
                continue
            source, interpreter = self._root.host_path(candidate), ""
            self._watch_if_young(source, status)
            try:
                with self._root.open_file(candidate) as fd:
                    if path.startswith("bin/") and os.pread(fd, 4, 0) == b"\x7fELF":
                        interpreter = self._whole_elf(fd, source).interpreter()
            except (OSError, ValueError):
                continue
            if status.st_size:
                file = DriverFile(path, source, source, status.st_size, capabilities, places)
                yield file.replace(mode=status.st_mode & 0o777, interpreter=interpreter)
                return
