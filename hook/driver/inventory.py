"""The GPUs, as last heard from NVML or, failing that, from procfs. `survey` does the asking."""

from __future__ import annotations

import time

from hook import files, places
from hook.driver import kernel
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from hook.config import Config
    from hook.driver.store import Libraries

FORMAT = 1
NVML, PROCFS = "nvml", "procfs"
# How long an answer with a fault in it is used before NVML is asked again.
RETRY_SECONDS = 30


class Mig(Record):
    index: int
    uuid: str
    gpu_instance: int
    compute_instance: int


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


class Inventory(Record):
    gpus: Sequence[Gpu]
    source: str = NVML
    # Why NVML's answer is missing.
    reason: str = ""
    # On the boot clock, and how long NVML took.
    taken_at: float = 0
    seconds: float = 0

    def is_degraded(self) -> bool:
        return self.source != NVML or any(gpu.fault for gpu in self.gpus)

    def is_due(self) -> bool:
        return self.is_degraded() and not 0 <= now() - self.taken_at < RETRY_SECONDS


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def file_name(source: str) -> str:
    return f"gpus-{source}.json"


def gpu_from(fields: Any) -> Gpu:
    return Gpu(**{**fields, "migs": tuple(Mig(**mig) for mig in fields.get("migs", ()))})


def checksum(payload: str) -> int:
    """Catches a damaged cache that still parses. Importing zlib would cost more than it does."""
    return int.from_bytes(payload.encode(), "little") % (2**61 - 1)


def current(config: Config, libraries: Libraries, migs: bool) -> Inventory | None:
    """None when the module changed while we asked."""
    known = cached(migs)
    if known and not known.is_due():
        return known
    from hook.driver import survey

    return survey.obtain(config, libraries, migs, known)


def cached(migs: bool = True) -> Inventory | None:
    """The best answer on file that still describes this load of the module."""
    identity = kernel.load_identity()
    for source in (NVML, PROCFS):
        for directory in dict.fromkeys((places.SYSTEM_RUN_DIR, places.run_dir())):
            document = files.read_document(f"{directory}/{file_name(source)}", FORMAT)
            if (
                document
                and document.get("load") == identity
                and document.get("checksum") == checksum(repr(document.get("inventory")))
                and (source != NVML or not migs or document.get("migs") == kernel.mig_identity())
            ):
                fields = document["inventory"]
                return Inventory(**{**fields, "gpus": tuple(map(gpu_from, fields["gpus"]))})
    return None
