"""Which of the host's GPUs this process may open, as in a batch job or a nested container.

NVML leaves the others out and numbers the rest from 0, so gpuhook does the same. access(2) consults
the device cgroup and never the driver. A node that does not exist yet is no sign of confinement.
"""

from __future__ import annotations

import os

from hook import files
from hook.driver import kernel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterable

    from hook.driver.gpus.inventory import Gpu, Inventory

    # The GPU's minor, the GPU instance and the compute instance.
    MigPlace = tuple[int, int, int]

_GPU, _CAP = "/dev/nvidia", "/dev/nvidia-caps/nvidia-cap"
# The minors below it guard the management of MIG, which is root's on every host.
_FIRST_INSTANCE_CAP = 3


def seen_from_here(found: Inventory) -> Inventory:
    minors = [gpu.minor for gpu in found.gpus if gpu.minor is not None]
    return narrow(found, _denied_gpus(minors), _denied_migs(minors))


def narrow(found: Inventory, minors: Collection[int], migs: Collection[MigPlace]) -> Inventory:
    """Without these GPUs and MIG devices, and with the rest numbered from 0 in their order."""
    if not minors and not migs:
        return found
    gone = [gpu for gpu in found.gpus if gpu.minor in minors]
    kept = [gpu for gpu in found.gpus if gpu.minor not in minors]
    # Whether a GPU with no known minor is ours decides the index of each one after it.
    unsure = [gpu for gpu in kept if gone and gpu.minor is None]

    def renumbered(gpu: Gpu) -> Gpu:
        if gpu.index is None or _count_before(gpu.index, unsure):
            return gpu.replace(index=None)
        return gpu.replace(index=gpu.index - _count_before(gpu.index, gone))

    hidden = {(minor, gi, ci) for minor, gi, ci in (*found.withheld_migs, *migs)}
    return found.replace(
        gpus=[_without_migs(renumbered(gpu), migs) for gpu in kept],
        withheld=sorted({*found.withheld, *(gpu.bus_id for gpu in gone)}),
        withheld_migs=[[*place] for place in sorted(hidden) if place[0] not in minors],
    )


def _count_before(index: int, gpus: Iterable[Gpu]) -> int:
    return sum(gpu.index is not None and gpu.index < index for gpu in gpus)


def _without_migs(gpu: Gpu, migs: Collection[MigPlace]) -> Gpu:
    kept = [
        one for one in gpu.migs if (gpu.minor, one.gpu_instance, one.compute_instance) not in migs
    ]
    if len(kept) == len(gpu.migs):
        return gpu
    return gpu.replace(migs=tuple(mig.replace(index=index) for index, mig in enumerate(kept)))


def denied_nodes() -> list[str]:
    """The nodes of the GPUs and MIG devices that are there, and closed to this process."""
    minors = _minors_at(_GPU)
    caps = [_cap_of(*place) for place in _denied_migs(minors)]
    return [*(f"{_GPU}{one}" for one in _denied_gpus(minors)), *(f"{_CAP}{one}" for one in caps)]


def key() -> str:
    """The same for all processes that may open the same devices. It is part of a file's name."""
    minors = _minors_at(_GPU)
    own = sorted({*minors} - {*_denied_gpus(minors)})
    return f"{int.from_bytes(repr((own, _denied_migs(own))).encode()) % (2**61 - 1):x}"


def _denied_gpus(minors: Iterable[int]) -> list[int]:
    return [minor for minor in minors if _is_denied(f"{_GPU}{minor}", os.R_OK | os.W_OK)]


def _denied_migs(minors: Iterable[int]) -> list[MigPlace]:
    instances = (cap for cap in _minors_at(_CAP) if cap >= _FIRST_INSTANCE_CAP)
    # First, so that a process that is denied nothing reads nothing from procfs.
    if not (caps := {cap for cap in instances if _is_denied(f"{_CAP}{cap}", os.R_OK)}):
        return []
    places = [(minor, *pair) for minor in minors for pair in kernel.mig_instances(minor)]
    return [place for place in places if _cap_of(*place) in caps]


def _cap_of(minor: int, gi: int, ci: int) -> int | None:
    text = files.read_text(f"{kernel.PROC}/capabilities/gpu{minor}/mig/gi{gi}/ci{ci}/access")
    number = kernel.parse_fields(text).get("DeviceFileMinor", "")
    return int(number) if number.isdecimal() else None


def _is_denied(path: str, mode: int) -> bool:
    # Not F_OK, which a device filter may refuse as well.
    return not os.access(path, mode) and os.path.exists(path)


def _minors_at(prefix: str) -> list[int]:
    directory, _, start = prefix.rpartition("/")
    names = (name for name in files.list_directory(directory) if name.startswith(start))
    return sorted(int(rest) for name in names if (rest := name[len(start) :]).isdecimal())
