"""Asking NVML and libcuda for the GPUs, on a host whose procfs does not list them."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from hook import files, log, paths
from hook.config import Config
from hook.driver import kernel
from hook.driver.gpus import cache, inventory
from hook.driver.gpus.inventory import Gpu, Inventory, Need
from hook.driver.store.manifest import NVML, DriverFiles

# What a start gives a new attempt when it has an older answer to go on with.
_PATIENCE_SECONDS = 2
# Puts in order, and fills in, what a library has told.
Completion = Callable[[Sequence[Gpu]], Sequence[Gpu]]


def obtain(
    config: Config, driver_files: DriverFiles, need: Need, read_only: bool, complete: Completion
) -> Inventory:
    """Concurrent starts share one answer."""
    known = cache.read(migs=False)
    if known and (read_only or not known.is_due(need)):
        return known
    seconds = config.nvml_deadline_seconds
    if known and not need.is_fresh:
        seconds = min(seconds, _PATIENCE_SECONDS)
    if read_only or not paths.writable(paths.run_dir()):
        return _ask(driver_files, seconds, complete)
    with ExitStack() as stack:
        with suppress(OSError):
            lock = f"{paths.run_dir()}/gpus-{inventory.NVML}.lock"
            stack.enter_context(files.lock(lock, seconds=2 * seconds + 1))
        if (latest := cache.read(migs=False)) and latest != known:
            return latest
        found = _ask(driver_files, seconds, complete)
        if known and found.source == inventory.ASSUMED:
            found = found.replace(gpus=known.gpus)
        cache.keep(found)
    return found


def _ask(driver_files: DriverFiles, seconds: float, complete: Completion) -> Inventory:
    """libcuda comes second, since to ask it powers the GPU up."""
    import ctypes_nvml

    started, load = time.monotonic(), kernel.load_identity()
    answers: dict[str, list[Gpu]] = {}
    failures = []
    for source, title, library, query in (
        (inventory.NVML, "NVML", driver_files.source_of(NVML), ctypes_nvml.plain_inventory),
        (inventory.CUDA, "libcuda", driver_files.source_of("libcuda"), ctypes_nvml.cuda_inventory),
    ):
        told = next(iter(answers.values()), [])
        if not library or (told and all(gpu.architecture or gpu.fault for gpu in told)):
            continue
        try:
            if gpus := [*map(inventory.gpu_from, query(library, deadline=seconds))]:
                answers[source] = [*complete(gpus)]
            else:
                failures.append(f"{title} finds none")
        except ctypes_nvml.NvmlError as error:
            failures.append(f"{title}: {error}")
    source, gpus = next(iter(answers.items()), (inventory.ASSUMED, [*complete([Gpu(0)])]))
    by_cuda = {gpu.bus_id: gpu.architecture for gpu in answers.get(inventory.CUDA, ())}
    gpus = [
        gpu.replace(architecture=gpu.architecture or by_cuda.get(gpu.bus_id, "")) for gpu in gpus
    ]
    took = round(time.monotonic() - started, 3)
    reason = "; ".join(failures)
    found = Inventory(gpus, source, reason, inventory.now(), took, load, kernel.mig_identity())
    message = found.shortfall() or f"the GPUs are known from {source}"
    log.event("warning" if reason else "info", "nvml", message, seconds=took)
    return found
