"""Asking NVML for the GPUs: once for all starts, and never for longer than a start can wait.

One detached process holds a lock and asks. Starts watch for its answer, and at their deadline
turn to procfs while it goes on.
"""

import grp
import os
import pwd
import time
from contextlib import ExitStack, suppress

from hook import files, log, paths
from hook.config import Config
from hook.driver import gate, kernel
from hook.driver.gpus import cache, inventory
from hook.driver.gpus.inventory import Inventory
from hook.driver.store import manifest
from hook.driver.store.manifest import DriverFiles
from hook.errors import ConfigError, describe, quote
from hook.linux import processes

PROCESS_NAME = "gpuhook-survey"
_NVML_LOCK, _PROCFS_LOCK = "gpus-nvml.lock", "gpus-procfs.lock"
# What a start gives a new attempt when it has an older answer to go on with.
_PATIENCE_SECONDS = 0.5
# How many surveyors a start sees end with no answer before it asks by itself.
_LAUNCHES = 2


class _DriverChangedError(Exception):
    pass


def obtain(
    config: Config, driver_files: DriverFiles, migs: bool, known: Inventory | None, read_only: bool
) -> Inventory | None:
    """A fresh answer, or else the `known` one. None when the module changed meanwhile."""
    user = nvml_user(config)
    if read_only or not paths.writable(paths.run_dir()):
        return known or ask(config, driver_files, config.nvml_deadline_seconds, user)
    identity = kernel.load_identity()
    # An answer from procfs has no MIG devices, so to go on with it is to be refused.
    can_go_on = known and (known.source == inventory.NVML or not migs)
    end = time.monotonic() + (_PATIENCE_SECONDS if can_go_on else config.nvml_deadline_seconds)
    pause = 0.002
    launches = 0
    while _is_steady(identity, driver_files):
        try:
            # On every round, in case the last one was killed.
            launches += _start_surveyor(config, driver_files, user, known, launches < _LAUNCHES)
        except OSError:
            # No answer can be kept, as when /run is full.
            return known or ask(config, driver_files, max(end - time.monotonic(), 0.1), user)
        if known and not launches:
            return cache.read(migs) or known  # Someone is at it, perhaps with a hung NVML.
        time.sleep(pause := min(pause * 1.3, 0.05))
        if (found := cache.read(migs)) and found != known:
            return found
        if time.monotonic() >= end:
            reason = f"no answer in {config.nvml_deadline_seconds:g} s"
            return known or _fall_back(reason, identity, migs)
    return None


def ask(
    config: Config, driver_files: DriverFiles, deadline: float, user: tuple[int, int] | None = None
) -> Inventory | None:
    """Ask NVML now, or failing that procfs. None when the module changed meanwhile."""
    import ctypes_nvml
    from hook.driver.gpus import procfs

    identity, partitions = kernel.load_identity(), kernel.mig_identity()
    failures: list[Exception] = []

    def check_module() -> None:
        # NVML's initialisation runs modprobe, and holds the module.
        if not _is_steady(identity, driver_files):
            raise _DriverChangedError

    def before_retry(failure: Exception) -> None:
        check_module()
        failures.append(failure)
        log.event("info", "nvml-retry", f"NVML failed, and is asked again: {failure}")

    started = time.monotonic()
    reason = ""
    try:
        check_module()
        answers = ctypes_nvml.inventory(
            driver_files.source_of(manifest.NVML),
            deadline=deadline,
            attempts=config.nvml_attempts,
            user=user,
            before_retry=before_retry,
            watch=check_module,
        )
    except ctypes_nvml.NvmlError as error:
        reason = str(error)
    except _DriverChangedError:
        return None
    seconds = round(time.monotonic() - started, 3)
    outcome = f"failed after {seconds} s: {reason}" if reason else f"answered in {seconds} s"
    level = "warning" if reason else "info"
    log.event(level, "nvml", f"NVML {outcome}", seconds=seconds, attempts=len(failures) + 1)
    if not _is_steady(identity, driver_files):
        return None
    if reason:
        return Inventory(
            procfs.gpus(), inventory.PROCFS, reason, inventory.now(), seconds, identity
        )
    gpus = procfs.completed([inventory.gpu_from(answer) for answer in answers])
    return Inventory(gpus, inventory.NVML, "", inventory.now(), seconds, identity, partitions)


def nvml_user(config: Config) -> tuple[int, int] | None:
    if not config.user or paths.is_rootless():
        return None
    user, _, group = config.user.partition(":")
    try:
        uid = int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
        if not group:
            return uid, uid if user.isdecimal() else pwd.getpwnam(user).pw_gid
        return uid, int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise ConfigError(
            f"user is {quote(config.user)}, which this host does not know",
            "correct it or remove it",
        ) from None


def _is_steady(identity: list[object], driver_files: DriverFiles) -> bool:
    live = kernel.init_state() == "live" and not gate.is_changing()
    return live and driver_files.version in identity and kernel.load_identity() == identity


def _start_surveyor(
    config: Config,
    driver_files: DriverFiles,
    user: tuple[int, int] | None,
    known: Inventory | None,
    may_launch: bool,
) -> bool:
    """False if one is at work already, or has just finished."""
    try:
        lock = files.lock(f"{paths.run_dir()}/{_NVML_LOCK}", wait=False)
    except BlockingIOError:
        return False
    with lock:
        latest = cache.read()
        if latest and latest != known:
            return False
        if not may_launch:
            raise ChildProcessError("the surveyors leave no answer")
        child = os.fork()
        if child == 0:
            try:
                # Twice, so that the runtime that the shim becomes has no child of ours.
                os.setsid()
                if os.fork() == 0:
                    _survey(config, driver_files, user, lock)
            except Exception as error:
                log.event("error", "nvml", f"the GPUs could not be listed: {describe(error)}")
            finally:
                os._exit(0)
    with suppress(ChildProcessError):  # Our caller may have left SIGCHLD ignored.
        os.waitpid(child, 0)
    return True


def _survey(
    config: Config, driver_files: DriverFiles, user: tuple[int, int] | None, lock: int
) -> None:
    processes.detach(PROCESS_NAME, keep=lock)
    log.Sinks.stderr = False
    gate.expect_no_longer()
    deadline = max(config.nvml_give_up_seconds, config.nvml_deadline_seconds)
    if found := ask(config, driver_files, deadline, user):
        cache.keep(found)
    # While a child is stuck in the driver we keep the lock, so that no more pile up behind it.
    with suppress(ChildProcessError):
        while True:
            os.wait()


def _fall_back(reason: str, identity: list[object], migs: bool) -> Inventory:
    from hook.driver.gpus import procfs

    with ExitStack() as stack:
        with suppress(OSError):  # The lock only spares other starts the reading.
            stack.enter_context(files.lock(f"{paths.run_dir()}/{_PROCFS_LOCK}"))
        if found := cache.read(migs):
            return found
        found = Inventory(procfs.gpus(), inventory.PROCFS, reason, inventory.now(), 0, identity)
        cache.write(found)
        return found
