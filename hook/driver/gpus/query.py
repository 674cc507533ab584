"""Waiting for the list of GPUs: NVML is asked once for all starts, and slow is not faulty.

One detached process holds a lock and asks NVML. Starts watch for its answer. At their deadline a
second one reads procfs, and they take whichever answer first tells them enough.
"""

import os
import time

from hook import files, paths
from hook.config import Config
from hook.driver import kernel
from hook.driver.gpus import cache, inventory, survey
from hook.driver.gpus.inventory import Inventory, Need, UnsettledError
from hook.driver.store.manifest import DriverFiles
from hook.linux.namespaces import Caller

# What a start gives a new attempt when it has an older answer to go on with.
_PATIENCE_SECONDS = 0.5
# For a process to start and to write its answer, on a starved host.
_SLACK_SECONDS = 5
# How many surveyors a start sees end with no answer before it asks by itself.
_LAUNCHES = 2


def obtain(
    config: Config, driver_files: DriverFiles, need: Need, known: Inventory | None, end: float
) -> Inventory | None:
    """A better answer, or else the `known` one. None when the module changed meanwhile.

    `end` is the time.monotonic() at which `wait-seconds` are over.
    """
    survey.nvml_user(config)  # A wrong setting is for this process to report.
    if Caller.is_inside or not paths.writable(paths.run_dir()):
        return _ask_alone(config, driver_files, need, known)
    identity, started = kernel.load_identity(), time.monotonic()
    should_ask = not known or known.is_due(need)
    can_go_on = known and known.tells(need) and not known.is_doubted(need)
    deadline = started + (_PATIENCE_SECONDS if can_go_on else config.nvml_deadline_seconds)
    end = max(end, deadline + survey.stall_seconds(config) + _SLACK_SECONDS)
    best, launches, pause = known, 0, 0.002
    while survey.is_steady(identity, driver_files):
        now = time.monotonic()
        try:
            if should_ask and best == known and not (known and launches):
                # On every round, in case the last one was killed.
                launches += _start_nvml(config, driver_files, known, launches < _LAUNCHES)
            if not best and now >= deadline:
                _start_procfs(config)
        except OSError:
            # No answer can be kept, as when /run is full.
            return best or survey.ask(config, driver_files, max(deadline - now, 0.1))
        ages = _ages_of_survey()
        best = cache.read(need.migs) or best
        if best and (not ages or now >= end or (best != known and best.source == inventory.NVML)):
            return best
        if best and ages:
            # A survey that someone else began long ago may have a hung NVML.
            is_ours = (launches or best.is_doubted(need)) and now < deadline
            if not is_ours and not _is_worth_waiting(best, need, config, *ages):
                return best
        elif now >= end:
            raise UnsettledError(
                f"after {now - started:.0f} s, the GPUs are still being initialised",
                "turn persistence mode on, or raise wait-seconds",
            )
        time.sleep(pause := min(pause * 1.3, 0.05))
    return None


def _ask_alone(
    config: Config, driver_files: DriverFiles, need: Need, known: Inventory | None
) -> Inventory | None:
    """Where a surveyor's answer could not be kept, or no process may be left behind."""
    can_keep = paths.writable(paths.run_dir())
    is_enough = known and known.tells(need) and not known.is_doubted(need)
    if known and (not known.is_due(need) if can_keep else is_enough):
        return known
    found = survey.ask(config, driver_files, config.nvml_deadline_seconds)
    if found and can_keep:
        survey.keep(found, config)
        return cache.read(need.migs) or found
    return known if found and known and found.source != inventory.NVML else found


def _lock_path(source: str) -> str:
    """A job's survey is of no use to the host's starts, so they do not wait for it."""
    return f"{paths.run_dir()}/gpus-{source}{cache.suffix()}.lock"


def _is_worth_waiting(best: Inventory, need: Need, config: Config, age: float, idle: float) -> bool:
    """For NVML, when procfs has not told enough."""
    if best.tells(need) or age >= config.wait_seconds:
        return False
    has_some = not need.migs and "all" in need.names and not all(gpu.fault for gpu in best.gpus)
    # NVML may be at work and show no sign of it, so only a start that can go on gives it up.
    return not has_some or idle < survey.stall_seconds(config)


def _ages_of_survey() -> tuple[float, float] | None:
    """The seconds since NVML was asked, and since it last got further. None if it is not at it."""
    path = _lock_path(inventory.NVML)
    try:
        os.close(files.lock(path, wait=False))
    except BlockingIOError:
        status = os.stat(path)
        return inventory.now() - status.st_atime, inventory.now() - status.st_mtime
    except OSError:
        pass
    return None


def _start_nvml(
    config: Config, driver_files: DriverFiles, known: Inventory | None, may_launch: bool
) -> bool:
    """False if a surveyor is at work already, or has just finished."""
    try:
        lock = files.lock(_lock_path(inventory.NVML), wait=False)
    except BlockingIOError:
        return False
    began = inventory.now()

    def note_progress(fd: int) -> None:
        # The lock's two times hold the survey's, on the boot clock.
        os.utime(fd, (began, inventory.now()))

    with lock:
        latest = cache.read()
        if latest and latest != known:
            return False
        if not may_launch:
            raise ChildProcessError("the surveyors leave no answer")
        note_progress(lock)
        survey.detach(
            lambda fd: survey.of_nvml(config, driver_files, fd, lambda: note_progress(fd)), lock
        )
    return True


def _start_procfs(config: Config) -> None:
    try:
        lock = files.lock(_lock_path(inventory.PROCFS), wait=False)
    except BlockingIOError:
        return
    with lock:
        if not cache.read():
            survey.detach(lambda _: survey.of_procfs(config), lock)
