"""One round: look at the driver, refresh what is made from it, and repair containers."""

from hook.cdi.refresh import EVERYTHING, refresh
from hook.config import Config
from hook.containers import health
from hook.driver import kernel_log, platforms, state
from hook.driver.gpus import cache
from hook.errors import GpuhookError, describe
from hook.watch.outcome import Outcome


def run(config: Config, config_path: str) -> Outcome:
    """A step that fails does not keep the others from their turn."""
    # Loading the module would undo the work of whoever has just unloaded it.
    passive = config.replace(load_kmods=False, wait_seconds=0)
    errors = []
    try:
        is_struck = _note_xids()
        refresh(config, config_path, EVERYTHING.replace(is_fresh=is_struck, may_wake=is_struck))
    except (GpuhookError, OSError) as error:
        errors.append(f"the store and the CDI spec were not refreshed: {describe(error)}")
    repaired: list[str] = []
    unrepaired: list[str] = []
    for before in health.examine(passive):
        after = health.repair(before, passive)
        if after.status not in ("ok", "unknown"):
            unrepaired.append(before.container.id)
        elif health.mended(before, after):
            repaired.append(before.container.id)
        if after.problem:
            name = after.container.name or after.container.id
            errors.append(f"container {name} could not be repaired: {after.problem}")
    return _driver(config).replace(repaired=repaired, unrepaired=unrepaired, errors=errors)


def _note_xids() -> bool:
    """Whether NVML must be asked again. Meanwhile, starts avoid the GPUs that have failed."""
    known = cache.read(migs=False)
    if not known or not (complaints := kernel_log.since(known.logged_until)):
        return False
    fatal = {one.bus_id: one.xid for one in complaints if one.is_fatal()}
    gpus = [
        gpu.replace(
            fault=f"has failed (Xid {xid}: {kernel_log.MEANINGS[xid]})",
            is_lost=xid == kernel_log.FELL_OFF_THE_BUS,
            xid=xid,
        )
        if (xid := fatal.get(gpu.bus_id))
        else gpu
        for gpu in known.gpus
    ]
    cache.write(known.replace(gpus=gpus, logged_until=complaints[-1].seconds))
    return True


def _driver(config: Config) -> Outcome:
    current = platforms.observe(config)
    outcome = Outcome(current.name, current.message, current.version)
    found = cache.read(migs=False) if current.name == state.READY else None
    if found is None:
        return outcome
    faults = [f"GPU {gpu.bus_id or gpu.index} {gpu.fault}" for gpu in found.gpus if gpu.fault]
    outcome = outcome.replace(gpus=len(found.gpus), faulty_gpus=len(faults))
    if not found.is_degraded():
        return outcome
    causes = "; ".join(faults or [found.shortfall()])
    message = f"driver {current.version} is degraded: {causes}; run `gpuhook doctor`"
    return outcome.replace(state=state.DEGRADED, message=message)
