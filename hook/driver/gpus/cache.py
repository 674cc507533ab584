"""The last answer about the GPUs, kept in the run directory for as long as it holds.

Only an answer about the whole host is for everyone. One that a confined process got is kept under
a name of its own, where only those find it who may open the same devices.
"""

from __future__ import annotations

from hook import files, jsonio, paths
from hook.driver import kernel
from hook.driver.gpus import reach
from hook.driver.gpus.inventory import NVML, PROCFS, Gpu, Inventory, gpu_from
from hook.record import plain

FORMAT = 5
_ECC_XIDS = (95, 140)


def read(migs: bool = True) -> Inventory | None:
    """The best answer that still describes this load of the module, and with `migs` its layout.

    It has the GPUs that this process may open, as NVML would number them here.
    """
    load = kernel.load_identity()
    shared = _read("", load, migs)
    shared = shared and reach.seen_from_here(shared)
    if shared and shared.source != PROCFS and not shared.is_partial():
        return shared
    own = _read(f"-{reach.key()}", load, migs)
    answers = filter(None, (shared, own and reach.seen_from_here(own)))
    return max(answers, key=_worth, default=None)


def has_seen_all() -> bool:
    """Whether NVML has told some process here of every GPU."""
    shared = _read("", kernel.load_identity(), migs=False)
    return bool(shared and shared.source != PROCFS)


def suffix(found: Inventory | None = None) -> str:
    """What the names of this process's files end in: nothing, if it speaks for the whole host."""
    return f"-{reach.key()}" if (found and found.is_partial()) or reach.denied_nodes() else ""


def _worth(found: Inventory) -> tuple[bool, float]:
    return found.source != PROCFS, max(found.taken_at, found.logged_until)


def _read(ending: str, load: list[object], migs: bool) -> Inventory | None:
    for source in (NVML, PROCFS):
        for directory in dict.fromkeys((paths.SYSTEM_RUN_DIR, paths.run_dir())):
            document = files.read_document(f"{directory}/{_file_name(source, ending)}", FORMAT)
            if not document or document.get("checksum") != checksum(document.get("inventory")):
                continue
            fields = document["inventory"]
            if fields["load"] == load and (
                not migs or fields["partitions"] == kernel.mig_identity()
            ):
                return Inventory(**{**fields, "gpus": tuple(map(gpu_from, fields["gpus"]))})
    return None


def keep(found: Inventory) -> None:
    """Put a new answer on file, in the place of those that it outdates."""
    earlier = read(migs=False)
    if found.source == PROCFS and earlier:
        known = {gpu.bus_id: gpu for gpu in earlier.gpus}
        is_same = earlier.partitions == found.partitions
        gpus = [_merged(gpu, known.get(gpu.bus_id, gpu), is_same) for gpu in found.gpus]
        found = found.replace(
            gpus=[gpu for gpu in gpus if gpu.bus_id not in earlier.withheld],
            withheld=sorted({*found.withheld, *earlier.withheld}),
            logged_until=earlier.logged_until,
        )
    elif earlier:
        struck = {gpu.bus_id: gpu for gpu in earlier.gpus if gpu.xid in _ECC_XIDS}
        found = found.replace(
            gpus=[_until_reset(gpu, struck.get(gpu.bus_id)) for gpu in found.gpus]
        )
    write(found)
    if found.source != PROCFS:
        files.remove(f"{paths.run_dir()}/{_file_name(PROCFS, suffix(found))}")
    elif earlier and earlier.is_degraded():
        files.remove(f"{paths.run_dir()}/{_file_name(NVML, suffix(found))}")


def write(found: Inventory) -> None:
    fields = plain(found)
    document = {"format": FORMAT, "inventory": fields, "checksum": checksum(fields)}
    paths.remember(_file_name(found.source, suffix(found)), jsonio.dumps(document))


def forget() -> None:
    files.remove(f"{paths.run_dir()}/{_file_name(NVML, suffix())}")


def checksum(fields: object) -> int:
    """Catches a damaged cache that still parses. Importing zlib would cost more than it does."""
    return int.from_bytes(repr(fields).encode(), "little") % (2**61 - 1)


def _until_reset(gpu: Gpu, struck: Gpu | None) -> Gpu:
    """A GPU with bad memory still answers NVML. A reset shows in that it clears the count."""
    if not struck or gpu.fault or gpu.ecc_errors == 0:
        return gpu
    return gpu.replace(fault=struck.fault, xid=struck.xid)


def _merged(gpu: Gpu, before: Gpu, has_same_partitions: bool) -> Gpu:
    """What was known stands. Only NVML can say that a GPU which failed is back."""
    if not has_same_partitions:
        before = before.replace(migs=(), mig_mode=before.mig_mode or gpu.mig_mode)
    if before.is_lost or before.xid or (gpu.is_silent() and not before.is_silent()):
        return before
    told = {name: value for name, value in plain(gpu).items() if value or value == 0}
    index = gpu.index if before.index is None else before.index
    return before.replace(**{**told, "index": index, "fault": gpu.fault})


def _file_name(source: str, ending: str) -> str:
    return f"gpus-{PROCFS if source == PROCFS else NVML}{ending}.json"
