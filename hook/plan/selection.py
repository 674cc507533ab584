"""From the names in a request to GPUs and MIG devices. It never guesses."""

from __future__ import annotations

from hook.driver.gpus.inventory import PROCFS
from hook.errors import DeviceError, GpuhookError, UnavailableError, quote
from hook.record import Record
from hook.request.devices import is_mig, is_number
from hook.request.model import CDI

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Sequence

    from hook.driver.facts import Driver
    from hook.driver.gpus.inventory import Gpu, Inventory
    from hook.request.model import Request


class GpuFaultError(UnavailableError):
    stage = "device"


class Selection(Record):
    # The parents of the MIG devices are among them.
    gpus: Sequence[Gpu]
    # Each with its GPU instance and compute instance.
    migs: Sequence[tuple[Gpu, int, int]]
    warnings: Sequence[str] = ()


def select(request: Request, driver: Driver) -> Selection:
    if "all" in request.devices:
        return _everything(driver)
    known = driver.inventory.look_up(request.devices)
    gpus: dict[str, Gpu] = {}
    migs = {}
    for name in request.devices:
        if name not in known:
            error = _not_found(name, driver.inventory)
            is_stale = request.way == CDI and isinstance(error, DeviceError)
            raise out_of_date(error.cause) if is_stale else error
        gpu, mig = known[name]
        if fault := _fault(gpu, driver):
            raise GpuFaultError(
                f"{gpu.label()} {fault}", "ask for another GPU, and run `gpuhook doctor`"
            )
        gpus[gpu.key()] = gpu
        if mig:
            instances = mig.gpu_instance, mig.compute_instance
            if instances not in driver.devices.gpus[gpu.key()].migs:
                raise GpuFaultError(
                    f"{mig.uuid} is gone", "see `nvidia-smi -L` for the MIG devices"
                )
            migs[mig.uuid] = (gpu, *instances)
    return Selection(tuple(gpus.values()), tuple(migs.values()), _unconfined(gpus, driver))


def _unconfined(chosen: Collection[str], driver: Driver) -> list[str]:
    each_gpu = driver.devices.gpus
    paths = {each_gpu[key].node.path for key in chosen}
    return [
        f"{path} serves every GPU of this host, so the container can also use the others; "
        "set CUDA_VISIBLE_DEVICES to guide its programs"
        for path in paths & {each_gpu[key].node.path for key in each_gpu if key not in chosen}
    ]


def out_of_date(cause: str) -> DeviceError:
    return DeviceError(
        f"{cause}: the CDI spec is out of date", "run `gpuhook refresh`, or generate it again"
    )


def _fault(gpu: Gpu, driver: Driver) -> str:
    if not gpu.fault and driver.devices.gpus[gpu.key()].is_off_the_bus:
        return "is lost (it has fallen off the bus)"
    return gpu.fault


def _everything(driver: Driver) -> Selection:
    """The healthy ones: the pods that report a lost GPU ask for all, and must start."""
    faults = [(gpu, _fault(gpu, driver)) for gpu in driver.inventory.gpus]
    gpus = tuple(gpu for gpu, fault in faults if not fault)
    warnings = tuple(f"{gpu.label()} {fault}, and is left out" for gpu, fault in faults if fault)
    if warnings and not gpus:
        raise GpuFaultError(f"no GPU can be used: {warnings[0]}", "run `gpuhook doctor`")
    migs = tuple(
        (gpu, *ids)
        for gpu in gpus
        for ids in driver.devices.gpus[gpu.key()].migs
        if [gpu.minor, *ids] not in driver.inventory.withheld_migs
    )
    return Selection(gpus, migs, warnings)


def _not_found(name: str, inventory: Inventory) -> GpuhookError:
    shown = quote(name)[1:-1] if len(name) <= 100 else quote(name)
    gpus = inventory.gpus
    if inventory.source == PROCFS and (
        is_mig(name)
        or (name[:4].upper() == "GPU-" and not all(gpu.uuid for gpu in gpus))
        or (is_number(name.lower().removeprefix("gpu")) and any(gpu.index is None for gpu in gpus))
    ):
        return GpuFaultError(
            f"{shown}: cannot tell which device this is without NVML ({inventory.reason})",
            "run `gpuhook doctor`",
        )
    from hook.plan import near_misses

    # With no GPU at all, the fault is the host's, and `on-unavailable` applies.
    return (DeviceError if gpus else GpuFaultError)(
        f"{shown}: unknown device", near_misses.advice(name, inventory)
    )
