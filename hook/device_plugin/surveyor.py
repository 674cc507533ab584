"""When a survey is due. This runs in a thread, so that no call from the kubelet waits for one."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from hook import config, files, jsonio, paths
from hook.config import cdi_specs
from hook.config.settings import CDI_DIRECTORIES
from hook.device_plugin.facts import Survey, survey_from
from hook.driver import gate, kernel, platforms
from hook.driver.gpus.inventory import RETRY_SECONDS
from hook.driver.uevents import Uevents
from hook.errors import GpuhookError
from hook.resident import children

SURVEY_SECONDS = 300
SIGN_SECONDS = 2
# Modules load in a burst, and one survey serves them all.
QUIET_SECONDS = 0.3
# Nothing shows that a driver container has filled its root, or that an engine has restarted.
FIRST_RECHECK_SECONDS = 2.0


def absence() -> str:
    """Why the driver is away, if a glance shows that it is. A survey may be busy meanwhile."""
    if kernel.init_state() != "live" and platforms.is_discrete(config.Config()):
        return "the nvidia module is not loaded"
    return "the driver is being unloaded" if gate.is_changing() else ""


def ask(command: Sequence[str]) -> Survey:
    try:
        return survey_from(jsonio.loads(children.run(command, SURVEY_SECONDS)))
    except (ValueError, LookupError):
        raise GpuhookError("its answer cannot be read", "restart the plugin") from None


def run(
    command: Sequence[str],
    interval: float,
    wanted: threading.Event,
    is_blocked: Callable[[Survey], bool],
    deliver: Callable[[Survey | GpuhookError], None],
) -> NoReturn:
    recheck = FIRST_RECHECK_SECONDS
    with Uevents() as uevents:
        while True:
            # Taken first, so that a change during the survey brings another.
            wanted.clear()
            signs = _signs()
            try:
                result: Survey | GpuhookError = ask(command)
            except GpuhookError as error:
                result = error
            deliver(result)
            if isinstance(result, Survey) and not is_blocked(result):
                pause = min(RETRY_SECONDS, interval) if result.is_degraded() else interval
                recheck = FIRST_RECHECK_SECONDS
            else:
                pause, recheck = min(recheck, interval), min(recheck * 1.5, interval)
            if _await_change(uevents, wanted, signs, time.monotonic() + pause):
                recheck = FIRST_RECHECK_SECONDS
                time.sleep(QUIET_SECONDS)


def _await_change(uevents: Uevents, wanted: threading.Event, signs: object, end: float) -> bool:
    while (left := end - time.monotonic()) > 0:
        uevents.wait(left, poll=SIGN_SECONDS)
        if wanted.is_set() or _signs() != signs:
            return True
    return False


def _signs() -> object:
    """What changes along with a survey's result, and costs little to read."""
    run_dir = paths.SYSTEM_RUN_DIR
    inventories = [
        f"{run_dir}/{name}"
        for name in files.list_directory(run_dir)
        if name.startswith("gpus-") and name.endswith(".json")
    ]
    watched = (*inventories, *cdi_specs.paths_in(CDI_DIRECTORIES), config.find())
    return (
        absence(),
        kernel.init_state("nvidia_uvm"),
        kernel.load_identity(),
        kernel.mig_identity(),
        [(path, _stamp(path)) for path in watched],
    )


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_ctime_ns
