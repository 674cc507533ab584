"""The host's driver: its state, and when it is ready, its files and GPUs."""

from __future__ import annotations

import time

from hook import log, places
from hook.driver import inventory, state
from hook.driver.inventory import Inventory
from hook.driver.store import Libraries
from hook.errors import UnavailableError
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.config import Config


class Driver(Record):
    libraries: Libraries
    inventory: Inventory


def ready_driver(config: Config, capabilities: Sequence[str] = (), migs: bool = True) -> Driver:
    """The driver, after waiting up to `wait-seconds` for one that is on its way.

    `capabilities` decide which further modules must be loaded. Without `migs`, the inventory's
    MIG devices may be out of date.
    """
    deadline = time.monotonic() + config.wait_seconds
    while True:
        current = state.observe(config, capabilities)
        if current.name != state.READY:
            current = await_ready(config, capabilities, deadline)
        assert current.libraries
        found = inventory.current(config, current.libraries, migs)
        if found is not None:
            return Driver(current.libraries, found)
        if time.monotonic() > deadline:
            raise UnavailableError("the driver changed while its GPUs were listed; try again")


def await_ready(config: Config, capabilities: Sequence[str], deadline: float) -> state.State:
    """Load what may be loaded, and wait for what is expected, until a time.monotonic() value."""
    from hook.driver import modprobe

    started = time.monotonic()
    current = state.observe(config, capabilities)
    tried: list[str] = []
    while current.loadable and current.loadable not in tried and not places.is_dry_run():
        tried.append(current.loadable)
        modprobe.load(current.loadable)
        current = state.observe(config, capabilities)
    if current.is_transient and time.monotonic() < deadline:
        from hook.driver.uevents import Uevents

        log.event("info", "wait", f"waiting for the driver: {current.message}")
        with Uevents() as uevents:
            # Observed again, since a change before we listened sends us no event.
            current = state.observe(config, capabilities)
            while current.is_transient and (left := deadline - time.monotonic()) > 0:
                uevents.wait(left)
                current = state.observe(config, capabilities)
                if current.loadable and current.loadable not in tried:
                    return await_ready(config, capabilities, deadline)
        if current.is_transient:
            waited = time.monotonic() - started
            raise UnavailableError(f"after {waited:.0f} s, {current.message}")
    if current.name != state.READY:
        raise UnavailableError(current.message)
    return current
