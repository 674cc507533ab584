"""Events worth keeping. A runtime drops a hook's stderr, so they go to places that last."""

from __future__ import annotations

import os
import time

from hook import files, jsonio, paths
from hook.errors import printable

FORMAT = 1
FILE_NAME = "events.jsonl"
ROTATE_AT = files.MIB
_SYSLOG_PRIORITY = {"error": 27, "warning": 28, "info": 30}  # facility daemon


class Sinks:
    container = ""
    debug_file = ""
    # Off in a command that only looks, whose findings are no events of this host.
    events = True
    # Off in the shim, whose stderr becomes the container's.
    stderr = False


def warning(kind: str, message: str, **fields: object) -> None:
    event("warning", kind, message, **fields)
    if Sinks.stderr:
        report(f"warning: {message}")


def event(level: str, kind: str, message: str, **fields: object) -> None:
    """Record one event. `kind` is what programs count by: "fallback", "refusal", and so on."""
    if not Sinks.events:
        return
    record = {"format": FORMAT, "time": timestamp(), "level": level, "kind": kind}
    if Sinks.container:
        record["container"] = Sinks.container
    line = jsonio.dumps({**record, "msg": message, **fields}) + b"\n"
    if paths.writable(paths.run_dir()):
        path = f"{paths.run_dir()}/{FILE_NAME}"
        if append(path, line) > ROTATE_AT:
            try:
                os.rename(path, f"{path}.1")
            except OSError:
                pass
    if Sinks.debug_file:
        append(Sinks.debug_file, line)
    _syslog(level, f"{Sinks.container}: {message}" if Sinks.container else message)


def timestamp(seconds_ago: float = 0) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - seconds_ago))


def report(line: str) -> None:
    to_stderr(f"gpuhook: {line}")


def to_stderr(line: str) -> None:
    try:
        files.write_all(2, printable(line).encode() + b"\n")
    except OSError:
        pass


def append(path: str, line: bytes) -> int:
    """Add a line and return the file's size. A log that cannot be written fails nothing."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY
    try:
        with files.Descriptor(os.open(path, flags, 0o640)) as fd:
            os.write(fd, line)
            return os.fstat(fd).st_size
    except OSError:
        return 0


def _syslog(level: str, message: str) -> None:
    if not os.path.exists("/dev/log"):
        return
    import _socket

    line = f"<{_SYSLOG_PRIORITY[level]}>gpuhook[{os.getpid()}]: {printable(message)}"
    sender = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    try:
        sender.sendto(line.encode(), _socket.MSG_DONTWAIT, "/dev/log")
    except OSError:
        pass
    finally:
        sender.close()
