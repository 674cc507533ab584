"""Where gpuhook keeps its own things, and whether this process may write there."""

from __future__ import annotations

import os
import sys

from hook import files

HOOK_NAMES = ("nvidia-container-runtime-hook", "nvidia-container-toolkit")
SHIM_NAMES = (
    "gpuhook-runtime",
    "nvidia-container-runtime",
    "nvidia-container-runtime.cdi",
    "nvidia-container-runtime.legacy",
)
SYSTEM_RUN_DIR = "/run/gpuhook"
# Engines call the shim with no PATH for some verbs.
FALLBACK_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class _Process:
    dry_run = False
    rootless: bool | None = None


def change_nothing() -> None:
    """From here on no cache, log, store, node or module is written, made or loaded."""
    _Process.dry_run = True


def is_dry_run() -> bool:
    return _Process.dry_run


def is_rootless() -> bool:
    """True without real root: device rules and mknod are then out of reach."""
    if _Process.rootless is None:
        uid_map = files.read_text("/proc/self/uid_map").split()
        _Process.rootless = os.geteuid() != 0 or uid_map not in ([], ["0", "0", "4294967295"])
    return _Process.rootless


def run_dir() -> str:
    """For what is true until the next boot."""
    if not is_rootless():
        return SYSTEM_RUN_DIR
    session = os.environ.get("XDG_RUNTIME_DIR", "")
    if not session.startswith("/"):
        # A hook's env is the same for all users. In an engine's namespace, root is the user.
        user = os.geteuid() or int(files.read_text("/proc/self/uid_map").split()[1])
        session = f"/run/user/{user}"
        if not os.access(session, os.W_OK):
            return SYSTEM_RUN_DIR
    return f"{session}/gpuhook"


def writable(directory: str) -> bool:
    """Make `directory` if need be, and tell whether this process may write in it."""
    if _Process.dry_run:
        return False
    try:
        files.make_directories(directory)
    except OSError:
        return False
    return os.access(directory, os.W_OK)


def remember(name: str, data: bytes) -> bool:
    """Write a file in the run directory, where failing to costs only time."""
    if not writable(run_dir()):
        return False
    try:
        files.write_atomic(f"{run_dir()}/{name}", data)
    except OSError:
        return False
    return True


def is_bundle() -> bool:
    return hasattr(sys, "frozen")


def program(name: str = "gpuhook") -> str:
    """The absolute path of `gpuhook` or `gpuhook-runtime`, in the install that is running."""
    if is_bundle():
        home = os.path.dirname(sys.prefix)
        # On a Kubernetes node bundles come and go, behind a link that stays.
        base, parent = os.path.split(os.path.dirname(home))
        if parent == "bundles" and os.path.islink(f"{base}/current"):
            home = f"{base}/current"
        return f"{home}/bin/{name}"
    return f"{os.path.dirname(os.path.realpath(sys.argv[0]))}/{name}"


def has_shim_name(program: str) -> bool:
    return os.path.basename(program) in SHIM_NAMES


def search_path() -> list[str]:
    directories = f"{os.environ.get('PATH', '')}:{FALLBACK_PATH}".split(":")
    return [directory for directory in directories if directory.startswith("/")]


def find_programs(name: str) -> list[str]:
    """Every executable file that `name` could mean, best first."""
    paths = [name] if "/" in name else [f"{directory}/{name}" for directory in search_path()]
    return [path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path)]
