"""The driver's state for people, from what is known already: NVML is not asked."""

import time
from collections.abc import Sequence

from hook import files
from hook.config import Config
from hook.driver import kernel, origin, platforms, state
from hook.driver.gpus import cache, inventory
from hook.driver.platforms import discrete
from hook.driver.state import State
from hook.driver.store import manifest, search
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
    platform: str

    def is_usable(self) -> bool:
        return self.state in (state.READY, state.DEGRADED)


def observe(config: Config, read_only: bool = False) -> State:
    """As a CUDA container would find it. A missing nvidia-uvm is one that a start loads."""
    current = platforms.observe(config, ["compute"], read_only)
    if current.name == state.LOADING and not current.is_transient and config.load_kmods:
        return platforms.observe(config, (), read_only)
    return current


def of(seen: State, config: Config) -> Status:
    name, message, driver_files = seen.name, seen.message, seen.files
    known = cache.read(migs=False) if driver_files else None
    if driver_files and (faults := faults_of(known)):
        name, message = state.DEGRADED, f"{'; '.join(faults)}; run `gpuhook doctor`"
    elif driver_files and not driver_files.is_installed:
        message += ", on the libraries that the store has retained"
    platform = platforms.current(config)
    is_discrete = platform is discrete
    roots = {root: search.installed_versions(root, config) for root in manifest.roots(config)}
    return Status(
        name,
        message,
        seen.version or None,
        (driver_files and driver_files.cuda) or None,
        {root: versions for root, versions in roots.items() if versions and is_discrete},
        [*filter(manifest.is_home, files.list_directory(config.store))],
        (origin.of(config, seen.version) if is_discrete else origin.HOST) if seen.version else None,
        driver_files.root if driver_files else None,
        bool(driver_files and not driver_files.is_installed),
        known.source if known else None,
        platform.NAME,
    )


def faults_of(known: inventory.Inventory | None) -> list[str]:
    faults = {gpu.key(): gpu for gpu in (known.gpus if known else ()) if gpu.fault}
    lines = [f"{gpu.label()} {gpu.fault}" for gpu in faults.values()]
    lines += [
        f"the GPU at {bus_id} is lost (it has fallen off the bus)"
        for bus_id in kernel.bus_ids()
        if bus_id not in faults and kernel.is_off_the_bus(bus_id)
    ]
    if known and known.shortfall():
        lines.append(known.shortfall())
    return lines


def wait(config: Config, timeout: float | None) -> State:
    """Until the driver is ready or the time is up. Unlike a start, it waits in every state."""
    if (seen := observe(config)).name == state.READY:
        return seen
    from hook.driver.uevents import Uevents

    end = time.monotonic() + (float("inf") if timeout is None else timeout)
    with Uevents() as uevents:
        while (seen := observe(config)).name != state.READY and (
            left := end - time.monotonic()
        ) > 0:
            uevents.wait(left)
    return seen
