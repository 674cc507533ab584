"""The GPUs according to the kernel module, for when NVML has no answer or only a part of one."""

import os
import threading
import time
from collections.abc import Mapping, Sequence

import ctypes_nvml
from hook import files
from hook.driver import kernel
from hook.driver.gpus.inventory import Gpu

# Used only on a starved host, where giving up on the child would cost every GPU.
_SLACK_SECONDS = 5
_IDENTITY = ("bus_id", "uuid", "minor", "model")
_SILENT = "does not answer (the kernel module did not describe it)"


def gpus(stall: float = 5, limit: float = 60) -> list[Gpu]:
    """Reads on for as long as a file comes every `stall` seconds, and at most `limit` in all."""
    return [
        gpu.replace(mig_mode=True)
        if gpu.minor is not None and kernel.mig_instances(gpu.minor)
        else gpu
        for gpu in parse(_read_information(stall, limit))
    ]


def parse(information: Mapping[str, str]) -> list[Gpu]:
    """From each GPU's `information` file, in PCI order, which is also NVML's."""
    found: list[Gpu] = []
    index: int | None = 0
    for bus_id, text in information.items():
        fields = kernel.parse_fields(text)
        # The second is the older drivers' word.
        if "Yes" in (fields.get("GPU Excluded"), fields.get("Blacklisted")):
            continue
        minor, uuid = fields.get("Device Minor", ""), fields.get("GPU UUID", "")
        known = minor.isascii() and minor.isdecimal() and len(minor) <= 3
        gpu = Gpu(index, int(minor) if known else None, "" if "?" in uuid else uuid, bus_id)
        found.append(gpu.replace(model=fields.get("Model", ""), fault="" if known else _SILENT))
        # NVML skips excluded GPUs. If a silent one might be such, the later indices are unknown.
        index = None if index is None or (not known and _has_exclusions()) else index + 1
    return found


def completed(answers: Sequence[Gpu]) -> list[Gpu]:
    """NVML's list, with the identity of each GPU that it could not describe or left out."""
    if {gpu.bus_id for gpu in answers if not gpu.fault} >= {*kernel.bus_ids()}:
        return list(answers)
    from_kernel = gpus()
    answers = [_at_the_kernels_address(gpu, from_kernel) for gpu in answers]
    described = {gpu.bus_id for gpu in answers if not gpu.fault}
    named = {gpu.bus_id for gpu in answers}
    others = {gpu.bus_id: gpu for gpu in from_kernel if gpu.bus_id not in described}
    faulty = sum(bool(gpu.fault) for gpu in answers)
    if len(others) > faulty:
        others = {one: gpu for one, gpu in others.items() if one in named or _is_ours(gpu)}
    healthy = [gpu.bus_id for gpu in answers if not gpu.fault]
    in_pci_order = healthy == [bus_id for bus_id in kernel.bus_ids() if bus_id in described]
    can_match = len(others) == faulty and (in_pci_order or faulty == 1)
    result = []
    for gpu in answers:
        bus_id = gpu.bus_id or (next(iter(others), "") if can_match else "")
        match = others.pop(bus_id, None) if gpu.fault else None
        gaps = [name for name in _IDENTITY if match and getattr(gpu, name) in (None, "")]
        result.append(gpu.replace(**{name: getattr(match, name) for name in gaps}))
    unlisted = "is lost (NVML does not list it)"
    missing = [
        gpu.replace(index=None, fault=unlisted, is_lost=True)
        for gpu in others.values()
        if _is_ours(gpu)
    ]
    if missing and in_pci_order:
        return _in_their_places(result, missing)
    return result + missing


def left_out(listed: Sequence[Gpu]) -> list[str]:
    """The PCI addresses of the GPUs that a `completed` list lacks, since they are not ours."""
    missing = {*kernel.bus_ids()} - {gpu.bus_id for gpu in listed}
    if missing and _has_exclusions():
        missing &= {gpu.bus_id for gpu in gpus()}
    return sorted(missing)


def _at_the_kernels_address(gpu: Gpu, from_kernel: Sequence[Gpu]) -> Gpu:
    """The two sources may spell an address differently, and then agree on another identity."""
    for name in ("uuid", "bus_id", "minor"):
        for other in from_kernel if getattr(gpu, name) not in (None, "") else ():
            if getattr(other, name) == getattr(gpu, name):
                return gpu.replace(bus_id=other.bus_id)
    return gpu


def _is_ours(gpu: Gpu) -> bool:
    """In a batch job or a nested container, NVML also leaves out the GPUs that we may not open."""
    return gpu.minor is None or os.access(f"/dev/nvidia{gpu.minor}", os.R_OK | os.W_OK)


def _in_their_places(listed: list[Gpu], missing: list[Gpu]) -> list[Gpu]:
    """NVML closes the gap that a dropped GPU leaves, which would give its index to another."""
    order = kernel.bus_ids()
    # One that NVML lists but could not name is among the missing.
    everyone = [*(gpu for gpu in listed if gpu.bus_id), *missing]
    may_be_excluded = any(gpu.minor is None for gpu in missing) and _has_exclusions()
    if may_be_excluded or any(gpu.bus_id not in order for gpu in everyone):
        return [*listed, *missing]
    everyone.sort(key=lambda gpu: order.index(gpu.bus_id))
    return [gpu.replace(index=index) for index, gpu in enumerate(everyone)]


def _has_exclusions() -> bool:
    params = kernel.parse_fields(files.read_text(f"{kernel.PROC}/params"))
    return any(params.get(key, "").strip('"') for key in ("ExcludedGpus", "GpuBlacklist"))


def _read_information(stall: float, limit: float) -> dict[str, str]:
    """Before driver 590 these files wait for any GPU that initialises, so a child reads them."""
    texts = dict.fromkeys(kernel.bus_ids(), "")
    finished = threading.Semaphore(0)

    def read(bus_id: str) -> None:
        try:
            with open(f"{kernel.PROC}/gpus/{bus_id}/information", errors="replace") as file:
                texts[bus_id] = file.read(files.MIB)
        finally:
            finished.release()

    def read_all() -> dict[str, str]:
        for bus_id in texts:
            threading.Thread(target=read, args=(bus_id,), daemon=True).start()
        end = time.monotonic() + limit
        for _ in texts:
            if not finished.acquire(timeout=max(min(stall, end - time.monotonic()), 0)):
                break
        return dict(texts)

    try:
        return ctypes_nvml.call_isolated(read_all, limit + _SLACK_SECONDS)
    except ctypes_nvml.NvmlError:
        return texts
