"""The GPUs according to the kernel module, for when NVML has no answer or only a part of one."""

import os
import threading
import time
from collections.abc import Mapping, Sequence

import ctypes_nvml
from hook import files
from hook.driver import kernel
from hook.driver.gpus.inventory import Gpu

_READ_SECONDS = 2.5
# Used only on a starved host, where giving up on the child would cost every GPU.
_SLACK_SECONDS = 5
_SILENT = "does not answer (the kernel module did not describe it)"


def gpus() -> list[Gpu]:
    return parse(_read_information())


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
    described = {gpu.bus_id for gpu in answers if not gpu.fault}
    if described >= {*kernel.bus_ids()}:
        return list(answers)
    others = {gpu.bus_id: gpu for gpu in gpus() if gpu.bus_id not in described}
    healthy = [gpu.bus_id for gpu in answers if not gpu.fault]
    in_pci_order = healthy == [bus_id for bus_id in kernel.bus_ids() if bus_id in described]
    faulty = len(answers) - len(healthy)
    can_match = len(others) == faulty and (in_pci_order or faulty == 1)
    result = []
    for gpu in answers:
        bus_id = gpu.bus_id or (next(iter(others), "") if can_match else "")
        match = others.pop(bus_id, None) if gpu.fault else None
        result.append(
            match.replace(index=gpu.index, fault=gpu.fault, is_lost=gpu.is_lost) if match else gpu
        )
    unlisted = "is lost (NVML does not list it)"
    missing = [
        gpu.replace(index=None, fault=unlisted, is_lost=True)
        for gpu in others.values()
        if _is_ours(gpu)
    ]
    if missing and in_pci_order:
        return _in_their_places(result, missing)
    return result + missing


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


def _read_information() -> dict[str, str]:
    """Before driver 590 these files can block behind a hung GPU, so a child reads them."""
    texts = dict.fromkeys(kernel.bus_ids(), "")

    def read(bus_id: str) -> None:
        with open(f"{kernel.PROC}/gpus/{bus_id}/information", errors="replace") as file:
            texts[bus_id] = file.read(files.MIB)

    def read_all() -> dict[str, str]:
        readers = [threading.Thread(target=read, args=(one,), daemon=True) for one in texts]
        for reader in readers:
            reader.start()
        end = time.monotonic() + _READ_SECONDS
        for reader in readers:
            reader.join(max(end - time.monotonic(), 0))
        return dict(texts)

    try:
        return ctypes_nvml.call_isolated(read_all, _READ_SECONDS + _SLACK_SECONDS)
    except ctypes_nvml.NvmlError:
        return texts
