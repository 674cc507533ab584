"""Sleeping until the kernel announces a change of modules or devices."""

from __future__ import annotations

import select
import time
from typing import Any

from hook import log

# A driver root that is filled sends no uevent, and some namespaces get none at all.
POLL_SECONDS = 1.0
_KERNEL_GROUP = 1
_LARGEST_EVENT = 8192


class Uevents:
    def __enter__(self) -> Uevents:
        self._socket: Any = None
        try:
            from pyroute2.netlink.uevent import UeventSocket

            self._socket = UeventSocket()
            self._socket.bind(groups=_KERNEL_GROUP)
        except (OSError, ImportError) as error:
            log.event("info", "uevents", f"there are no uevents ({error}), so the driver is polled")
        return self

    def __exit__(self, *_: object) -> None:
        if self._socket is not None:
            self._socket.close()

    def wait(self, timeout: float, poll: float = POLL_SECONDS) -> bool:
        """Return at an event of the driver's (True), or after `timeout` or `poll` seconds."""
        end = time.monotonic() + min(timeout, poll)
        poller = select.poll()
        if self._socket is not None:
            poller.register(self._socket.fileno(), select.POLLIN)
        while (left := end - time.monotonic()) > 0:
            if poller.poll(min(left, 3600) * 1000) and self._is_about_the_driver():
                return True
        return False

    def _is_about_the_driver(self) -> bool:
        # Not `get`, whose event loop may take in more events than it returns, unseen by our poll.
        try:
            events = self._socket.marshal.parse(self._socket.recv(_LARGEST_EVENT))
            return any("nvidia" in str(event) for event in events)
        except (OSError, ValueError):
            return True  # Events were dropped, or one did not parse: it may have been ours.
