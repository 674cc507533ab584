"""What NVIDIA's driver container leaves in /run/nvidia when it ends with the module held."""

import contextlib
import ctypes
import os

from hook import files, log
from hook.driver.store.manifest import OPERATOR_ROOT
from hook.errors import UnavailableError

PID_FILE = "/run/nvidia/nvidia-driver.pid"
STATE_FILE = "/run/nvidia/nvidia-driver.state"
_MNT_DETACH, _UMOUNT_NOFOLLOW = 2, 8


def has_loaded_a_module() -> bool:
    """Since the boot, which empties /run."""
    return os.path.exists(STATE_FILE)


def stored_digest() -> str:
    """As the container's shell reads it, since that reading decides whether it reloads."""
    return files.read_text(STATE_FILE).rstrip("\n")


def forget_digest() -> None:
    """The next container may load its module and store nothing, and this would vouch for it."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(STATE_FILE)


def clear_root() -> None:
    """Lazily, since running pods may have its files open. Roots can lie on top of each other."""
    libc = ctypes.CDLL(None, use_errno=True)
    while points := _mounts_in(os.path.realpath(OPERATOR_ROOT)):
        outermost = min(points, key=len)
        if libc.umount2(os.fsencode(outermost), _MNT_DETACH | _UMOUNT_NOFOLLOW):
            raise UnavailableError(
                f"cannot unmount the old driver root {outermost}: "
                f"{os.strerror(ctypes.get_errno())}",
                "unmount it by hand, or reboot the host",
            )
        log.report(f"unmounted the old driver root {outermost}")
    files.remove(PID_FILE)


def _mounts_in(root: str) -> list[str]:
    rows = (line.split(" ") for line in files.read_text("/proc/self/mountinfo").split("\n"))
    return [row[4] for row in rows if len(row) > 4 and f"{row[4]}/".startswith(f"{root}/")]
