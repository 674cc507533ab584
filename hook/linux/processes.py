"""Looking at other processes, signalling them, and detaching one of our own."""

import ctypes
import errno
import os
from contextlib import suppress

from hook import files
from hook.record import Record


class Status(Record):
    name: str
    state: str
    # In clock ticks since boot. With the pid, it tells one process from all others.
    started: int


def pids() -> list[int]:
    return sorted(int(name) for name in files.list_directory("/proc") if name.isdecimal())


def parse_stat(text: str) -> Status | None:
    """/proc/PID/stat, where the name may hold anything."""
    head, _, tail = text.rpartition(") ")
    fields = tail.split()
    if len(fields) < 20 or not fields[19].isdecimal():
        return None
    return Status(head.partition("(")[2], fields[0], int(fields[19]))


def status(pid: int) -> Status | None:
    return parse_stat(files.read_text(f"/proc/{pid}/stat"))


def start_time(pid: int) -> int | None:
    """None for a process that has ended."""
    found = status(pid)
    return found.started if found and found.state not in "ZX" else None


def is_in_our_namespace(pid: int) -> bool:
    """Of pids. A process that has just ended counts, since it is nobody's obstacle."""
    try:
        return os.readlink(f"/proc/{pid}/ns/pid") == os.readlink("/proc/self/ns/pid")
    except OSError as error:
        return error.errno in (errno.ENOENT, errno.ESRCH)


def live_thread(pid: int) -> int:
    """Once the first thread has ended, only the others show the process's files."""
    threads = [int(tid) for tid in files.list_directory(f"/proc/{pid}/task")]
    return next((tid for tid in threads if tid != pid), pid)


def send(pid: int, started: int, *signals: int) -> bool:
    """Signal the process that started at `started`, and never a later one with its pid."""
    if pid in (1, os.getpid()):
        return False
    try:
        # A descriptor of this directory is a pidfd, and stays with the process that it found.
        handle = files.Descriptor(os.open(f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY))
    except OSError:
        return False
    with handle, suppress(ProcessLookupError):
        if (now := status(pid)) and now.started == started:
            for number in signals:
                if not _send_by_pidfd(handle, number):
                    os.kill(pid, number)
            return True
    return False


def _send_by_pidfd(handle: int, number: int) -> bool:
    """False before Linux 5.1. Python's own wrapper is missing when built on older headers."""
    pidfd_send_signal = 424
    if ctypes.CDLL(None, use_errno=True).syscall(pidfd_send_signal, int(handle), number, None, 0):
        if ctypes.get_errno() == errno.ESRCH:
            raise ProcessLookupError
        return False
    return True
