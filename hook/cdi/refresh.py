"""Bringing the driver store and the CDI spec up to date with the driver that is loaded."""

import os
from dataclasses import dataclass, field

from hook import cdi, files, paths
from hook.cdi import publish, specs
from hook.config import Config
from hook.driver import kernel, modprobe, platforms, ready_driver, store
from hook.driver.facts import Driver
from hook.driver.gpus import cache, inventory, survey
from hook.driver.gpus.inventory import Need, UnsettledError
from hook.driver.store import build
from hook.errors import DeviceError, UnavailableError
from hook.request import capabilities

EVERYTHING = Need(["all"])


@dataclass
class Refreshed:
    driver: str  # Its state.
    version: str = ""
    store: str = ""
    dropped: list[str] = field(default_factory=list)
    spec_path: str = cdi.SPEC_PATH
    # "written", "unchanged" or "skipped".
    spec: str = "skipped"
    notes: list[str] = field(default_factory=list)
    # Why it should be run again soon, or "".
    pending: str = ""


def refresh(
    config: Config, config_path: str = "", need: Need = EVERYTHING, verifies: bool = False
) -> Refreshed:
    """With no usable driver this only says so, and an existing spec stays: its hook then waits
    for the driver or names the fault, where a missing spec would say "unresolvable device".

    It waits for no driver, and never loads the nvidia module, which someone may have just unloaded.
    """
    given = capabilities.with_implied(config.supported_capabilities, config)
    if kernel.init_state() == "live" and platforms.observe(config, given).loadable == "nvidia-uvm":
        modprobe.load("nvidia-uvm")
    current = platforms.observe(config)
    result = Refreshed(current.name, current.version)
    publish.make_way()
    try:
        if current.files is None:
            raise UnavailableError(current.cause, current.remedy)
        stocked, search = current.files, platforms.current(config).search
        if verifies:
            stocked, result.notes = build.mend(config, stocked, search)
        # What the hook gives by default, and what the shim and CDI give.
        for names in capabilities.with_implied(capabilities.DEFAULT, config), given:
            store.with_view(config, stocked, names, search)
        if stocked.is_stored:
            result.store, result.dropped = stocked.home, build.tidy(config, stocked.version)
        driver = _described(config, config_path, need)
        result.spec, notes = publish.publish(driver, config, config_path)
        result.notes += notes
    except (UnavailableError, DeviceError) as error:
        skipped = "the CDI spec is" if current.files else "the driver store and the CDI spec are"
        result.notes.append(f"{skipped} skipped: {error.message}")
        result.pending = error.message if isinstance(error, UnsettledError) else ""
        return result
    result.notes += specs.survey(cdi.SPEC_DIRECTORIES).problems
    return result


def _described(config: Config, config_path: str, need: Need) -> Driver:
    """Without NVML's answer, the surveyor is told to refresh again once that comes."""
    try:
        driver = ready_driver(config.replace(load_kmods=False), (), need)
    except UnsettledError:
        paths.remember(os.path.basename(survey.SPEC_PENDING), os.fsencode(config_path))
        raise
    if driver.inventory.source == inventory.PROCFS:
        paths.remember(os.path.basename(survey.SPEC_PENDING), os.fsencode(config_path))
        driver = driver.replace(inventory=cache.read() or driver.inventory)  # It may just have.
    if driver.inventory.source != inventory.PROCFS:
        files.remove(survey.SPEC_PENDING)
    return driver
