"""The calls into NVIDIA's libraries. They run in the child only."""

import ctypes
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypedDict

# Here, and not in the child, which may have given up the right to read it.
import pynvml

from ctypes_nvml.errors import GPU_IS_LOST, TRANSIENT_CODES, NvmlError
from ctypes_nvml.isolation import report_progress

# In the order of nvmlBrandType_t, spelled as NVIDIA_REQUIRE_* conditions spell them.
_BRANDS = (
    *("Unknown", "Quadro", "Tesla", "NVS", "GRID", "GeForce", "TITAN", "VApps", "VPC", "VCS"),
    *("VWS", "CloudGaming", "QuadroRTX", "NvidiaRTX", "Nvidia", "GeForceRTX", "TitanRTX"),
)
# Invalid argument (as for an empty slot), not supported, no permission, not found, no function.
_ABSENT_CODES = frozenset({2, 3, 4, 6, 13})
_RECOVERY_FIELD = 230
# By NVML_GPU_RECOVERY_ACTION_*. After the others it still works.
_RECOVERIES = {1: "a reset", 2: "a reboot", 6: "a reset", 7: "a reboot"}
# By NVML_GPU_INSTANCE_PROFILE_*, what ends the profile's name.
_PROFILE_ENDINGS = {
    **dict.fromkeys((0x7, 0x8), "+me"),
    **dict.fromkeys((0xA, 0xB, 0xC, 0x11), "+gfx"),
    **dict.fromkeys((0xD, 0xE), "-me"),
    **dict.fromkeys((0xF, 0x10), "+me.all"),
}


class MigInfo(TypedDict):
    index: int
    uuid: str
    gpu_instance: int
    compute_instance: int
    profile: str


class GpuInfo(TypedDict, total=False):
    """With a `fault`, only `index` and `is_lost` are sure to be there."""

    index: int
    fault: str
    is_lost: bool
    minor: int
    uuid: str
    bus_id: str
    model: str
    brand: str
    architecture: str
    persistence: bool | None
    mig_mode: bool | None
    migs: list[MigInfo]
    # How many active links lead to each peer, by its PCI address or "switch".
    nvlinks: dict[str, int]
    # Those that were not corrected, since the last reset.
    ecc_errors: int | None


def cuda_version(library: str) -> str:
    version = ctypes.c_int()
    if status := ctypes.CDLL(library).cuDriverGetVersion(ctypes.byref(version)):
        raise NvmlError(f"cuDriverGetVersion returned {status}")
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def gpus(library: str, tolerant: bool) -> list[GpuInfo]:
    """With `tolerant`, even a transient error of one GPU is that GPU's fault alone."""
    with initialised(library):
        return [_gpu(index, tolerant) for index in range(pynvml.nvmlDeviceGetCount())]


@contextmanager
def initialised(library: str) -> Iterator[None]:
    pynvml.nvmlLib = ctypes.CDLL(library)
    try:
        # There is no nvmlShutdown: it can be as slow as this, and exiting frees the same.
        pynvml.nvmlInit()
        yield
    except pynvml.NVMLError as error:
        raise NvmlError(explain(error), error.value) from None


def _gpu(index: int, tolerant: bool) -> GpuInfo:
    gpu = GpuInfo(index=index)
    report_progress()
    try:
        _describe(pynvml.nvmlDeviceGetHandleByIndex(index), gpu)
    except pynvml.NVMLError as error:
        if error.value in TRANSIENT_CODES and not tolerant:
            raise
        gpu["is_lost"] = error.value == GPU_IS_LOST
        state = "is lost" if gpu["is_lost"] else "does not answer"
        gpu["fault"] = f"{state} (NVML: {explain(error)})"
    return gpu


def _describe(handle: Any, gpu: GpuInfo) -> None:
    gpu["bus_id"] = bus_id(pynvml.nvmlDeviceGetPciInfo(handle).busId)
    gpu["uuid"] = pynvml.nvmlDeviceGetUUID(handle)
    gpu["minor"] = pynvml.nvmlDeviceGetMinorNumber(handle)
    gpu["model"] = _optional(pynvml.nvmlDeviceGetName, handle) or ""
    gpu["brand"] = brand(_optional(pynvml.nvmlDeviceGetBrand, handle))
    capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    gpu["architecture"] = ".".join(map(str, capability or ()))
    persistence = _optional(pynvml.nvmlDeviceGetPersistenceMode, handle)
    gpu["persistence"] = None if persistence is None else bool(persistence)
    mig_mode = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    gpu["mig_mode"] = None if mig_mode is None else bool(mig_mode[0])
    gpu["migs"] = _mig_devices(handle) if gpu["mig_mode"] else []
    gpu["nvlinks"], gpu["ecc_errors"] = {}, None
    with suppress(pynvml.NVMLError):  # A GPU is of use without either.
        gpu["nvlinks"] = _nvlinks(handle)
        kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        gpu["ecc_errors"] = pynvml.nvmlDeviceGetTotalEccErrors(handle, *kind)
    if recovery := _recovery(handle):
        gpu["fault"], gpu["is_lost"] = f"needs {recovery} (NVML)", False


def _recovery(handle: Any) -> str:
    """From driver 570. A GPU that cannot compute may still answer every other question."""
    try:
        field = pynvml.nvmlDeviceGetFieldValues(handle, [_RECOVERY_FIELD])[0]
    except pynvml.NVMLError:
        return ""
    return "" if field.nvmlReturn else _RECOVERIES.get(field.value.uiVal, "")


def brand(number: int | None) -> str:
    return _BRANDS[number if number and number < len(_BRANDS) else 0]


def bus_id(written: str) -> str:
    domain, _, address = written.lower().partition(":")
    return f"{int(domain, 16):04x}:{address}"


def _nvlinks(handle: Any) -> dict[str, int]:
    peers: Counter[str] = Counter()
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not _optional(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        kind = _optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            peers["switch"] += 1
        elif pci := _optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
            peers[bus_id(pci.busId)] += 1
    return dict(peers)


def _mig_devices(parent: Any) -> list[MigInfo]:
    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(parent))
    return [
        MigInfo(
            index=index,
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            gpu_instance=pynvml.nvmlDeviceGetGpuInstanceId(handle),
            compute_instance=pynvml.nvmlDeviceGetComputeInstanceId(handle),
            profile=_profile(parent, handle),
        )
        for index in slots
        if (handle := _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, parent, index))
    ]


def _profile(parent: Any, handle: Any) -> str:
    """Such as 1g.10gb+me. The device's name may lack the ending, which only root can ask for."""
    name: str = (_optional(pynvml.nvmlDeviceGetName, handle) or "").partition(" MIG ")[2]
    number = pynvml.nvmlDeviceGetGpuInstanceId(handle)
    if instance := _optional(pynvml.nvmlDeviceGetGpuInstanceById, parent, number):
        own = _optional(pynvml.nvmlGpuInstanceGetInfo, instance)
        for profile, ending in _PROFILE_ENDINGS.items() if own else ():
            known = _optional(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, parent, profile, 1)
            if known and known.id == own.profileId:
                return re.split("[+-]", name)[0] + ending
    return name


def _optional(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _ABSENT_CODES:
            return None
        raise


def explain(error: Any) -> str:
    # str(error) would call into a library that may not have initialised.
    name = type(error)._errcode_to_string.get(error.value, "error")
    return f"{name}, code {error.value}"
