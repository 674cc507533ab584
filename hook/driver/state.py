"""The driver's named state. Looking at it takes no NVML call and holds no module."""

from __future__ import annotations

import os
import time

from hook import files, places
from hook.driver import kernel, store
from hook.driver.store import Libraries
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.config import Config

READY = "ready"
LOADING = "loading"
UNLOADING = "unloading"
ABSENT = "absent"
MISMATCHED = "mismatched"
# Ready, but with a faulty GPU or without NVML. Only the inventory can tell.
DEGRADED = "degraded"

# Whoever unloads the driver holds this lock, and new GPU starts wait meanwhile.
CHANGE_LOCK = f"{places.SYSTEM_RUN_DIR}/driver-change.lock"
# Touched when a driver is about to be installed, so that starts wait for it.
EXPECTED_MARK = f"{places.SYSTEM_RUN_DIR}/driver-expected"
EXPECTED_FOR_SECONDS = 1800
_PLATFORMS = {"WSL2": ("/dev/dxg",), "Tegra": ("/etc/nv_tegra_release", "/dev/nvhost-ctrl")}


class State(Record):
    name: str
    message: str
    # Of the loaded module.
    version: str = ""
    libraries: Libraries | None = None
    # Whether waiting may help.
    is_transient: bool = False
    # The module that we may load to help.
    loadable: str = ""


def observe(config: Config, capabilities: Sequence[str] = ()) -> State:
    """This stocks the store when it must, unless `places.change_nothing` was called."""
    for platform, signs in _PLATFORMS.items():
        if any(map(os.path.exists, signs)):
            return State(ABSENT, f"gpuhook does not support {platform}; use NVIDIA's toolkit here")
    module, version = kernel.init_state(), kernel.module_version()
    if module == "going" or is_changing():
        advice = "start the container when the new one is loaded"
        return State(UNLOADING, f"the driver is being unloaded; {advice}", version, None, True)
    if module == "coming" or (module and not version):
        advice = "see `dmesg` if it stays so"
        return State(LOADING, f"the nvidia module is still loading; {advice}", version, None, True)
    if not module:
        return _absent(config)
    libraries = store.find(config, version)
    if libraries is None:
        return _without_libraries(config, version)
    if "compute" in capabilities and libraries.root != "/" and not libraries.source_of("libcuda"):
        return _unfilled(version, libraries.root, f" (it has no libcuda.so.{version})")
    if "compute" in capabilities and "nvidia-uvm" not in kernel.majors():
        return _without_uvm(config, libraries)
    return State(READY, f"driver {version} is ready", version, libraries)


def is_changing() -> bool:
    try:
        fd = files.Descriptor(os.open(CHANGE_LOCK, os.O_RDONLY))
    except OSError:
        return False
    import fcntl

    with fd:
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _is_expected() -> bool:
    try:
        return abs(time.time() - os.stat(EXPECTED_MARK).st_mtime) < EXPECTED_FOR_SECONDS
    except OSError:
        return False


def expect_no_longer() -> None:
    """For when a start has found the driver: its next absence is no cause to wait."""
    if not is_changing() and kernel.init_state() == "live":
        files.remove(EXPECTED_MARK)


def _container_root(config: Config) -> str:
    """The driver root that a driver container fills, if this host has one."""
    root = store.roots(config)[-1]
    return root if root != "/" and (config.root or os.path.isdir(root)) else ""


def _may_load(config: Config) -> bool:
    return config.load_kmods and not places.is_rootless()


def _absent(config: Config) -> State:
    from hook.driver import discovery

    problem = "there is no NVIDIA driver: the nvidia module is not loaded"
    installed = [] if config.root not in ("", "/") else discovery.installed_versions("/", config)
    root = _container_root(config)
    if _is_expected() or (root and not installed):
        advice = f"check the driver container, which should fill {root}" if root else "load it"
        return State(ABSENT, f"{problem}; {advice}", is_transient=True)
    if installed:
        advice = f"{installed[-1]} is installed, so run `modprobe nvidia` and see `dmesg`"
        return State(ABSENT, f"{problem}; {advice}", loadable="nvidia" * _may_load(config))
    return State(ABSENT, f"{problem}; install the driver, or ask for no GPU")


def _without_libraries(config: Config, version: str) -> State:
    from hook.driver import discovery

    found = {root: discovery.installed_versions(root, config) for root in store.roots(config)}
    root = _container_root(config)
    others = sorted({other for versions in found.values() for other in versions} - {version})
    if (root and not found[root]) or _is_expected():
        detail = f" (the libraries found are {', '.join(others)})" if others else ""
        return _unfilled(version, root or store.roots(config)[-1], detail)
    if others:
        message = (
            f"driver/library version mismatch: the loaded module is {version}, but the libraries "
            f"are {', '.join(others)}; reboot or reload the module, or reinstall {version}"
        )
    else:
        message = (
            f"module {version} is loaded, but libnvidia-ml.so.{version} is missing under "
            f"{config.root or '/'}; install the driver's libraries, or set `root` to where they are"
        )
    return State(MISMATCHED, message, version)


def _unfilled(version: str, root: str, detail: str) -> State:
    problem = f"module {version} is loaded, but the driver root {root} is not filled yet{detail}"
    advice = "check the driver container, or reboot if there is none"
    return State(LOADING, f"{problem}; {advice}", version, None, True)


def _without_uvm(config: Config, libraries: Libraries) -> State:
    """Many hosts load nvidia-uvm only when the first CUDA program asks, which no container can."""
    on_host = libraries.root == "/"
    return State(
        LOADING,
        "the nvidia-uvm module, which CUDA needs, is not loaded; run `modprobe nvidia-uvm`",
        libraries.version,
        is_transient=not on_host or kernel.init_state("nvidia_uvm") == "coming",
        loadable="nvidia-uvm" * (on_host and _may_load(config)),
    )
