"""Taking the driver's modules out of the kernel, while new GPU starts wait."""

import ctypes
import errno
import os
import signal
import time

from ctypes_nvml import PROCESS_NAME as NVML_PROCESS
from hook import files, paths
from hook.driver import gate
from hook.errors import UnavailableError
from hook.linux import processes

POLL_SECONDS = 0.2


def close_gate(timeout: float) -> files.Descriptor:
    """New GPU starts wait for as long as the result is open."""
    files.make_directories(paths.SYSTEM_RUN_DIR)
    # Every start takes the lock for an instant.
    end = time.monotonic() + max(timeout, 2)
    while True:
        try:
            return files.lock(gate.CHANGE_LOCK, wait=False)
        except BlockingIOError:
            if time.monotonic() >= end:
                raise UnavailableError(
                    "another `gpuhook driver prepare` is at work", "wait for it, or raise --timeout"
                ) from None
            time.sleep(POLL_SECONDS)


def end_our_nvml() -> None:
    """Also those that hold nothing yet: an initialisation would load the module again."""
    for pid in processes.pids():
        status = processes.status(pid)
        if status and status.name == NVML_PROCESS and processes.is_in_our_namespace(pid):
            processes.send(pid, status.started, signal.SIGKILL)


def require_permission() -> None:
    """Before any holder is disturbed. The kernel judges the caller first, and then the name."""
    if (code := _delete_module("")) in (errno.EPERM, errno.EACCES, errno.ENOSYS):
        raise _cannot_unload("the driver", code)


def remove_module(name: str) -> bool:
    """False while it is in use, or still loading or unloading."""
    code = _delete_module(name)
    if code in (errno.EWOULDBLOCK, errno.EBUSY):
        return False
    if not code or (code == errno.ENOENT and not os.path.exists(f"/sys/module/{name}/initstate")):
        return True
    raise _cannot_unload(name, code)


def _delete_module(name: str) -> int:
    """The errno, or 0."""
    failed = ctypes.CDLL(None, use_errno=True).delete_module(name.encode(), os.O_NONBLOCK)
    return ctypes.get_errno() if failed else 0


def _cannot_unload(name: str, code: int) -> UnavailableError:
    if files.read_text("/proc/sys/kernel/modules_disabled").strip() == "1":
        advice = "kernel.modules_disabled is set, so reboot the host"
    elif code in (errno.EPERM, errno.EACCES):
        advice = "run this as root with CAP_SYS_MODULE, or in a privileged container"
    else:
        advice = "reboot the host"
    return UnavailableError(f"cannot unload {name}: {os.strerror(code)}", advice)
