"""The host's driver: its state, and when it is ready, its files and GPUs."""

from __future__ import annotations

import time

from hook import log
from hook.driver import platforms, state
from hook.driver.facts import Driver
from hook.driver.gpus.inventory import Need
from hook.errors import UnavailableError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.config import Config


def ready_driver(
    config: Config,
    capabilities: Sequence[str] = (),
    need: Need | None = None,
    read_only: bool = False,
) -> Driver:
    """The driver, after waiting up to `wait-seconds` for one that is on its way.

    `capabilities` decide which further modules must be loaded. `read_only` waits for no driver,
    loads nothing and keeps nothing.
    """
    need = need or Need()
    deadline = time.monotonic() + config.wait_seconds
    while True:
        platform = platforms.current(config)
        current = platform.observe(config, capabilities, read_only)
        if current.name != state.READY and not read_only:
            current = _await_ready(config, capabilities, deadline)
        if current.files is None:
            raise UnavailableError(current.cause, current.remedy)
        found = platform.gpus(config, current.files, need, read_only, deadline)
        if found is not None:
            return Driver(current.files, found)
        if time.monotonic() > deadline:
            raise UnavailableError("the driver changed while its GPUs were listed", "try again")


def _await_ready(config: Config, capabilities: Sequence[str], deadline: float) -> state.State:
    """Load what may be loaded, and wait for what is expected, until a time.monotonic() value."""
    from hook.driver import modprobe

    started = time.monotonic()
    current = platforms.observe(config, capabilities)
    tried: list[str] = []
    while current.loadable and current.loadable not in tried:
        tried.append(current.loadable)
        modprobe.load(current.loadable)
        current = platforms.observe(config, capabilities)
    if current.is_transient and time.monotonic() < deadline:
        from hook.driver.uevents import Uevents

        log.event("info", "wait", f"waiting for the driver: {current.message}")
        with Uevents() as uevents:
            # Observed again, since a change before we listened sends us no event.
            current = platforms.observe(config, capabilities)
            while current.is_transient and (left := deadline - time.monotonic()) > 0:
                uevents.wait(left)
                current = platforms.observe(config, capabilities)
                if current.loadable and current.loadable not in tried:
                    return _await_ready(config, capabilities, deadline)
        if current.is_transient:
            waited = time.monotonic() - started
            raise UnavailableError(f"after {waited:.0f} s, {current.cause}", current.remedy)
    return current
