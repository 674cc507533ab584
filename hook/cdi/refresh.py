"""Bringing the driver store and the CDI spec up to date with the driver that is loaded."""

import os
from dataclasses import dataclass, field

from hook import cdi, files, log, paths
from hook.cdi import generate, specs
from hook.config import Config
from hook.driver import kernel, modprobe, ready_driver, state, store
from hook.driver.store import prune
from hook.errors import DeviceError, UnavailableError
from hook.request import capabilities

# Where another tool's spec waits while ours has its place.
_SET_ASIDE = f"{paths.SYSTEM_RUN_DIR}/replaced-nvidia.yaml"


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
    try:
        driver = ready_driver(config.replace(wait_seconds=0, load_kmods=False))
        # What the hook gives by default, and what the shim and CDI give.
        for names in capabilities.with_implied(capabilities.DEFAULT, config), given:
            store.with_view(config, driver.files, names)
        if driver.files.is_stored:
            result.store = driver.files.home
            with files.lock(f"{config.store}/{prune.LOCK}"):
                result.dropped = prune.prune(config, driver.files.version)
        with _lock():
            choices = generate.Choices(config_path=config_path)
            spec, result.notes = generate.generate(driver, config, choices)
            data = generate.render(spec, "yaml")
            if rival := rival_of(data, cdi.SPEC_PATH):
                result.notes.append(
                    f"the CDI spec is skipped: {rival} defines the same devices, and a second "
                    "file would hide them; remove it, and run `gpuhook refresh`"
                )
            else:
                result.spec = _publish(data)
    except (UnavailableError, DeviceError) as error:
        skipped = "the CDI spec is" if result.store else "the driver store and the CDI spec are"
        result.notes.append(f"{skipped} skipped: {error.message}")
        return result
    result.notes += specs.survey(cdi.SPEC_DIRECTORIES).problems
    return result


def rival_of(data: bytes, path: str) -> str:
    """The spec whose devices would be lost if `data` became a new file beside it."""
    if os.path.exists(path):
        return ""
    defined = specs.survey([os.path.dirname(path)]).devices
    return next((defined[name] for name in specs.summarise(data).names if name in defined), "")


def is_published() -> bool:
    return _is_ours(_read(cdi.SPEC_PATH))


def withdraw() -> bool:
    """Remove our spec, and put back the one that it replaced. False if it was not there."""
    with _lock():
        if not is_published():
            return False
        if theirs := _read(_SET_ASIDE):
            files.write_atomic(cdi.SPEC_PATH, theirs)
            files.remove(_SET_ASIDE)
        else:
            os.unlink(cdi.SPEC_PATH)
    return True


def _publish(data: bytes) -> str:
    present = _read(cdi.SPEC_PATH)
    if present == data:
        return "unchanged"
    if present and not _is_ours(present):
        files.write_atomic(_SET_ASIDE, present)
    files.make_directories(os.path.dirname(cdi.SPEC_PATH))
    files.write_atomic(cdi.SPEC_PATH, data)
    log.event("info", "cdi", f"wrote {cdi.SPEC_PATH}")
    return "written"


def _lock() -> files.Descriptor:
    files.make_directories(paths.SYSTEM_RUN_DIR)
    return files.lock(f"{paths.SYSTEM_RUN_DIR}/cdi.lock")


def _is_ours(data: bytes) -> bool:
    return data.startswith(generate.HEADING.encode())


def _read(path: str) -> bytes:
    return os.fsencode(files.read_text(path))
