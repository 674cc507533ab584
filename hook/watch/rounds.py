"""One round: look at the driver, refresh what is made from it, and repair lost access."""

from hook.cdi.refresh import refresh
from hook.config import Config
from hook.containers import health
from hook.driver import state
from hook.driver.gpus import cache
from hook.errors import GpuhookError, describe
from hook.watch.outcome import Outcome


def run(config: Config, config_path: str) -> Outcome:
    """A step that fails does not keep the others from their turn."""
    # Loading the module would undo the work of whoever has just unloaded it.
    passive = config.replace(load_kmods=False, wait_seconds=0)
    errors = []
    try:
        refresh(config, config_path)
    except (GpuhookError, OSError) as error:
        errors.append(f"the store and the CDI spec were not refreshed: {describe(error)}")
    repaired: list[str] = []
    unrepaired: list[str] = []
    for before in health.examine(passive):
        after = health.repair(before, config) if before.denied else before
        if before.denied:
            (unrepaired if after.denied else repaired).append(before.container.id)
        if after.problem:
            name = after.container.name or after.container.id
            errors.append(f"container {name} could not be repaired: {after.problem}")
    return _driver(config).replace(repaired=repaired, unrepaired=unrepaired, errors=errors)


def _driver(config: Config) -> Outcome:
    current = state.observe(config)
    outcome = Outcome(current.name, current.message, current.version)
    found = cache.read(migs=False) if current.name == state.READY else None
    if found is None:
        return outcome
    faults = [f"GPU {gpu.bus_id or gpu.index} {gpu.fault}" for gpu in found.gpus if gpu.fault]
    outcome = outcome.replace(gpus=len(found.gpus), faulty_gpus=len(faults))
    if not found.is_degraded():
        return outcome
    causes = "; ".join(faults or [f"NVML failed: {found.reason}"])
    message = f"driver {current.version} is degraded: {causes}; run `gpuhook doctor`"
    return outcome.replace(state=state.DEGRADED, message=message)
