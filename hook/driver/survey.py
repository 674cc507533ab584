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
_PATIENCE_SECONDS = 1.0


class _DriverChangedError(Exception):
    pass


def obtain(
    config: Config, libraries: Libraries, migs: bool, known: Inventory | None
) -> Inventory | None:
    user = nvml_user(config)
    if not places.writable(places.run_dir()):
        return known or ask(config, libraries, config.nvml_deadline_seconds, user)
    started = _start_surveyor(config, libraries, user, known)
    if known and not started:
        return known  # Someone is still at it, perhaps with an NVML that hangs.
    identity = kernel.load_identity()
    end = time.monotonic() + (_PATIENCE_SECONDS if known else config.nvml_deadline_seconds)
    pause = 0.002
    while time.monotonic() < end:
        time.sleep(pause := min(pause * 1.3, 0.05))
        if (found := inventory.cached(migs)) and found != known:
            return found
        if not _is_steady(identity):
            return None
        _start_surveyor(config, libraries, user, known)  # In case it was killed.
    return known or _fall_back(f"no answer in {config.nvml_deadline_seconds:g} s", identity, migs)


def ask(
    config: Config, libraries: Libraries, deadline: float, user: tuple[int, int] | None = None
) -> Inventory | None:
    """Ask NVML now, or failing that procfs. None when the module changed meanwhile."""
    import ctypes_nvml
    from hook.driver import procfs

    identity = kernel.load_identity()
    failures: list[Exception] = []

    def check_module(failure: Exception | None = None) -> None:
        # NVML's initialisation runs modprobe, and holds the module.
        if not _is_steady(identity):
            raise _DriverChangedError
        if failure:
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
            before_retry=check_module,
        )
    except ctypes_nvml.NvmlError as error:
        reason = str(error)
    except _DriverChangedError:
        return None
    seconds = round(time.monotonic() - started, 3)
    outcome = f"failed after {seconds} s: {reason}" if reason else f"answered in {seconds} s"
    level = "warning" if reason else "info"
    log.event(level, "nvml", f"NVML {outcome}", seconds=seconds, attempts=len(failures) + 1)
    if not _is_steady(identity):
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


def _is_steady(identity: list[object]) -> bool:
    live = kernel.init_state() == "live" and not state.is_changing()
    return live and kernel.load_identity() == identity


def _start_surveyor(
    config: Config, libraries: Libraries, user: tuple[int, int] | None, known: Inventory | None
) -> bool:
    """False if one is at work already."""
    try:
        lock = files.lock(f"{places.run_dir()}/{_NVML_LOCK}", wait=False)
    except BlockingIOError:
        return False
    with lock:
        latest = inventory.cached()
        if latest and latest != known and not latest.is_due():
            return True  # The last one finished between our look and our lock.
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
    identity, migs = kernel.load_identity(), kernel.mig_identity()
    deadline = max(config.nvml_give_up_seconds, config.nvml_deadline_seconds)
    if found := ask(config, libraries, deadline, user):
        _save(found, identity, migs)
        other = inventory.PROCFS if found.source == inventory.NVML else inventory.NVML
        earlier = inventory.cached(migs=False)
        if other == inventory.PROCFS or (earlier and earlier.is_degraded()):
            files.remove(f"{places.run_dir()}/{inventory.file_name(other)}")


def _fall_back(reason: str, identity: list[object], migs: bool) -> Inventory:
    from hook.driver import procfs

    with files.lock(f"{places.run_dir()}/{_PROCFS_LOCK}"):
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
