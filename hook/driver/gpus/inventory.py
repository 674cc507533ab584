"""The GPUs, as last heard from NVML or, failing that, from procfs."""

from __future__ import annotations

import time

from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any


NVML, PROCFS = "nvml", "procfs"
# How long an answer with a fault in it is used before NVML is asked again.
RETRY_SECONDS = 30


class Mig(Record):
    index: int
    uuid: str
    gpu_instance: int
    compute_instance: int
    # Such as 1g.10gb, 1c.2g.20gb or 1g.24gb+gfx.
    profile: str = ""


class Gpu(Record):
    """What could not be learnt is None or ""."""

    index: int | None = None
    minor: int | None = None
    uuid: str = ""
    bus_id: str = ""
    model: str = ""
    brand: str = ""
    architecture: str = ""
    persistence: bool | None = None
    # None on a GPU that has no MIG.
    mig_mode: bool | None = None
    migs: Sequence[Mig] = ()
    # Why it cannot be used, as in "GPU 3 is lost".
    fault: str = ""
    # Whether the fault is that it is gone.
    is_lost: bool = False
    # How many active links lead to each peer, by its PCI address or "switch".
    nvlinks: Mapping[str, int] = {}

    def label(self) -> str:
        if self.index is None:
            return f"the GPU at {self.bus_id}"
        return f"GPU {self.index} ({self.bus_id})" if self.bus_id else f"GPU {self.index}"


class Inventory(Record):
    gpus: Sequence[Gpu]
    source: str = NVML
    # Why NVML's answer is missing.
    reason: str = ""
    # On the boot clock, and how long NVML took.
    taken_at: float = 0
    seconds: float = 0
    # `kernel.load_identity` and `kernel.mig_identity` from before the asking. The answer holds
    # for as long as they do.
    load: Sequence[object] = ()
    partitions: Sequence[object] = ()

    def look_up(self, names: Sequence[str]) -> dict[str, tuple[Gpu, Mig | None]]:
        """What each name stands for: an index, a UUID or a PCI address. Others are left out."""
        known: dict[str, tuple[Gpu, Mig | None]] = {}
        for gpu in self.gpus:
            index = "" if gpu.index is None else str(gpu.index)
            for name in filter(None, (index, index and f"gpu{index}", gpu.uuid, gpu.bus_id)):
                known[name.lower()] = gpu, None
            for mig in gpu.migs:
                long_form = f"MIG-{gpu.uuid}/{mig.gpu_instance}/{mig.compute_instance}"
                for name in (
                    f"{index}:{mig.index}",
                    f"mig{index}:{mig.index}",
                    mig.uuid,
                    long_form,
                ):
                    known[name.lower()] = gpu, mig
        return {name: found for name in names if (found := known.get(_canonical(name)))}

    def is_degraded(self) -> bool:
        return self.source != NVML or any(gpu.fault for gpu in self.gpus)

    def is_due(self) -> bool:
        return self.is_degraded() and not 0 <= now() - self.taken_at < RETRY_SECONDS


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def gpu_from(fields: Any) -> Gpu:
    return Gpu(**{**fields, "migs": tuple(Mig(**mig) for mig in fields.get("migs", ()))})


def _canonical(name: str) -> str:
    parts = name.lower().split(":")
    if len(parts) <= 2 and name.isascii() and all(one.isdigit() and len(one) < 10 for one in parts):
        return ":".join(str(int(part)) for part in parts)
    if len(parts) == 3 and len(name) < 32:
        numbers = [*parts[:2], *parts[2].split(".")]
        if len(numbers) == 4 and all(one and not one.strip("0123456789abcdef") for one in numbers):
            return "{:04x}:{:02x}:{:02x}.{:x}".format(*(int(one, 16) for one in numbers))
    return name.lower()
