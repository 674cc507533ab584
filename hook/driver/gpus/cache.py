"""The last answer about the GPUs, kept in the run directory for as long as it holds."""

from __future__ import annotations

from hook import files, jsonio, paths
from hook.driver import kernel
from hook.driver.gpus.inventory import NVML, PROCFS, Gpu, Inventory, gpu_from
from hook.record import plain

FORMAT = 3


def read(migs: bool = True) -> Inventory | None:
    """The best answer that still describes this load of the module, and with `migs` its layout."""
    load = kernel.load_identity()
    for source in (NVML, PROCFS):
        for directory in dict.fromkeys((paths.SYSTEM_RUN_DIR, paths.run_dir())):
            document = files.read_document(f"{directory}/{_file_name(source)}", FORMAT)
            if not document or document.get("checksum") != checksum(document.get("inventory")):
                continue
            fields = document["inventory"]
            if fields["load"] == load and (
                source != NVML or not migs or fields["partitions"] == kernel.mig_identity()
            ):
                return Inventory(**{**fields, "gpus": tuple(map(gpu_from, fields["gpus"]))})
    return None


def keep(found: Inventory) -> None:
    """Put a new answer on file, in the place of those that it outdates."""
    earlier = read(migs=False)
    if found.source == PROCFS and earlier:
        known = {gpu.bus_id: gpu for gpu in earlier.gpus}
        found = found.replace(gpus=[_merged(gpu, known.get(gpu.bus_id, gpu)) for gpu in found.gpus])
    write(found)
    if found.source == NVML:
        files.remove(f"{paths.run_dir()}/{_file_name(PROCFS)}")
    elif earlier and earlier.is_degraded():
        files.remove(f"{paths.run_dir()}/{_file_name(NVML)}")


def write(found: Inventory) -> None:
    fields = plain(found)
    document = {"format": FORMAT, "inventory": fields, "checksum": checksum(fields)}
    paths.remember(_file_name(found.source), jsonio.dumps(document))


def checksum(fields: object) -> int:
    """Catches a damaged cache that still parses. Importing zlib would cost more than it does."""
    return int.from_bytes(repr(fields).encode(), "little") % (2**61 - 1)


def _merged(gpu: Gpu, before: Gpu) -> Gpu:
    """Only NVML can say that a lost GPU is back, or that its order is not that of the bus."""
    if before.is_lost:
        return gpu.replace(index=before.index, fault=before.fault, is_lost=True)
    return gpu if before.index is None else gpu.replace(index=before.index)


def _file_name(source: str) -> str:
    return f"gpus-{source}.json"
