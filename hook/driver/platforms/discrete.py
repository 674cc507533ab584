"""The ordinary driver: the nvidia module, and libraries that have its version in their names."""

from __future__ import annotations

import os

from hook import paths
from hook.driver import gate, kernel, module_nodes, store
from hook.driver.gpus import cache
from hook.driver.state import ABSENT, LOADING, MISMATCHED, READY, UNLOADING, State
from hook.driver.store import manifest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.config import Config
    from hook.driver.gpus.inventory import Inventory, Need
    from hook.driver.store.manifest import DriverFiles, Stamps

NAME, TITLE = "discrete", "an ordinary host"
devices = module_nodes.devices


def version(_config: Config) -> str:
    return kernel.module_version() if kernel.init_state() == "live" else ""


def search(config: Config, version: str) -> tuple[DriverFiles, Stamps]:
    from hook.driver.store import versioned

    return versioned.search(config, version)


def observe(config: Config, capabilities: Sequence[str], read_only: bool) -> State:
    """It takes no NVML call, and holds no module."""
    module, version = kernel.init_state(), kernel.module_version()
    if module == "going" or gate.is_changing():
        remedy = "start the container when the new one is loaded"
        return State(UNLOADING, "the driver is being unloaded", remedy, version, None, True)
    if module == "coming" or (module and not version):
        remedy = "see `dmesg` if it stays so"
        return State(LOADING, "the nvidia module is still loading", remedy, version, None, True)
    if not module:
        return _absent(config)
    driver_files = store.find(config, version, read_only, search)
    if driver_files is None:
        return _without_libraries(config, version)
    if (
        "compute" in capabilities
        and driver_files.root != "/"
        and not driver_files.source_of("libcuda")
    ):
        return _unfilled(version, driver_files.root, f" (it has no libcuda.so.{version})")
    if "compute" in capabilities and "nvidia-uvm" not in kernel.majors():
        return _without_uvm(config, driver_files)
    return State(READY, f"driver {version} is ready", "", version, driver_files)


def gpus(
    config: Config, driver_files: DriverFiles, need: Need, read_only: bool, deadline: float
) -> Inventory | None:
    found = cache.read(need.migs)
    if read_only and found is None:
        from hook.driver.gpus import survey

        found = survey.ask(config, driver_files, config.nvml_deadline_seconds)
    elif not read_only and (found is None or _is_lacking(found, need)):
        from hook.driver.gpus import query

        found = query.obtain(config, driver_files, need, found, deadline)
    if found is not None and need.is_whole_host():
        from hook.driver.gpus import whole_host

        found = whole_host.require(found)
    return found


def _is_lacking(found: Inventory, need: Need) -> bool:
    if found.tells(need) and not found.is_due(need):
        return False
    return need.may_wake or not any(kernel.is_asleep(gpu.bus_id) for gpu in found.gpus)


def _container_root(config: Config) -> str:
    """The driver root that a driver container fills, if this host has one."""
    root = manifest.roots(config)[-1]
    return root if root != "/" and (config.root or os.path.isdir(root)) else ""


def _may_load(config: Config) -> bool:
    return config.load_kmods and not paths.is_rootless()


def _absent(config: Config) -> State:
    from hook.driver.store.search import installed_versions

    cause = "there is no NVIDIA driver: the nvidia module is not loaded"
    installed = [] if config.root not in ("", "/") else installed_versions("/", config)
    root = _container_root(config)
    if gate.is_expected() or (root and not installed):
        remedy = f"check the driver container, which should fill {root}" if root else "load it"
        return State(ABSENT, cause, remedy, is_transient=True)
    if installed:
        remedy = f"{installed[-1]} is installed, so run `modprobe nvidia` and see `dmesg`"
        return State(ABSENT, cause, remedy, loadable="nvidia" * _may_load(config))
    return State(ABSENT, cause, "install the driver, or ask for no GPU")


def _without_libraries(config: Config, version: str) -> State:
    from hook.driver.store.search import installed_versions

    found = {root: installed_versions(root, config) for root in manifest.roots(config)}
    root = _container_root(config)
    others = sorted({other for versions in found.values() for other in versions} - {version})
    if (root and not found[root]) or gate.is_expected():
        detail = f" (the libraries found are {', '.join(others)})" if others else ""
        return _unfilled(version, root or manifest.roots(config)[-1], detail)
    if others:
        cause = (
            f"driver/library version mismatch: the loaded module is {version}, but the libraries "
            f"are {', '.join(others)}"
        )
        remedy = f"run `gpuhook driver reload` or reboot, or reinstall {version}"
    else:
        root = config.root or "/"
        cause = f"module {version} is loaded, but libnvidia-ml.so.{version} is missing under {root}"
        remedy = "install the driver's libraries, or set `root` to where they are"
    return State(MISMATCHED, cause, remedy, version)


def _unfilled(version: str, root: str, detail: str) -> State:
    cause = f"module {version} is loaded, but the driver root {root} is not filled yet{detail}"
    remedy = "check the driver container, or reboot if there is none"
    return State(LOADING, cause, remedy, version, None, True)


def _without_uvm(config: Config, driver_files: DriverFiles) -> State:
    """Many hosts load nvidia-uvm only when the first CUDA program asks, which no container can."""
    on_host = driver_files.root == "/"
    return State(
        LOADING,
        "the nvidia-uvm module, which CUDA needs, is not loaded",
        "run `modprobe nvidia-uvm`",
        driver_files.version,
        is_transient=not on_host or kernel.init_state("nvidia_uvm") == "coming",
        loadable="nvidia-uvm" * (on_host and _may_load(config)),
    )
