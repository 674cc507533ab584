"""Where gpuhook keeps its own things, and whether this process may write there."""

from __future__ import annotations

import os

from hook import files

SYSTEM_RUN_DIR = "/run/gpuhook"
STATE_DIR = "/var/lib/gpuhook"


class _Process:
    rootless: bool | None = None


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
