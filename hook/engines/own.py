"""The paths by which engines call gpuhook, and telling whether a path leads to it."""

import os
import sys

from hook import programs
from hook.engines import disk
from hook.engines.daemons import Process

SHIM = "gpuhook-runtime"
NVIDIAS_SHIM = "nvidia-container-runtime"
RUNTIMES_DIRECTORY = "/etc/gpuhook/runtimes"
_IN_A_BUNDLE = (f"/{SHIM}", *(f"/compat/{name}" for name in programs.SHIM_NAMES))


def tarball_directory() -> str:
    """Where the tarball is unpacked, if this program is that or a copy of it."""
    if not programs.is_bundle():
        return ""
    home = os.path.dirname(sys.prefix)
    if os.path.basename(os.path.dirname(home)) == "bundles":
        home = os.path.dirname(os.path.dirname(home))
    return home if os.path.isdir(f"{home}/share") and os.path.isfile(f"{home}/bin/gpuhook") else ""


def program(name: str = "gpuhook") -> str:
    """As `programs.own`, but never a file that the next tarball would overwrite."""
    path, home = programs.own(name), tarball_directory()
    current = f"{home}/current"
    if not home or path.startswith(f"{current}/"):
        return path
    will_exist = os.path.islink(current) or (os.geteuid() == 0 and disk.is_writable(home))
    return current + path.removeprefix(home) if will_exist else path


def is_own_path(path: str) -> bool:
    """Whether only gpuhook has a shim by this path, even if the file has gone."""
    is_linked = os.path.dirname(os.path.dirname(path)).endswith("/gpuhook/runtimes")
    return f"/{path}".endswith(_IN_A_BUNDLE) or (is_linked and programs.has_shim_name(path))


def is_gpuhook(path: str, caller: Process | None = None) -> bool:
    """Whether `caller`, or else any service, would run this gpuhook by that path or name."""
    found = caller.find(path) if caller else next(map(os.stat, find_as_service(path)), None)
    ours = [one(name) for one in (program, programs.own) for name in programs.NAMES]
    return found is not None and any(
        os.path.samestat(found, os.stat(one)) for one in ours if os.path.exists(one)
    )


def find_as_service(name: str, caller: Process | None = None) -> list[str]:
    """As `programs.find`, on an engine's PATH and not on the administrator's."""
    directories = caller.search_path() if caller else programs.FALLBACK_PATH.split(":")
    paths = [name] if "/" in name else [f"{directory}/{name}" for directory in directories]
    return [found for path in paths if name for found in programs.find(path)]
