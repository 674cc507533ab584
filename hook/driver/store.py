"""The store: each driver version's files, kept ready to mount and safe from package upgrades.

    <store>/<version>/manifest.json
    <store>/<version>/files/{lib,lib32,bin,share,firmware}/
    <store>/<version>/views/<capabilities>/    the same layout, with the soname links

Without a store, the same tree lies in the run directory with empty files, and the real ones are
mounted on them. This module only reads, as a warm start does. `stocking` writes.
"""

from __future__ import annotations

import os

from hook import files, places
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.config import Config

FORMAT = 1
MANIFEST = "manifest.json"
NVML = "libnvidia-ml"
OPERATOR_ROOT = "/run/nvidia/driver"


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


class Libraries(Record):
    version: str
    root: str
    # The highest version that libcuda supports, or "".
    cuda: str
    files: Sequence[DriverFile]
    # The directory with the manifest.
    home: str
    # False where there is no store, and the files are mounted one by one.
    is_stored: bool
    # False once the packages have been replaced, and only the store has this version.
    is_installed: bool

    def source_of(self, stem: str) -> str:
        path = f"lib/{stem}.so.{self.version}"
        return next((file.source for file in self.files if file.path == path), "")


class View(Record):
    """The directory that a container gets."""

    directory: str
    files: Sequence[DriverFile]
    is_stored: bool


def roots(config: Config) -> list[str]:
    return [config.root] if config.root else ["/", OPERATOR_ROOT]


def homes(config: Config, version: str) -> tuple[str, str]:
    """Where this version is kept in the store ("" with none), and without one."""
    return config.store and f"{config.store}/{version}", f"{places.run_dir()}/unstored/{version}"


def stamp(path: str) -> list[int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_dev, status.st_ino, status.st_mtime_ns]


def search_settings(config: Config) -> list[str]:
    return [config.root, config.ldcache, config.store]


def find(config: Config, version: str) -> Libraries | None:
    """The files that match the module, or None when neither the host nor the store has them."""
    if current := read_current(config, version):
        return current
    from hook.driver import stocking

    return stocking.restock(config, version)


def read_current(config: Config, version: str) -> Libraries | None:
    """What a manifest says, provided that nothing it was made from has changed."""
    for home in filter(None, homes(config, version)):
        manifest = files.read_document(f"{home}/{MANIFEST}", FORMAT)
        try:
            if (
                manifest
                and manifest["settings"] == search_settings(config)
                and all(stamp(path) == seen for path, seen in manifest["stamps"].items())
            ):
                known = tuple(DriverFile(*row) for row in manifest["files"])
                flags = manifest["stored"], manifest["installed"]
                libraries = Libraries(
                    version, manifest["root"], manifest["cuda"], known, home, *flags
                )
                if os.path.exists(libraries.source_of(NVML)):
                    return libraries
        except (KeyError, TypeError, AttributeError):
            pass  # A damaged manifest costs only a search.
    return None


def select(libraries: Libraries, capabilities: Sequence[str]) -> View:
    wanted = {*capabilities}
    chosen = tuple(
        file
        for file in libraries.files
        if (not file.capabilities or not wanted.isdisjoint(file.capabilities))
        and ("compat32" in wanted or not file.path.startswith("lib32/"))
    )
    directory = f"{libraries.home}/views/{'+'.join(capabilities) or 'none'}"
    return View(directory, chosen, libraries.is_stored)


def view(config: Config, libraries: Libraries, capabilities: Sequence[str]) -> View:
    """The directory for these capabilities, made or mended if need be."""
    chosen = select(libraries, capabilities)
    if is_whole(chosen):
        return chosen
    from hook.driver import stocking

    return stocking.build_view(config, libraries.version, capabilities)


def is_whole(chosen: View) -> bool:
    try:
        with files.Descriptor(os.open(chosen.directory, os.O_PATH)) as fd:
            for file in chosen.files:
                folder = file.path.partition("/")[0]
                path = f"{folder}/{file.names[0]}" if file.names else file.path
                size = os.stat(path, dir_fd=fd).st_size
                if (size if chosen.is_stored else os.stat(file.source).st_size) != file.size:
                    return False
    except OSError:
        return False
    return True
