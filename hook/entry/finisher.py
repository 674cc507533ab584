"""A copy of the shim that waits for its own hook, so that a start needs no second Python.

The launcher hands it the hook's stdin and stderr; see launcher/relay.c. It lasts for one call, and
where it is not there, the hook does the same work by itself.
"""

from __future__ import annotations

import _socket
import _struct as struct
import os
import sys
import time

from hook import files, log, paths
from hook.entry import hooks
from hook.errors import describe
from hook.linux import descriptors
from hook.request.model import SHIM

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hook.oci import Spec

# In the hook's environment. It has the path of the socket.
VARIABLE = "GPUHOOK_FINISHER"
_PATIENCE_SECONDS = 10
_GLANCE_SECONDS = 0.05


def leave(spec: Spec) -> None:
    """Fork it, and tell the spec's hook where it waits."""
    # Not an abstract socket, which any container with the host's network could call.
    directory, runtime = f"{paths.run_dir()}/finishers", os.getpid()
    path = f"{directory}/{os.urandom(8).hex()}"
    listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        files.make_directories(paths.run_dir())
        os.makedirs(directory, 0o700, exist_ok=True)
        listener.bind(path)
        listener.listen()
        if os.fork() == 0:
            try:
                _serve(listener, path, runtime, spec.bundle)
            finally:
                os._exit(0)
    except OSError:
        files.remove(path)
        return
    finally:
        listener.close()
    # The shim's record has the same object.
    spec.items("hooks.createRuntime", dict)[-1]["env"].append(f"{VARIABLE}={path}")


def _serve(listener: _socket.socket, path: str, runtime: int, bundle: str) -> None:
    try:
        # An engine waits until the container's pipes are closed.
        listener = _socket.socket(fileno=descriptors.detach("gpuhook-finish", listener.detach()))
        # Meanwhile the runtime is at work, on another core if there is one.
        from hook.apply import access  # noqa: F401

        _sweep(os.path.dirname(path))
        hook = _await_hook(listener, runtime)
    finally:
        files.remove(path)
    listener.close()
    if hook:
        _finish(hook, bundle)


def _sweep(directory: str) -> None:
    """Remove the sockets of those that were killed."""
    for path in (f"{directory}/{name}" for name in files.list_directory(directory)):
        try:
            if time.time() - os.stat(path).st_mtime > 2 * _PATIENCE_SECONDS:
                os.unlink(path)
        except FileNotFoundError:
            continue


def _await_hook(listener: _socket.socket, runtime: int) -> _socket.socket | None:
    listener.settimeout(_GLANCE_SECONDS)
    end = time.monotonic() + _PATIENCE_SECONDS
    while os.getppid() == runtime and time.monotonic() < end:
        try:
            return _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
        except TimeoutError:
            continue
    return None


def _finish(hook: _socket.socket, bundle: str) -> None:
    _, [(_, _, passed)], _, _ = hook.recvmsg(1, _socket.CMSG_SPACE(8))
    for fd, standard in zip(struct.unpack("2i", passed), (0, 2), strict=True):
        os.dup2(fd, standard)
        os.close(fd)
    hook.send(b"+")
    try:
        status = hooks.run(SHIM, only_bundle=bundle)
    except Exception as error:
        if os.environ.get("GPUHOOK_TRACEBACK"):
            sys.excepthook(type(error), error, error.__traceback__)
        log.report(describe(error))
        status = 1
    os.close(2)  # The runtime reads it to its end.
    hook.send(bytes([status]))
