"""Run a function in a child process that can be abandoned."""

import ctypes
import json
import math
import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

from ctypes_nvml.errors import NvmlError

Result = TypeVar("Result")
_REAP_SECONDS = 0.2
_WATCH_SECONDS = 0.25
_PR_SET_PDEATHSIG = 1


class _Child:
    writer: int | None = None


def call(
    function: Callable[[], Result],
    deadline: float,
    user: tuple[int, int] | None = None,
    *,
    name: str = "gpuhook-probe",
    watch: Callable[[], None] | None = None,
    on_progress: Callable[[], None] | None = None,
) -> Result:
    """The result travels as JSON. Raises NvmlError if the child fails, crashes or is late.

    `name` is the child's in `ps`. `watch` is called while we wait, and may raise to end the child.
    `on_progress` is called when the child has opened another file, or called `report_progress`.
    """
    reader, writer = os.pipe()
    parent = os.getpid()
    try:
        child = os.fork()
    except OSError as error:
        os.close(reader)
        os.close(writer)
        raise NvmlError(f"no child could be started: {error.strerror}", transient=True) from None
    if child == 0:
        _serve(function, writer, deadline, user, name, parent)
    os.close(writer)
    most_files = 0

    def look(has_reported: bool) -> None:
        nonlocal most_files
        if watch:
            watch()
        # Inside its one call, NVML opens the node of each GPU that it initialises.
        with suppress(OSError):
            count = len(os.listdir(f"/proc/{child}/fd")) if on_progress else 0
            has_reported, most_files = has_reported or count > most_files, max(count, most_files)
        if on_progress and has_reported:
            on_progress()

    try:
        line = _read_line(reader, time.monotonic() + deadline, look)
    finally:
        os.close(reader)
        status = _end(child)
    if line is None:
        raise NvmlError(f"no answer in {round(max(deadline, 0), 1):g} s")
    if not line.endswith(b"\n"):
        how = signal.strsignal(os.WTERMSIG(status)) if os.WIFSIGNALED(status) else "exited"
        raise NvmlError(f"it crashed ({how})", transient=True)
    answer = json.loads(line)
    if "error" in answer:
        raise NvmlError(answer["error"], answer["code"])
    result: Result = answer["result"]
    return result


def report_progress() -> None:
    """In the child. A space before the answer does not change it."""
    if _Child.writer is not None:
        os.write(_Child.writer, b" ")


def leave_descriptors(keep: int) -> int:
    """Let go of everything but `keep`: a runtime waits until its hook's pipes are closed."""
    while keep < 3:
        keep = os.dup(keep)
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(null, standard)
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd != keep:
            with suppress(OSError):
                os.close(fd)
    os.chdir("/")
    return keep


def _serve(
    function: Callable[[], object],
    writer: int,
    deadline: float,
    user: tuple[int, int] | None,
    name: str,
    parent: int,
) -> NoReturn:
    try:
        writer = _Child.writer = leave_descriptors(writer)
        with suppress(OSError), open("/proc/self/comm", "w") as comm:
            comm.write(name)
        # Even with its parent stopped, a hung child must not hold the module for ever.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        signal.alarm(math.ceil(max(deadline, 0)) + 1)
        answer: dict[str, object]
        try:
            if user:
                os.setgroups([])
                os.setgid(user[1])
                os.setuid(user[0])
            # After the change of user, which would clear it.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            if os.getppid() != parent:
                os._exit(0)
            answer = {"result": function()}
        except Exception as error:
            answer = {"error": str(error), "code": getattr(error, "code", None)}
        with open(writer, "w") as pipe:
            pipe.write(json.dumps(answer) + "\n")
    finally:
        os._exit(0)


def _read_line(reader: int, end: float, look: Callable[[bool], None]) -> bytes | None:
    """What the child wrote before it finished or died, or None when time ran out."""
    data = b""
    poller = select.poll()
    poller.register(reader, select.POLLIN)
    while not data.endswith(b"\n"):
        left = max(end - time.monotonic(), 0)
        if not poller.poll(min(left, _WATCH_SECONDS) * 1000):
            if left <= _WATCH_SECONDS:
                return None
            look(False)
            continue
        if not (chunk := os.read(reader, 1 << 16)):
            break
        if chunk.isspace() and not data:
            look(True)
        else:
            data += chunk
    return data


def _end(child: int) -> int:
    """Kill and reap the child. One that is stuck in the driver is left to die when it can."""
    with suppress(ProcessLookupError):
        os.kill(child, signal.SIGKILL)
    end = time.monotonic() + _REAP_SECONDS
    with suppress(ChildProcessError):
        while time.monotonic() < end:
            pid, status = os.waitpid(child, os.WNOHANG)
            if pid:
                return status
            time.sleep(0.001)
    return 0
