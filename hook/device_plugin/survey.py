"""The child's work: everything that may ask NVML, take long or need much memory."""

import os
import re

from hook import cdi, files, paths
from hook.cdi import specs
from hook.cdi.refresh import EVERYTHING, refresh
from hook.config import Config
from hook.device_plugin import engine, settings
from hook.device_plugin.facts import Place, Survey
from hook.driver import kernel, modprobe, platforms, ready_driver, state, status
from hook.driver.gpus import cache
from hook.driver.gpus.inventory import Gpu
from hook.errors import GpuhookError, describe

_NEED = EVERYTHING.replace(may_wake=False)
_SEEN = "device-plugin-surveyed"


def take(config: Config, config_path: str) -> Survey:
    if config.fault:
        return Survey(describe(config.fault))
    _load_once_per_boot(config)
    errors = []
    try:
        if pending := refresh(config, config_path, _NEED).pending:
            errors.append(pending)
    except (GpuhookError, OSError) as error:
        errors.append(f"the store and the CDI spec were not refreshed: {describe(error)}")
    if (seen := status.observe(config)).name != state.READY:
        return Survey(seen.message, errors=errors)
    try:
        # Loading the module would undo the work of whoever has just unloaded it.
        passive = config.replace(load_kmods=False, wait_seconds=0)
        found = cache.read() or ready_driver(passive, (), _NEED).inventory
    except GpuhookError as error:
        return Survey(error.message, errors=errors)
    return Survey(
        gpus=[*map(_with_mig_mode, found.gpus)],
        nvml_failure=found.reason if found.shortfall() else "",
        places={gpu.bus_id: place_of(gpu) for gpu in found.gpus if gpu.bus_id},
        cdi_names=_cdi_names(),
        unusable_strategies=_unusable_strategies(config),
        errors=errors,
    )


def _load_once_per_boot(config: Config) -> None:
    """Some hosts load the module on first use, which never comes while no GPU is offered."""
    if os.path.exists(f"{paths.run_dir()}/{_SEEN}"):
        return
    was_loaded = any(name.startswith("gpus-") for name in files.list_directory(paths.run_dir()))
    if not was_loaded and platforms.observe(config, read_only=True).loadable == "nvidia":
        modprobe.load("nvidia")
    paths.remember(_SEEN, b"")


def place_of(gpu: Gpu, devices: str = kernel.PCI_DEVICES) -> Place:
    """Neither the link nor `numa_node` wakes a GPU."""
    node = files.read_text(f"{devices}/{gpu.bus_id}/numa_node").strip()
    above = os.path.dirname(os.path.realpath(f"{devices}/{gpu.bus_id}"))
    bridges = re.findall(r"/((?:pci)?[0-9a-f]{4,}:[0-9a-f:.]+)", above)
    return Place(int(node) if node.isdecimal() else None, bridges, gpu.nvlinks)


def _with_mig_mode(gpu: Gpu) -> Gpu:
    """An answer from procfs may be older than the GPU's instances."""
    if gpu.mig_mode is None and gpu.minor is not None and kernel.mig_instances(gpu.minor):
        return gpu.replace(mig_mode=True)
    return gpu


def _cdi_names() -> list[str]:
    listing = specs.survey(cdi.SPEC_DIRECTORIES)
    return [
        name
        for name, path in listing.devices.items()
        if name.startswith(f"{settings.VENDOR}/")
        # A spec that names a file which is gone resolves, and then fails the start.
        and not any(problem.startswith(f"{path} names ") for problem in listing.problems)
    ]


def _unusable_strategies(config: Config) -> dict[str, str]:
    reasons = {}
    if problem := engine.cdi_problem():
        reasons = dict.fromkeys((settings.CRI, settings.ANNOTATIONS), problem)
    if not config.accept_envvar_unprivileged:
        reasons[settings.ENVVAR] = (
            "accept-nvidia-visible-devices-envvar-when-unprivileged is false; "
            "set it to true, or choose another device list strategy"
        )
    if not config.accept_volume_mounts:
        reasons[settings.MOUNTS] = (
            "accept-nvidia-visible-devices-as-volume-mounts is false; "
            "set it to true, or choose another device list strategy"
        )
    return reasons
