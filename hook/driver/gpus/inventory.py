"""The GPUs, as last heard from NVML or, failing that, from procfs."""

from __future__ import annotations

import time

from hook.errors import UnavailableError
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any


# Where a list of GPUs is from. The last two are for hosts whose procfs has none.
NVML, PROCFS, CUDA, ASSUMED = "nvml", "procfs", "cuda", "assumed"
# How long an answer with a fault in it is used before NVML is asked again.
RETRY_SECONDS = 30


class UnsettledError(UnavailableError):
    """The driver is there, and has yet to tell enough of its GPUs."""


class Need(Record):
    """What a caller must know of the GPUs."""

    # As in a request.
    names: Sequence[str] = ()
    # Without this, the MIG devices may be out of date or missing.
    migs: bool = True
    # Ask again, for something may have changed that leaves no sign.
    is_fresh: bool = False
    # Whether a GPU that sleeps may be woken only to renew an answer.
    may_wake: bool = True

    def is_whole_host(self) -> bool:
        """Every GPU and MIG device by name, as a CDI spec has them. No start needs that."""
        return self.migs and "all" in self.names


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
    # The Xid that the fault is known by, where NVML does not confirm it.
    xid: int | None = None
    # Those that were not corrected, since the last reset.
    ecc_errors: int | None = None
    # How many active links lead to each peer, by its PCI address or "switch".
    nvlinks: Mapping[str, int] = {}

    def is_silent(self) -> bool:
        """In an answer from procfs: whether its file has not been read yet."""
        return self.minor is None and not self.is_lost

    def name(self) -> str:
        """The most lasting that it has."""
        return self.uuid or self.bus_id or str(self.index)

    def key(self) -> str:
        """A GPU that is part of its processor has no PCI address."""
        return self.bus_id or self.name()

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
    # The time of the last complaint in the kernel's log that this answer takes account of.
    logged_until: float = 0
    # What is left out, since this process may not open it: GPUs by their PCI address, and MIG
    # devices by their GPU's minor, GPU instance and compute instance.
    withheld: Sequence[str] = ()
    withheld_migs: Sequence[Sequence[int]] = ()

    def is_partial(self) -> bool:
        return bool(self.withheld or self.withheld_migs)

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
        return self.source in (PROCFS, ASSUMED) or any(gpu.fault for gpu in self.gpus)

    def shortfall(self) -> str:
        """Why this is less than the driver should have told, or ""."""
        if self.source == ASSUMED:
            return f"the driver lists no GPU ({self.reason}), so one is assumed"
        is_guessed = self.source == PROCFS
        return f"NVML failed ({self.reason}); the GPUs are taken from procfs" * is_guessed

    def is_due(self, need: Need) -> bool:
        # Only NVML tells when a GPU with no instance leaves MIG mode.
        may_change = need.migs and any(gpu.mig_mode and not gpu.migs for gpu in self.gpus)
        is_old = not 0 <= now() - self.taken_at < RETRY_SECONDS
        return self.is_doubted(need) or (is_old and (may_change or self.is_degraded()))

    def is_doubted(self, need: Need) -> bool:
        """A GPU can be partitioned anew into instances that only their UUIDs tell apart."""
        if need.is_fresh or self.source == PROCFS or not need.migs:
            return need.is_fresh
        names = [name for name in need.names if name[:4].upper() == "MIG-"]
        return len(self.look_up(names)) < len(names) and now() - self.taken_at > 1

    def tells(self, need: Need) -> bool:
        """Whether NVML could tell this caller no more."""
        if self.source != PROCFS:
            return True
        if "all" in need.names:
            return not (self._gap() if need.migs else any(gpu.is_silent() for gpu in self.gpus))
        found = self.look_up(need.names)
        is_partial = need.migs or not all(gpu.uuid and gpu.index is not None for gpu in self.gpus)
        is_unknown = is_partial and len(found) < len({*need.names})
        return not is_unknown and not any(gpu.is_silent() for gpu, _ in found.values())

    def doubt(self) -> str:
        """Why a list of the host's devices could be wrong, or ""."""
        return self._gap() or "this process may open only some of them" * bool(self.withheld)

    def _gap(self) -> str:
        for gpu in self.gpus if self.source == PROCFS else ():
            if gpu.is_silent() or gpu.index is None:
                return f"{gpu.label()} has not been described"
            if gpu.mig_mode and not gpu.migs:
                return f"{gpu.label()} is in MIG mode"
        return ""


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
