"""Asking NVML or procfs for the GPUs, here or in a detached process that all starts share."""

import grp
import os
import pwd
import time
from collections.abc import Callable
from contextlib import suppress

from hook import files, log, paths, programs
from hook.config import Config
from hook.driver import gate, kernel
from hook.driver.gpus import cache, inventory, reach
from hook.driver.gpus.inventory import Inventory
from hook.driver.store import manifest
from hook.driver.store.manifest import DriverFiles
from hook.errors import ConfigError, describe, quote
from hook.linux import descriptors

PROCESS_NAME = "gpuhook-survey"
# While it is there, the CDI spec waits for NVML. It holds the path of the config.toml, if named.
SPEC_PENDING = f"{paths.SYSTEM_RUN_DIR}/cdi-pending"


class _DriverChangedError(Exception):
    pass


def stall_seconds(config: Config) -> float:
    """How long nothing may happen before the driver counts as stuck. One GPU can take seconds."""
    return min(max(config.nvml_deadline_seconds, 5), 10)


def ask(
    config: Config,
    driver_files: DriverFiles,
    deadline: float,
    procfs_limit: float = 60,
    on_progress: Callable[[], None] | None = None,
) -> Inventory | None:
    """Ask NVML now, or failing that procfs. None when the module changed meanwhile."""
    import ctypes_nvml
    from hook.driver import kernel_log
    from hook.driver.gpus import procfs

    identity, partitions = kernel.load_identity(), kernel.mig_identity()
    logged = max((one.seconds for one in kernel_log.since(0)), default=0)
    failures: list[Exception] = []

    def check_module() -> None:
        # NVML's initialisation runs modprobe, and holds the module.
        if not is_steady(identity, driver_files):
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
            user=nvml_user(config),
            before_retry=before_retry,
            watch=check_module,
            on_progress=on_progress,
        )
    except ctypes_nvml.NvmlError as error:
        reason = str(error)
    except _DriverChangedError:
        return None
    seconds = round(time.monotonic() - started, 3)
    outcome = f"failed after {seconds} s: {reason}" if reason else f"answered in {seconds} s"
    level = "warning" if reason else "info"
    log.event(level, "nvml", f"NVML {outcome}", seconds=seconds, attempts=len(failures) + 1)
    if not is_steady(identity, driver_files):
        return None
    if reason:
        return from_procfs(config, reason, procfs_limit).replace(seconds=seconds, load=identity)
    gpus = procfs.completed([inventory.gpu_from(answer) for answer in answers])
    now = inventory.now()
    found = Inventory(gpus, inventory.NVML, "", now, seconds, identity, partitions, logged)
    return reach.seen_from_here(found.replace(withheld=procfs.left_out(gpus)))


def from_procfs(config: Config, reason: str, limit: float) -> Inventory:
    from hook.driver.gpus import memory, procfs

    identity, partitions = kernel.load_identity(), kernel.mig_identity()
    gpus = memory.recall(procfs.gpus(stall_seconds(config), limit), config)
    found = Inventory(gpus, inventory.PROCFS, reason, inventory.now(), 0, identity, partitions)
    return reach.seen_from_here(found)


def keep(found: Inventory, config: Config) -> None:
    from hook.driver.gpus import memory

    cache.keep(found)
    if found.source == inventory.NVML and not cache.suffix(found):
        memory.remember(found.gpus, config)


def nvml_user(config: Config) -> tuple[int, int] | None:
    """None for a user who cannot open every GPU, since that view would pass for the host's."""
    if not config.user or paths.is_rootless():
        return None
    from hook.driver.nodes import HostNodes

    uid, gid = _named_user(config)
    for node in HostNodes(config, "/").nodes_named("/dev/nvidia"):
        is_needed = node.path.removeprefix("/dev/nvidia").isdigit() or node.path.endswith("ctl")
        shift = 6 if node.uid == uid else 3 if node.gid == gid else 0
        if uid and is_needed and node.mode >> shift & 0o6 != 0o6:
            return None
    return uid, gid


def _named_user(config: Config) -> tuple[int, int]:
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


def is_steady(identity: list[object], driver_files: DriverFiles) -> bool:
    live = kernel.init_state() == "live" and not gate.is_changing()
    return live and driver_files.version in identity and kernel.load_identity() == identity


def detach(work: Callable[[int], None], lock: int) -> None:
    """Do `work` in a process that outlives this one, and hand it the lock."""
    child = os.fork()
    if child == 0:
        try:
            # Twice, so that the runtime that the shim becomes has no child of ours.
            os.setsid()
            if os.fork() == 0:
                log.Sinks.stderr = False
                work(descriptors.detach(PROCESS_NAME, keep=lock))
                # While a child is stuck in the driver we keep the lock, so that no more pile up.
                with suppress(ChildProcessError):
                    while True:
                        os.wait()
        except Exception as error:
            log.event("error", "nvml", f"the GPUs could not be listed: {describe(error)}")
        finally:
            os._exit(0)
    with suppress(ChildProcessError):  # Our caller may have left SIGCHLD ignored.
        os.waitpid(child, 0)


def of_nvml(
    config: Config, driver_files: DriverFiles, lock: int, on_progress: Callable[[], None]
) -> None:
    gate.expect_no_longer()
    deadline = max(config.nvml_give_up_seconds, config.nvml_deadline_seconds)
    if found := ask(config, driver_files, deadline, deadline + 60, on_progress):
        keep(found, config)
        if found.source == inventory.NVML:
            os.close(lock)  # The refresh may need a survey of its own, if the module has changed.
            _publish_pending_spec()


def of_procfs(config: Config) -> None:
    reason = f"no answer in {config.nvml_deadline_seconds:g} s"
    found = from_procfs(config, reason, config.nvml_give_up_seconds + 60)
    if not cache.read():
        cache.keep(found)


def _publish_pending_spec() -> None:
    if paths.is_rootless() or not os.path.exists(SPEC_PENDING):
        return
    import subprocess

    named = files.read_text(SPEC_PENDING)
    command = [programs.own(), *["--config", named] * bool(named), "refresh", "--quick"]
    subprocess.run(command, env={"PATH": programs.FALLBACK_PATH}, check=False)
