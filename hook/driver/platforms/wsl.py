"""WSL2. Windows has the driver, and one node leads to every GPU."""

import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import ctypes_nvml
from hook import files, jsonio, paths
from hook.config import Config
from hook.driver import kernel, store
from hook.driver.facts import Devices, Driver, GpuNodes, Wanted
from hook.driver.gpus import cache, inventory, plain_survey
from hook.driver.gpus.inventory import Gpu, Inventory, Need
from hook.driver.nodes import HostNodes
from hook.driver.platforms import dxcore
from hook.driver.state import ABSENT, READY, State
from hook.driver.store import build, mirror
from hook.driver.store.manifest import DriverFile, DriverFiles, Stamps
from hook.errors import UnavailableError
from hook.image.confined import Root

NAME, TITLE = "wsl", "WSL2"
NODE = "/dev/dxg"
DXCORE = "/usr/lib/wsl/lib/libdxcore.so"
_VERSION_FILE, _FORMAT = "wsl-version.json", 1
_RESTART = "run `wsl --update` and `wsl --shutdown` in Windows"
# One command asks several times, and a dxcore that hangs should cost it one wait.
_ANSWER_SECONDS = 2


class _Last:
    answer: dict[str, str] | UnavailableError
    given_at = -math.inf


def _adapters(config: Config) -> dict[str, str]:
    """Asked at each start: a new Windows driver has a new store, and the old ones stay."""
    if time.monotonic() > _Last.given_at + _ANSWER_SECONDS:
        query = partial(dxcore.driver_stores, DXCORE)
        try:
            _Last.answer = ctypes_nvml.call_isolated(query, config.nvml_deadline_seconds)
        except ctypes_nvml.NvmlError as error:
            _Last.answer = UnavailableError(f"{DXCORE} failed: {error}", _RESTART)
        _Last.given_at = time.monotonic()
    if isinstance(_Last.answer, UnavailableError):
        raise _Last.answer
    return _Last.answer


def _driver_store(config: Config) -> str:
    for path in _adapters(config).values():
        if path.startswith("/") and os.path.exists(f"{path}/libcuda.so.1.1"):
            return os.path.normpath(path)
    raise UnavailableError(
        "Windows has no NVIDIA driver with CUDA for any of its GPUs",
        "install one in Windows, and none in Linux",
    )


def version(config: Config) -> str:
    try:
        return _version_in(_driver_store(config), config, read_only=True)
    except UnavailableError:
        return ""


def _version_in(path: str, config: Config, read_only: bool) -> str:
    """As NVML tells it, once for each set of adapters. Meanwhile, the store's name will do."""
    adapters, now = _adapters(config), inventory.now()
    for directory in (paths.SYSTEM_RUN_DIR, paths.run_dir()):
        known = files.read_document(f"{directory}/{_VERSION_FILE}", _FORMAT) or {}
        if known.get("adapters") == adapters and now < (known.get("until") or math.inf):
            return str(known.get("version"))
    told = ""
    with suppress(ctypes_nvml.NvmlError):
        library = f"{path}/libnvidia-ml.so.1"
        told = ctypes_nvml.driver_version(library, deadline=config.nvml_deadline_seconds)
    found = told if kernel.is_version(told) else os.path.basename(path)
    if not read_only:
        cache.forget()  # The GPUs may be others too.
        until = None if found == told else now + inventory.RETRY_SECONDS
        document = {"format": _FORMAT, "adapters": adapters, "version": found, "until": until}
        paths.remember(_VERSION_FILE, jsonio.dumps(document))
    return found


def observe(config: Config, _capabilities: Sequence[str], read_only: bool) -> State:
    try:
        path = _driver_store(config)
    except UnavailableError as error:
        return State(ABSENT, error.cause, error.remedy)
    current = _version_in(path, config, read_only)
    found = store.find(config, current, read_only, search)
    if found and os.path.dirname(found.source_of("libcuda")) != os.path.realpath(path):
        # The same version, installed again.
        preview = build.preview(config, current, search)
        found = preview if read_only else build.restock(config, current, search, force=True)
    if not found:
        return State(ABSENT, f"the libcuda in {path} cannot be loaded", _RESTART, current)
    return State(READY, f"the Windows driver {current} is ready", "", current, found)


def search(config: Config, current: str) -> tuple[DriverFiles, Stamps]:
    path = _driver_store(config)
    with Root("/") as root:
        found = mirror.Mirror(root, config.ldcache)
        found.watch(path)
        found.add(DXCORE)
        found.add(f"{path}/nvidia-smi", also=["/usr/bin/nvidia-smi"])
        for name in root.names(path):
            if ".so" in name or name.endswith((".bin", ".dll")):
                found.add(f"{path}/{name}")
        placed = [*map(_with_customary_places, found.files())]
    listed = DriverFiles(current, "/", "", placed, "", False, True, is_keepable=False)
    return listed if listed.source_of("libcuda") else listed.replace(files=()), found.stamps


def _with_customary_places(file: DriverFile) -> DriverFile:
    """For a linker, and for programs that hard-code them."""
    names = [name for name in file.names if name.startswith(("libcuda.", "libnvidia-ml."))]
    return file.replace(places=[*file.places, *(f"{{lib}}/{name}" for name in names)])


def gpus(
    config: Config, driver_files: DriverFiles, need: Need, read_only: bool, _end: float
) -> Inventory:
    def without_minors(told: Sequence[Gpu]) -> list[Gpu]:
        return [gpu.replace(minor=None) for gpu in told]

    return plain_survey.obtain(config, driver_files, need, read_only, without_minors)


def devices(config: Config, driver: Driver, _wanted: Wanted) -> Devices:
    if not (nodes := HostNodes(config, "/").existing(NODE)):
        raise UnavailableError(f"{NODE} is not a character device", _RESTART)
    each_gpu = {gpu.key(): GpuNodes(nodes[0]) for gpu in driver.inventory.gpus}
    return Devices(gpus=each_gpu, has_masks=False, compat_dir="")
