"""Sleeping until the kernel announces a change of modules or devices."""

from __future__ import annotations

import asyncio
from typing import Any

from pyroute2.netlink.exceptions import NetlinkError
from pyroute2.netlink.uevent import MONITOR_GROUP_KERNEL, AsyncUeventSocket

from hook import log

# A driver root that is filled sends no uevent, and some namespaces get none at all.
POLL_SECONDS = 1.0


class Uevents:
    """pyroute2's blocking socket has no time limit, so this drives its asynchronous one."""

    def __enter__(self) -> Uevents:
        self._loop = asyncio.new_event_loop()
        self._socket: Any = None
        self._loop.run_until_complete(self._listen())
        return self

    def __exit__(self, *_: object) -> None:
        if self._socket is not None:
            self._socket.close()
        self._loop.close()

    def wait(self, timeout: float, poll: float = POLL_SECONDS) -> bool:
        """Return at an event of the driver's (True), or after `timeout` or `poll` seconds."""
        try:
            self._loop.run_until_complete(asyncio.wait_for(self._next(), min(timeout, poll)))
        except TimeoutError:
            return False
        return True

    async def _listen(self) -> None:
        try:
            self._socket = AsyncUeventSocket()
            await self._socket.bind(groups=MONITOR_GROUP_KERNEL)
        except (OSError, KeyError) as error:  # The second is pyroute2's word for a refused bind.
            self._socket = None
            log.event("info", "uevents", f"there are no uevents ({error}), so the driver is polled")

    async def _next(self) -> None:
        if self._socket is None:
            await asyncio.Event().wait()
        try:
            while not [event async for event in self._socket.get() if _may_be_ours(event)]:
                pass
        except (OSError, ValueError, NetlinkError):
            # Events were dropped, or one did not parse: it may have been ours.
            self._socket.close()
            await self._listen()


def _may_be_ours(event: Any) -> bool:
    """pyroute2 hands an overflow on as an event with no action."""
    return "nvidia" in str(event) or "ACTION" not in event
