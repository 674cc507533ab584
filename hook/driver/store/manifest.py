"""What the store has of one driver version, and whether that still holds."""

from __future__ import annotations

import os

from hook import files, paths
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.config import Config

FORMAT = 1
MANIFEST = "manifest.json"
NVML = "libnvidia-ml"
OPERATOR_ROOT = "/run/nvidia/driver"
# Beneath it lie, by their paths on the host, the files that a container must find at those paths.
MIRROR = "host/"
# What was looked at, by its path, so that a start can tell when to look again.
Stamps = dict[str, object]


class DriverFile(Record):
    # Inside the driver directory, such as lib/libcuda.so.550.54.15.
    path: str
    # What is mounted or linked, and where the host has it. They differ once it is in the store.
    source: str
    origin: str
    size: int
    # Any one of them brings the file in. With none, every container gets it.
    capabilities: Sequence[str]
    # Where programs look for it, apart from the library directory.
    places: Sequence[str]
    # A library's soname and aliases, and its flags in ld.so.cache.
    names: Sequence[str] = ()
    cache_flags: int = 0
    # As on the host.
    mode: int = 0o644
    # A program's loader.
    interpreter: str = ""

    def is_mirrored(self) -> bool:
        return self.path.startswith(MIRROR)

    def kind(self) -> str:
        """One of lib, lib32, bin, share and firmware."""
        if not self.is_mirrored():
            return self.path.partition("/")[0]
        is_program = self.interpreter and ".so" not in os.path.basename(self.path)
        return "bin" if is_program else "lib" if self.cache_flags else "share"

    def beside(self, name: str) -> str:
        return f"{self.path.rpartition('/')[0]}/{name}"


class DriverFiles(Record):
    version: str
    root: str
    # The highest version that libcuda supports, or "".
    cuda: str
    files: Sequence[DriverFile]
    # The directory with the manifest, or "" where this process can write none.
    home: str
    # False where there is no store, and the files are mounted one by one.
    is_stored: bool
    # False once the packages have been replaced, and only the store has this version.
    is_installed: bool
    # False for files that are too slow to copy, and that no package can take away.
    is_keepable: bool = True
    # Links to directories of mirrored files, each with its target.
    links: Sequence[Sequence[str]] = ()

    def source_of(self, stem: str) -> str:
        path, soname = f"lib/{stem}.so.{self.version}", f"{stem}.so.1"
        for file in self.files:
            if file.path == path or (soname in file.names and file.is_mirrored()):
                return file.source
        return ""

    def view(self, capabilities: Sequence[str]) -> View:
        wanted = {*capabilities}
        chosen = tuple(
            file
            for file in self.files
            if (not file.capabilities or not wanted.isdisjoint(file.capabilities))
            and ("compat32" in wanted or not file.path.startswith("lib32/"))
        )
        directory = self.home and f"{self.home}/views/{'+'.join(capabilities) or 'none'}"
        return View(directory, chosen, self.is_stored, self.links)


class View(Record):
    """The directory that a container gets."""

    # "" where the host has none. It is then made in the container, as a tmpfs.
    directory: str
    files: Sequence[DriverFile]
    is_stored: bool
    links: Sequence[Sequence[str]] = ()


def is_home(name: str) -> bool:
    """Whether it could be a version's directory in the store."""
    return "." in name and all(part.isascii() and part.isdigit() for part in name.split("."))


def roots(config: Config) -> list[str]:
    return [config.root] if config.root else ["/", OPERATOR_ROOT]


def homes(config: Config, version: str) -> tuple[str, str]:
    """Where this version is kept in the store ("" with none), and without one."""
    return config.store and f"{config.store}/{version}", f"{paths.run_dir()}/unstored/{version}"


def stamp(path: str) -> list[int] | None:
    try:
        return stamp_of(os.stat(path))
    except OSError:
        return None


def stamp_of(status: os.stat_result) -> list[int]:
    return [status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size]


def search_settings(config: Config) -> list[str]:
    return [config.root, config.ldcache, config.store, *filter(None, [config.csv_directory])]


def read_current(config: Config, version: str) -> DriverFiles | None:
    """What a manifest says, provided that nothing it was made from has changed."""
    # One without the store is there only for as long as the store has been found unfit.
    for home in filter(None, homes(config, version)[::-1]):
        found, stamps = read(config, version, home)
        is_current = found and all(stamp(path) == seen for path, seen in stamps.items())
        if found and is_current and can_load(found.source_of(NVML) or found.source_of("libcuda")):
            return found
    return None


def read(config: Config, version: str, home: str) -> tuple[DriverFiles | None, Stamps]:
    """None for a manifest that is damaged, or was made with other settings."""
    document = files.read_document(f"{home}/{MANIFEST}", FORMAT)
    try:
        if document and document["settings"] == search_settings(config):
            known = tuple(DriverFile(*row) for row in document["files"])
            flags = document["stored"], document["installed"], document.get("keepable", True)
            found = DriverFiles(version, document["root"], document["cuda"], known, home, *flags)
            return found.replace(links=document.get("links", ())), {**document["stamps"]}
    except (KeyError, TypeError):
        pass
    return None, {}


def can_load(library: str) -> bool:
    try:
        return not os.statvfs(library).f_flag & os.ST_NOEXEC
    except OSError:
        return False


def is_whole(chosen: View) -> bool:
    try:
        with files.Descriptor(os.open(chosen.directory, os.O_PATH)) as fd:
            for file in chosen.files:
                path = file.beside(file.names[0]) if file.names else file.path
                size = os.stat(path, dir_fd=fd).st_size
                if (size if chosen.is_stored else os.stat(file.source).st_size) != file.size:
                    return False
    except OSError:
        return False
    return True
