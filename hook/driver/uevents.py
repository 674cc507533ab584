"""Sleeping until the kernel announces a change of modules or devices."""

from __future__ import annotations

import select
import time
from contextlib import suppress
from typing import Any

# A driver root that is filled sends no uevent, and some namespaces get none at all.
POLL_SECONDS = 1.0


class Uevents:
    def __enter__(self) -> Uevents:
        from pyroute2.netlink.uevent import UeventSocket

        self._socket: Any = None
        with suppress(OSError):
            self._socket = UeventSocket()
            self._socket.bind()
        return self

    def __exit__(self, *_: object) -> None:
        if self._socket is not None:
            self._socket.close()

    def wait(self, timeout: float, poll: float = POLL_SECONDS) -> bool:
        """Return at an event of the driver's (True), or after `timeout` or `poll` seconds."""
        end = time.monotonic() + min(timeout, poll)
        listening = [] if self._socket is None else [self._socket.fileno()]
        while (left := end - time.monotonic()) > 0:
            if select.select(listening, [], [], left)[0] and self._is_about_the_driver():
                return True
        return False

    def _is_about_the_driver(self) -> bool:
        try:
            return any("nvidia" in str(event) for event in self._socket.get())
        except Exception:
            return True  # Events were dropped, or one did not parse: it may have been ours.
