"""NVML behind a process boundary, where it can hang or crash alone.

    for gpu in ctypes_nvml.inventory(deadline=10):
        print(gpu["index"], gpu["uuid"])

The names in `__all__` are public. The submodules are internal.
"""

import random
import time
from collections.abc import Callable
from functools import partial

from ctypes_nvml import plain_queries, queries
from ctypes_nvml.errors import NvmlError
from ctypes_nvml.isolation import call as call_isolated
from ctypes_nvml.queries import GpuInfo, MigInfo

__all__ = [
    "PROCESS_NAME",
    "GpuInfo",
    "MigInfo",
    "NvmlError",
    "call_isolated",
    "cuda_inventory",
    "cuda_version",
    "driver_version",
    "inventory",
    "plain_inventory",
]

# What `ps` calls a child that has NVML loaded.
PROCESS_NAME = "gpuhook-nvml"
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 2.0


def inventory(
    library: str = "libnvidia-ml.so.1",
    *,
    deadline: float = 10,
    attempts: int = 5,
    user: tuple[int, int] | None = None,
    before_retry: Callable[[NvmlError], None] | None = None,
    watch: Callable[[], None] | None = None,
    on_progress: Callable[[], None] | None = None,
) -> list[GpuInfo]:
    """Every GPU, in NVML's order. One that cannot be queried keeps its place, with a `fault`.

    Transient errors and crashes are retried, each time in a new child, for at most `deadline`
    seconds in all. `before_retry` may raise to stop that, and so may `watch`, which is called a
    few times a second while a child is at work. `user` is a uid and gid for the child.
    `on_progress` is called whenever the child has got further, as to another GPU.
    """
    end = time.monotonic() + deadline
    pause = _FIRST_PAUSE_SECONDS
    while True:
        attempts -= 1
        try:
            query = partial(queries.gpus, library, tolerant=attempts < 1)
            return call_isolated(
                query,
                end - time.monotonic(),
                user,
                name=PROCESS_NAME,
                watch=watch,
                on_progress=on_progress,
            )
        except NvmlError as error:
            if not error.transient or attempts < 1 or time.monotonic() + pause >= end:
                raise
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
            if before_retry:
                before_retry(error)


def cuda_version(library: str = "libcuda.so.1", *, deadline: float = 10) -> str:
    """The highest CUDA version that this libcuda supports, as "12.4". It needs no GPU."""
    return call_isolated(lambda: queries.cuda_version(library), deadline)


def plain_inventory(library: str = "libnvidia-ml.so.1", *, deadline: float = 10) -> list[GpuInfo]:
    """For an NVML that knows only part of a GPU, as a Jetson's does. It is asked once."""
    return call_isolated(lambda: plain_queries.by_nvml(library), deadline, name=PROCESS_NAME)


def cuda_inventory(library: str = "libcuda.so.1", *, deadline: float = 10) -> list[GpuInfo]:
    """The GPUs in CUDA's order. An integrated one has no `bus_id`."""
    return call_isolated(lambda: plain_queries.by_cuda(library), deadline, name=PROCESS_NAME)


def driver_version(library: str = "libnvidia-ml.so.1", *, deadline: float = 10) -> str:
    return call_isolated(lambda: plain_queries.driver_version(library), deadline, name=PROCESS_NAME)
