"""Finding the process that a command names. LXC and Apptainer call from a new PID namespace,
while /proc is still the host's and knows each process by another number."""

import ctypes
import errno
import os
from contextlib import suppress

from hook import files
from hook.errors import ContainerError
from hook.linux import namespaces, processes

_PIDFD_OPEN = 434


def find(pid: int | None) -> int:
    """The number in /proc of the process that we know as `pid`, or with None of our parent."""
    own = _numbers("self", "NSpid")
    if not own:
        raise ContainerError("/proc does not show this process", "mount a procfs there")
    if pid is None or pid == os.getppid():
        found = sum(_numbers("self", "PPid"))
    elif len(own) == 1:
        found = pid
    else:
        found = _translate(pid, depth=len(own) - 1)
    if not found or not os.path.exists(f"/proc/{found}"):
        cause = f"there is no process {pid}" if pid else "this command's parent is out of sight"
        raise ContainerError(cause, "give --pid the container's first process")
    try:
        os.stat(f"/proc/{found}/ns/mnt")
    except OSError as error:
        raise ContainerError(
            f"the namespaces of process {pid or os.getppid()} are out of reach ({error.strerror})",
            "give --pid a running process of this user's",
        ) from None
    return found


def _numbers(pid: int | str, field: str, file: str = "status") -> list[int]:
    """Those on a line such as `NSpid:` in /proc/PID/status."""
    line = files.read_text(f"/proc/{pid}/{file}").partition(f"\n{field}:")[2].partition("\n")[0]
    return [int(word) for word in line.split() if word.isdecimal()]


def _translate(pid: int, depth: int) -> int:
    handle = ctypes.CDLL(None, use_errno=True).syscall(_PIDFD_OPEN, pid, 0) if pid < 2**31 else -1
    if handle >= 0:
        with files.Descriptor(handle):
            return sum(_numbers("self", "Pid", f"fdinfo/{handle}"))
    return 0 if ctypes.get_errno() == errno.ESRCH else _search(pid, depth)


def _search(pid: int, depth: int) -> int:
    """Before Linux 5.3. It finds the processes of our own namespace, and none of one below."""
    for other in processes.pids():
        is_match = _numbers(other, "NSpid")[depth:] == [pid]
        with suppress(FileNotFoundError):
            if is_match and namespaces.shares(other, "pid"):
                return other
    return 0
