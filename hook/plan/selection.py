"""From the names in a request to GPUs and MIG devices. It never guesses."""

from __future__ import annotations

from hook.driver.inventory import NVML, Gpu, Inventory, Mig
from hook.errors import DeviceError, UnavailableError, quote
from hook.record import Record
from hook.request.devices import is_mig, is_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.driver.nodes import Host

_FALLEN = "is lost (it has fallen off the bus)"


class GpuFaultError(UnavailableError):
    stage = "device"


class Selection(Record):
    # The parents of the MIG devices are among them.
    gpus: Sequence[Gpu]
    # The GPU's minor, the GPU instance and the compute instance.
    migs: Sequence[tuple[int, int, int]]
    warnings: Sequence[str]


def select(names: Sequence[str], inventory: Inventory, host: Host) -> Selection:
    if "all" in names:
        return _everything(inventory, host)
    known = _by_name(inventory)
    gpus: dict[str, Gpu] = {}
    migs = []
    for name in names:
        if _canonical(name) not in known:
            raise _not_found(name, inventory)
        gpu, mig = known[_canonical(name)]
        if fault := _fault(gpu, host):
            raise GpuFaultError(
                f"{label(gpu)} {fault}; ask for another GPU, and run `gpuhook doctor`"
            )
        gpus[gpu.bus_id] = gpu
        if mig and gpu.minor is not None:
            migs.append((gpu.minor, mig.gpu_instance, mig.compute_instance))
    return Selection(tuple(gpus.values()), tuple(dict.fromkeys(migs)), ())


def label(gpu: Gpu) -> str:
    if gpu.index is None:
        return f"the GPU at {gpu.bus_id}"
    return f"GPU {gpu.index} ({gpu.bus_id})" if gpu.bus_id else f"GPU {gpu.index}"


def _fault(gpu: Gpu, host: Host) -> str:
    return gpu.fault or (_FALLEN if host.is_off_the_bus(gpu.bus_id) else "")


def _everything(inventory: Inventory, host: Host) -> Selection:
    """The healthy ones: the pods that report a lost GPU ask for all, and must start."""
    faults = [(gpu, _fault(gpu, host)) for gpu in inventory.gpus]
    gpus = tuple(gpu for gpu, fault in faults if not fault)
    warnings = tuple(f"{label(gpu)} {fault}, and is left out" for gpu, fault in faults if fault)
    if warnings and not gpus:
        raise GpuFaultError(f"no GPU can be used: {warnings[0]}; run `gpuhook doctor`")
    minors = [gpu.minor for gpu in gpus if gpu.minor is not None]
    migs = tuple((minor, *ids) for minor in minors for ids in host.mig_instances(minor))
    return Selection(gpus, migs, warnings)


def _by_name(inventory: Inventory) -> dict[str, tuple[Gpu, Mig | None]]:
    known: dict[str, tuple[Gpu, Mig | None]] = {}
    for gpu in inventory.gpus:
        index = "" if gpu.index is None else str(gpu.index)
        for name in filter(None, (index, gpu.uuid, gpu.bus_id)):
            known[name.lower()] = gpu, None
        for mig in gpu.migs:
            long_form = f"MIG-{gpu.uuid}/{mig.gpu_instance}/{mig.compute_instance}"
            for name in (f"{index}:{mig.index}", mig.uuid, long_form):
                known[name.lower()] = gpu, mig
    return known


def _canonical(name: str) -> str:
    parts = name.lower().split(":")
    if len(parts) <= 2 and all(map(is_number, parts)):
        return ":".join(str(int(part)) for part in parts)
    if len(parts) == 3 and len(name) < 32:
        numbers = [*parts[:2], *parts[2].split(".")]
        if len(numbers) == 4 and all(one and not one.strip("0123456789abcdef") for one in numbers):
            return "{:04x}:{:02x}:{:02x}.{:x}".format(*(int(one, 16) for one in numbers))
    return name.lower()


def _not_found(name: str, inventory: Inventory) -> Exception:
    shown = quote(name)[1:-1] if len(name) <= 100 else quote(name)
    gpus = inventory.gpus
    if inventory.source != NVML and (
        is_mig(name)
        or (name[:4].upper() == "GPU-" and not all(gpu.uuid for gpu in gpus))
        or (is_number(name) and any(gpu.index is None for gpu in gpus))
    ):
        return GpuFaultError(
            f"{shown}: cannot tell which device this is without NVML ({inventory.reason}); "
            "run `gpuhook doctor`"
        )
    indices = [gpu.index for gpu in gpus if gpu.index is not None]
    have = f"GPUs {min(indices)} to {max(indices)}" if len(indices) > 1 else "GPU 0"
    if "=" in name:
        advice = "a CDI device of that kind must be asked of the engine, as with --device"
    else:
        advice = f"this host has {have if indices else 'no GPU'}, as `gpuhook info` shows"
    # With no GPU at all, the fault is the host's, and `on-unavailable` applies.
    return (DeviceError if gpus else GpuFaultError)(f"{shown}: unknown device; {advice}")
