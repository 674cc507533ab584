"""Asking NVML for the GPUs: once for all starts, and never for longer than a start can wait.

One detached process holds a lock and asks. Starts watch for its answer, and at their deadline
turn to procfs while it goes on.
"""

from __future__ import annotations

import os
import time

from hook import files, jsonio, log, places
from hook.driver import inventory, kernel, state, store
from hook.driver.inventory import Inventory
from hook.errors import ConfigError, describe, quote
from hook.record import plain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hook.config import Config
    from hook.driver.store import Libraries

PROCESS_NAME = "gpuhook-survey"
_NVML_LOCK, _PROCFS_LOCK = "gpus-nvml.lock", "gpus-procfs.lock"
# What a start gives a new attempt when it has an older answer to go on with.
_PATIENCE_SECONDS = 0.5
# How many surveyors a start sees end with no answer before it asks by itself.
_LAUNCHES = 2


class _DriverChangedError(Exception):
    pass


def obtain(
    config: Config, libraries: Libraries, migs: bool, known: Inventory | None
) -> Inventory | None:
    user = nvml_user(config)
    if not places.writable(places.run_dir()):
        return known or ask(config, libraries, config.nvml_deadline_seconds, user)
    identity = kernel.load_identity()
    # An answer from procfs has no MIG devices, so to go on with it is to be refused.
    can_go_on = known and (known.source == inventory.NVML or not migs)
    end = time.monotonic() + (_PATIENCE_SECONDS if can_go_on else config.nvml_deadline_seconds)
    pause = 0.002
    launches = 0
    while _is_steady(identity, libraries):
        try:
            # On every round, in case the last one was killed.
            launches += _start_surveyor(config, libraries, user, known, launches < _LAUNCHES)
        except OSError:
            # No answer can be kept, as when /run is full.
            return known or ask(config, libraries, max(end - time.monotonic(), 0.1), user)
        if known and not launches:
            return inventory.cached(migs) or known  # Someone is at it, perhaps with a hung NVML.
        time.sleep(pause := min(pause * 1.3, 0.05))
        if (found := inventory.cached(migs)) and found != known:
            return found
        if time.monotonic() >= end:
            reason = f"no answer in {config.nvml_deadline_seconds:g} s"
            return known or _fall_back(reason, identity, migs)
    return None


def ask(
    config: Config, libraries: Libraries, deadline: float, user: tuple[int, int] | None = None
) -> Inventory | None:
    """Ask NVML now, or failing that procfs. None when the module changed meanwhile."""
    import ctypes_nvml
    from hook.driver import procfs

    identity = kernel.load_identity()
    failures: list[Exception] = []

    def check_module() -> None:
        # NVML's initialisation runs modprobe, and holds the module.
        if not _is_steady(identity, libraries):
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
            libraries.source_of(store.NVML),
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
    if not _is_steady(identity, libraries):
        return None
    if reason:
        return Inventory(procfs.gpus(), inventory.PROCFS, reason, inventory.now(), seconds)
    gpus = procfs.completed([inventory.gpu_from(answer) for answer in answers])
    return Inventory(gpus, inventory.NVML, "", inventory.now(), seconds)


def nvml_user(config: Config) -> tuple[int, int] | None:
    if not config.user or places.is_rootless():
        return None
    import grp
    import pwd

    user, _, group = config.user.partition(":")
    try:
        uid = int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
        if not group:
            return uid, uid if user.isdecimal() else pwd.getpwnam(user).pw_gid
        return uid, int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise ConfigError(
            f"user is {quote(config.user)}, which this host does not know; correct it or remove it"
        ) from None


def _is_steady(identity: list[object], libraries: Libraries) -> bool:
    live = kernel.init_state() == "live" and not state.is_changing()
    return live and libraries.version in identity and kernel.load_identity() == identity


def _start_surveyor(
    config: Config,
    libraries: Libraries,
    user: tuple[int, int] | None,
    known: Inventory | None,
    may_launch: bool,
) -> bool:
    """False if one is at work already, or has just finished."""
    try:
        lock = files.lock(f"{places.run_dir()}/{_NVML_LOCK}", wait=False)
    except BlockingIOError:
        return False
    with lock:
        latest = inventory.cached()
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
                    _survey(config, libraries, user, lock)
            except Exception as error:
                log.event("error", "nvml", f"the GPUs could not be listed: {describe(error)}")
            finally:
                os._exit(0)
    try:
        os.waitpid(child, 0)
    except ChildProcessError:
        pass  # Our caller left SIGCHLD ignored.
    return True


def _survey(config: Config, libraries: Libraries, user: tuple[int, int] | None, lock: int) -> None:
    from ctypes_nvml import isolation

    isolation.leave_descriptors(keep=lock)
    isolation.rename_process(PROCESS_NAME)
    log.Sinks.stderr = False
    state.expect_no_longer()
    identity, migs = kernel.load_identity(), kernel.mig_identity()
    deadline = max(config.nvml_give_up_seconds, config.nvml_deadline_seconds)
    if found := ask(config, libraries, deadline, user):
        keep(found, identity, migs)
    # While a child is stuck in the driver we keep the lock, so that no more pile up behind it.
    try:
        while True:
            os.wait()
    except ChildProcessError:
        pass


def keep(found: Inventory, identity: list[object], migs: list[object]) -> None:
    """Put a new answer on file. The identities are those from before it was asked for."""
    earlier = inventory.cached(migs=False)
    if found.source == inventory.PROCFS and earlier:
        found = found.replace(gpus=_with_what_was_known(found, earlier))
    _save(found, identity, migs)
    if found.source == inventory.NVML:
        files.remove(f"{places.run_dir()}/{inventory.file_name(inventory.PROCFS)}")
    elif earlier and earlier.is_degraded():
        files.remove(f"{places.run_dir()}/{inventory.file_name(inventory.NVML)}")


def _with_what_was_known(found: Inventory, earlier: Inventory) -> list[inventory.Gpu]:
    """Only NVML can say that a lost GPU is back, or that its order is not that of the bus."""
    known = {gpu.bus_id: gpu for gpu in earlier.gpus}

    def merged(gpu: inventory.Gpu) -> inventory.Gpu:
        before = known.get(gpu.bus_id, gpu)
        if before.fault.startswith("is lost"):
            return gpu.replace(index=before.index, fault=before.fault)
        return gpu if before.index is None else gpu.replace(index=before.index)

    return [merged(gpu) for gpu in found.gpus]


def _fall_back(reason: str, identity: list[object], migs: bool) -> Inventory:
    from hook.driver import procfs

    try:
        lock = files.lock(f"{places.run_dir()}/{_PROCFS_LOCK}")
    except OSError:
        return Inventory(procfs.gpus(), inventory.PROCFS, reason, inventory.now())
    with lock:
        if found := inventory.cached(migs):
            return found
        found = Inventory(procfs.gpus(), inventory.PROCFS, reason, inventory.now())
        _save(found, identity, [])
        return found


def _save(found: Inventory, identity: list[object], migs: list[object]) -> None:
    fields = plain(found)
    document = {
        "format": inventory.FORMAT,
        "load": identity,
        "migs": migs,
        "inventory": fields,
        "checksum": inventory.checksum(repr(fields)),
    }
    places.remember(inventory.file_name(found.source), jsonio.dumps(document))
