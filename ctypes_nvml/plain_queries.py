"""The few questions that a Jetson and WSL2 can answer. They run in the child only."""

import ctypes
import uuid
from collections.abc import Callable
from typing import Any

import pynvml

from ctypes_nvml import queries
from ctypes_nvml.errors import GPU_IS_LOST, NvmlError
from ctypes_nvml.queries import GpuInfo

# Of CUdevice_attribute.
_INTEGRATED, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 18, 75, 76


def driver_version(library: str) -> str:
    with queries.initialised(library):
        version: str = pynvml.nvmlSystemGetDriverVersion()
    return version


def by_nvml(library: str) -> list[GpuInfo]:
    with queries.initialised(library):
        return [_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]


def _gpu(index: int) -> GpuInfo:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    except pynvml.NVMLError as error:
        if error.value != GPU_IS_LOST:
            raise
        return GpuInfo(index=index, is_lost=True, fault=f"is lost (NVML: {queries.explain(error)})")

    def ask(query: Callable[[Any], Any]) -> Any:
        """These NVMLs say in many ways that they cannot tell."""
        try:
            return query(handle)
        except pynvml.NVMLError:
            return None

    pci, minor = ask(pynvml.nvmlDeviceGetPciInfo), ask(pynvml.nvmlDeviceGetMinorNumber)
    gpu = GpuInfo(
        index=index,
        uuid=ask(pynvml.nvmlDeviceGetUUID) or "",
        bus_id=queries.bus_id(pci.busId) if pci else "",
        model=ask(pynvml.nvmlDeviceGetName) or "",
        brand=queries.brand(ask(pynvml.nvmlDeviceGetBrand)),
        architecture=".".join(map(str, ask(pynvml.nvmlDeviceGetCudaComputeCapability) or ())),
    )
    if minor is not None:
        gpu["minor"] = minor
    return gpu


def by_cuda(library: str) -> list[GpuInfo]:
    cuda = ctypes.CDLL(library)

    def call(name: str, *arguments: object) -> None:
        if status := getattr(cuda, name)(*arguments):
            raise NvmlError(f"{name} returned {status}")

    def number(name: str, *arguments: int) -> int:
        value = ctypes.c_int()
        call(name, ctypes.byref(value), *arguments)
        return value.value

    def text(name: str, device: int) -> str:
        buffer = ctypes.create_string_buffer(256)
        call(name, buffer, len(buffer), device)
        return buffer.value.decode(errors="replace")

    call("cuInit", 0)
    found = []
    for index in range(number("cuDeviceGetCount")):
        device, identity = number("cuDeviceGet", index), ctypes.create_string_buffer(16)
        call("cuDeviceGetUuid", identity, device)
        is_integrated, *capability = (
            number("cuDeviceGetAttribute", attribute, device)
            for attribute in (_INTEGRATED, _CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        )
        found.append(
            GpuInfo(
                index=index,
                uuid=f"GPU-{uuid.UUID(bytes=identity.raw)}",
                bus_id="" if is_integrated else queries.bus_id(text("cuDeviceGetPCIBusId", device)),
                model=text("cuDeviceGetName", device),
                architecture=".".join(map(str, capability)),
            )
        )
    return found
