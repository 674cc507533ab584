"""The checks that take the place of the module's on a Jetson and under WSL2."""

import os
from collections.abc import Iterator

from hook.config import Config
from hook.doctor.findings import OK, PROBLEM, UNKNOWN, WARNING, Finding
from hook.driver import platforms
from hook.driver.facts import Driver, Wanted
from hook.driver.gpus.inventory import Need
from hook.driver.platforms import csv_lists, tegra, wsl
from hook.errors import ConfigError, GpuhookError

# Each of NVML and libcuda has this much of the time.
_SHARE = 0.4


def check_state(config: Config) -> Iterator[Finding]:
    try:
        seen = platforms.observe(config, read_only=True)
    except GpuhookError as error:
        yield Finding("driver", PROBLEM, error.cause, error.remedy)
        return
    if not seen.files:
        yield Finding("driver", PROBLEM, f"{seen.name}: {seen.cause}", seen.remedy)
    elif not seen.files.cuda:
        libcuda = seen.files.source_of("libcuda")
        yield Finding("driver", PROBLEM, f"{libcuda} does not load", f"ldd {libcuda}")
    elif not seen.files.is_installed:
        message = f"{seen.version} runs on retained libraries, since others have been installed"
        yield Finding("driver", WARNING, message, "`reboot`, when it suits")
    else:
        yield Finding("driver", OK, f"{seen.cause}, with CUDA {seen.files.cuda}")


def check_lists(config: Config) -> Iterator[Finding]:
    """A path that is missing is no fault: one list serves several boards."""
    for path in csv_lists.paths(config) if platforms.current(config).NAME == tegra.NAME else ():
        try:
            entries, bad = csv_lists.read(path)
        except ConfigError as error:
            yield Finding("lists", PROBLEM, error.cause, error.remedy)
            continue
        if bad:
            numbers = ", ".join(map(str, bad[:5])) + ", ..." * (len(bad) > 5)
            remedy = f"write each as KIND, PATH, with a KIND of {', '.join(csv_lists.KINDS)}"
            yield Finding("lists", WARNING, f"these lines of {path} are skipped: {numbers}", remedy)
        else:
            yield Finding("lists", OK, f"{os.path.basename(path)} has {len(entries)} entries")


def check_gpus(config: Config, seconds: float) -> Iterator[Finding]:
    """A new answer goes on file."""
    platform, quick = (
        platforms.current(config),
        config.replace(nvml_deadline_seconds=seconds * _SHARE),
    )
    try:
        driver_files = platform.observe(config, (), False).files
    except GpuhookError:
        driver_files = None
    if not driver_files or not (
        found := platform.gpus(quick, driver_files, Need(is_fresh=True), False, 0)
    ):
        yield Finding("nvml", UNKNOWN, "it is not asked until the driver is ready")
        return
    faults = [f"{gpu.label()} {gpu.fault}" for gpu in found.gpus if gpu.fault]
    remedy = (
        "`wsl --shutdown` in Windows" if platform.NAME == wsl.NAME else "see `dmesg`, or `reboot`"
    )
    for fault in filter(None, (found.shortfall(), *faults)):
        yield Finding("gpus", PROBLEM, fault, remedy)
    if not found.is_degraded():
        yield Finding("gpus", OK, f"{len(found.gpus)} found by {found.source}, with no fault")
    if found.reason and not found.shortfall():
        yield Finding("nvml", WARNING, found.reason, remedy)
    each_gpu = platform.devices(config, Driver(driver_files, found), Wanted(found.gpus)).gpus
    paths = {node.path for own in each_gpu.values() for node in (own.node, *own.others)}
    for module in {own.lacking_module for own in each_gpu.values()} - {""}:
        yield Finding("nodes", PROBLEM, f"{module} is not loaded", f"modprobe {module}")
    if len(each_gpu) > len(paths):
        message = f"{', '.join(paths)} serves every GPU, so a container that gets one can use all"
        yield Finding("nodes", WARNING, message, "set CUDA_VISIBLE_DEVICES to guide its programs")
    else:
        yield Finding("nodes", OK, f"{len(paths)} found")
