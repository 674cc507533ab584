"""A copy of the shim that waits for its own hook, so that a start needs no second Python.

The launcher hands it the hook's stdin and stderr; see launcher/relay.c. It lasts for one call, and
where it is not there, the hook does the same work by itself.
"""

from __future__ import annotations

import _socket
import _struct as struct
import os

from hook import log
from hook.entry import hooks
from hook.errors import describe
from hook.linux import descriptors
from hook.request.model import SHIM

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hook.oci import Spec

# In the hook's environment. It has the name of an abstract socket.
VARIABLE = "GPUHOOK_FINISHER"
_PATIENCE_SECONDS = 10
_GLANCE_SECONDS = 0.05


def leave(spec: Spec) -> None:
    """Fork it, and tell the spec's hook where it waits."""
    name, runtime = f"gpuhook-{os.urandom(12).hex()}", os.getpid()
    listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        listener.bind(f"\0{name}")
        listener.listen()
        if os.fork() == 0:
            try:
                _serve(listener, runtime)
            finally:
                os._exit(0)
    except OSError:
        return
    finally:
        listener.close()
    # The shim's record has the same object.
    spec.items("hooks.createRuntime", dict)[-1]["env"].append(f"{VARIABLE}={name}")


def _serve(listener: _socket.socket, runtime: int) -> None:
    # An engine waits until the container's pipes are closed.
    listener = _socket.socket(fileno=descriptors.detach("gpuhook-finish", listener.detach()))
    # Meanwhile the runtime is at work, on another core if there is one.
    from hook.apply import access  # noqa: F401

    listener.settimeout(_GLANCE_SECONDS)
    for _ in range(int(_PATIENCE_SECONDS / _GLANCE_SECONDS)):
        try:
            hook = _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
        except TimeoutError:
            if os.getppid() != runtime:
                return
            continue
        _, uid, _ = struct.unpack(
            "3i", hook.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        )
        if uid == os.geteuid():
            listener.close()
            _finish(hook)
            return
        hook.close()


def _finish(hook: _socket.socket) -> None:
    _, [(_, _, passed)], _, _ = hook.recvmsg(1, _socket.CMSG_SPACE(8))
    for fd, standard in zip(struct.unpack("2i", passed), (0, 2), strict=True):
        os.dup2(fd, standard)
        os.close(fd)
    hook.send(b"+")
    try:
        status = hooks.run(SHIM)
    except Exception as error:
        log.report(describe(error))
        status = 1
    os.close(2)  # The runtime reads it to its end.
    hook.send(bytes([status]))
