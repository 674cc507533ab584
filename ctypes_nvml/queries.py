"""The calls into NVIDIA's libraries. They run in the child only."""

import ctypes
from collections.abc import Callable
from typing import Any, TypedDict

# Here, and not in the child, which may have given up the right to read it.
import pynvml

from ctypes_nvml.errors import GPU_IS_LOST, TRANSIENT_CODES, NvmlError

# In the order of nvmlBrandType_t, spelled as NVIDIA_REQUIRE_* conditions spell them.
_BRANDS = (
    *("Unknown", "Quadro", "Tesla", "NVS", "GRID", "GeForce", "TITAN", "VApps", "VPC", "VCS"),
    *("VWS", "CloudGaming", "QuadroRTX", "NvidiaRTX", "Nvidia", "GeForceRTX", "TitanRTX"),
)
# Not supported, no permission, not found, function not found.
_ABSENT_CODES = frozenset({3, 4, 6, 13})


class MigInfo(TypedDict):
    index: int
    uuid: str
    gpu_instance: int
    compute_instance: int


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


def cuda_version(library: str) -> str:
    version = ctypes.c_int()
    if status := ctypes.CDLL(library).cuDriverGetVersion(ctypes.byref(version)):
        raise NvmlError(f"cuDriverGetVersion returned {status}")
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def gpus(library: str, tolerant: bool) -> list[GpuInfo]:
    """With `tolerant`, even a transient error of one GPU is that GPU's fault alone."""
    pynvml.nvmlLib = ctypes.CDLL(library)
    try:
        # There is no nvmlShutdown: it can be as slow as this, and exiting frees the same.
        pynvml.nvmlInit()
        return [_gpu(index, tolerant) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        raise NvmlError(_explain(error), error.value) from None


def _gpu(index: int, tolerant: bool) -> GpuInfo:
    gpu = GpuInfo(index=index)
    try:
        _describe(pynvml.nvmlDeviceGetHandleByIndex(index), gpu)
    except pynvml.NVMLError as error:
        if error.value in TRANSIENT_CODES and not tolerant:
            raise
        gpu["is_lost"] = error.value == GPU_IS_LOST
        state = "is lost" if gpu["is_lost"] else "does not answer"
        gpu["fault"] = f"{state} (NVML: {_explain(error)})"
    return gpu


def _describe(handle: Any, gpu: GpuInfo) -> None:
    domain, _, address = pynvml.nvmlDeviceGetPciInfo(handle).busId.lower().partition(":")
    gpu["bus_id"] = f"{int(domain, 16):04x}:{address}"
    gpu["uuid"] = pynvml.nvmlDeviceGetUUID(handle)
    gpu["minor"] = pynvml.nvmlDeviceGetMinorNumber(handle)
    gpu["model"] = _optional(pynvml.nvmlDeviceGetName, handle) or ""
    brand = _optional(pynvml.nvmlDeviceGetBrand, handle) or 0
    gpu["brand"] = _BRANDS[brand if brand < len(_BRANDS) else 0]
    capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    gpu["architecture"] = ".".join(map(str, capability or ()))
    persistence = _optional(pynvml.nvmlDeviceGetPersistenceMode, handle)
    gpu["persistence"] = None if persistence is None else bool(persistence)
    mig_mode = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    gpu["mig_mode"] = None if mig_mode is None else bool(mig_mode[0])
    gpu["migs"] = _mig_devices(handle) if gpu["mig_mode"] else []


def _mig_devices(parent: Any) -> list[MigInfo]:
    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(parent))
    return [
        MigInfo(
            index=index,
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            gpu_instance=pynvml.nvmlDeviceGetGpuInstanceId(handle),
            compute_instance=pynvml.nvmlDeviceGetComputeInstanceId(handle),
        )
        for index in slots
        if (handle := _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, parent, index))
    ]


def _optional(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _ABSENT_CODES:
            return None
        raise


def _explain(error: Any) -> str:
    # str(error) would call into a library that may not have initialised.
    name = type(error)._errcode_to_string.get(error.value, "error")
    return f"{name}, code {error.value}"
