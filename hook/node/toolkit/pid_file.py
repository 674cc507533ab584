"""One toolkit at a time, whether gpuhook's or NVIDIA's."""

import os

from hook import files, log
from hook.engines import daemons
from hook.linux import processes
from hook.node.setup import NodeError

# NVIDIA's pod restarts the engine as it ends.
_HANDOVER_SECONDS = 120
# As the kernel shortens them.
_NVIDIAS_NAMES = ("nvidia-toolkit", "nvidia-ctk-inst")


def take(path: str) -> None:
    """The lock lasts through an exec, until the process ends."""
    files.make_directories(os.path.dirname(path))
    if _try(path):
        return
    log.report(f"waiting for the toolkit that holds {path} to end")
    if not daemons.wait_until(lambda: _try(path), _HANDOVER_SECONDS):
        raise NodeError(f"another toolkit holds {path}", "stop its pod")


def _try(path: str) -> bool:
    try:
        lock = files.lock(path, wait=False)
    except BlockingIOError:
        return False
    # NVIDIA's installer loses its lock at its first garbage collection, and removes the file last.
    if _is_nvidias(files.read_text(path).strip()) or not os.fstat(lock).st_nlink:
        os.close(lock)
        return False
    os.ftruncate(lock, 0)
    files.write_all(lock, f"{os.getpid()}\n".encode())
    os.set_inheritable(lock, True)
    return True


def _is_nvidias(pid: str) -> bool:
    found = processes.status(int(pid)) if pid.isdecimal() and len(pid) < 10 else None
    return found is not None and found.name in _NVIDIAS_NAMES and found.state != "Z"
