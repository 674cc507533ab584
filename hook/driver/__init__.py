"""The host's driver: its state, and when it is ready, its files and GPUs."""

from __future__ import annotations

import time

from hook import log
from hook.driver import kernel, state
from hook.driver.facts import Driver
from hook.driver.gpus import cache
from hook.driver.gpus.inventory import Need
from hook.errors import UnavailableError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.config import Config
    from hook.driver.gpus.inventory import Inventory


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
        current = state.observe(config, capabilities, read_only)
        if current.name != state.READY and not read_only:
            current = _await_ready(config, capabilities, deadline)
        if current.files is None:
            raise UnavailableError(current.cause, current.remedy)
        found = cache.read(need.migs)
        if read_only and found is None:
            from hook.driver.gpus import survey

            found = survey.ask(config, current.files, config.nvml_deadline_seconds)
        elif not read_only and (found is None or _is_lacking(found, need)):
            from hook.driver.gpus import query

            found = query.obtain(config, current.files, need, found, deadline)
        if found is not None and need.is_whole_host():
            from hook.driver.gpus import whole_host

            found = whole_host.require(found)
        if found is not None:
            return Driver(current.files, found)
        if time.monotonic() > deadline:
            raise UnavailableError("the driver changed while its GPUs were listed", "try again")


def _is_lacking(found: Inventory, need: Need) -> bool:
    if found.tells(need) and not found.is_due(need):
        return False
    return need.may_wake or not any(kernel.is_asleep(gpu.bus_id) for gpu in found.gpus)


def _await_ready(config: Config, capabilities: Sequence[str], deadline: float) -> state.State:
    """Load what may be loaded, and wait for what is expected, until a time.monotonic() value."""
    from hook.driver import modprobe

    started = time.monotonic()
    current = state.observe(config, capabilities)
    tried: list[str] = []
    while current.loadable and current.loadable not in tried:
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
                    return _await_ready(config, capabilities, deadline)
        if current.is_transient:
            waited = time.monotonic() - started
            raise UnavailableError(f"after {waited:.0f} s, {current.cause}", current.remedy)
    return current
