"""The driver's state for people, from what is known already: NVML is not asked."""

from __future__ import annotations

import time
from collections.abc import Sequence

from hook import files
from hook.config import Config
from hook.driver import discovery, inventory, kernel, manager, state, store
from hook.driver.state import State
from hook.plan.selection import label
from hook.record import Record


class Status(Record):
    state: str
    message: str
    # The versions: of the loaded module, and the highest of CUDA that it supports.
    module: str | None
    cuda: str | None
    # By driver root, and in the store.
    installed: dict[str, list[str]]
    stored: Sequence[str]
    manager: str | None
    root: str | None
    # Whether containers get libraries that only the store still has.
    retained: bool
    # Where the list of GPUs came from, once there is one.
    source: str | None

    def is_usable(self) -> bool:
        return self.state in (state.READY, state.DEGRADED)


def observe(config: Config) -> State:
    """As a CUDA container would find it. A missing nvidia-uvm is one that a start loads."""
    current = state.observe(config, ["compute"])
    if current.name == state.LOADING and not current.is_transient and config.load_kmods:
        return state.observe(config)
    return current


def current(config: Config) -> Status:
    seen = observe(config)
    name, message, libraries = seen.name, seen.message, seen.libraries
    known = inventory.cached(migs=False) if libraries else None
    if libraries and (faults := faults_of(known)):
        name, message = state.DEGRADED, f"{'; '.join(faults)}; run `gpuhook doctor`"
    elif libraries and not libraries.is_installed:
        message += ", on the libraries that the store has retained"
    roots = {root: discovery.installed_versions(root, config) for root in store.roots(config)}
    return Status(
        name,
        message,
        seen.version or None,
        (libraries and libraries.cuda) or None,
        {root: versions for root, versions in roots.items() if versions},
        _stored(config),
        manager.of(config, seen.version) if seen.version else None,
        libraries.root if libraries else None,
        bool(libraries and not libraries.is_installed),
        known.source if known else None,
    )


def faults_of(known: inventory.Inventory | None) -> list[str]:
    faults = {gpu.bus_id or label(gpu): gpu for gpu in (known.gpus if known else ()) if gpu.fault}
    lines = [f"{label(gpu)} {gpu.fault}" for gpu in faults.values()]
    lines += [
        f"the GPU at {bus_id} is lost (it has fallen off the bus)"
        for bus_id in kernel.bus_ids()
        if bus_id not in faults and kernel.is_off_the_bus(bus_id)
    ]
    if known and known.source != inventory.NVML:
        lines.append(f"NVML failed ({known.reason}), so the GPUs are known from procfs")
    return lines


def wait(config: Config, timeout: float | None) -> None:
    """Until the driver is ready or the time is up. Unlike a start, it waits in every state."""
    if observe(config).name == state.READY:
        return
    from hook.driver.uevents import Uevents

    end = time.monotonic() + (float("inf") if timeout is None else timeout)
    with Uevents() as uevents:
        while observe(config).name != state.READY and (left := end - time.monotonic()) > 0:
            uevents.wait(left)


def _stored(config: Config) -> list[str]:
    return [*filter(kernel.is_version, files.list_directory(config.store))] if config.store else []
