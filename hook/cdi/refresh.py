"""Bringing the driver store and the CDI spec up to date with the driver that is loaded."""

from dataclasses import dataclass, field

from hook import cdi, files
from hook.cdi import publish, specs
from hook.config import Config
from hook.driver import kernel, modprobe, ready_driver, state, store
from hook.driver.store import prune
from hook.errors import DeviceError, UnavailableError
from hook.request import capabilities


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


def refresh(config: Config, config_path: str = "") -> Refreshed:
    """With no usable driver this only says so, and an existing spec stays: its hook then waits
    for the driver or names the fault, where a missing spec would say "unresolvable device".

    It never waits, and never loads the nvidia module, which someone may have just unloaded.
    """
    given = capabilities.with_implied(config.supported_capabilities, config)
    if kernel.init_state() == "live" and state.observe(config, given).loadable == "nvidia-uvm":
        modprobe.load("nvidia-uvm")
    current = state.observe(config)
    result = Refreshed(current.name, current.version)
    publish.make_way()
    try:
        driver = ready_driver(config.replace(wait_seconds=0, load_kmods=False))
        # What the hook gives by default, and what the shim and CDI give.
        for names in capabilities.with_implied(capabilities.DEFAULT, config), given:
            store.with_view(config, driver.files, names)
        if driver.files.is_stored:
            result.store = driver.files.home
            with files.lock(f"{config.store}/{prune.LOCK}"):
                result.dropped = prune.prune(config, driver.files.version)
        result.spec, notes = publish.publish(driver, config, config_path)
        result.notes += notes
    except (UnavailableError, DeviceError) as error:
        skipped = "the CDI spec is" if result.store else "the driver store and the CDI spec are"
        result.notes.append(f"{skipped} skipped: {error.message}")
        return result
    result.notes += specs.survey(cdi.SPEC_DIRECTORIES).problems
    return result
