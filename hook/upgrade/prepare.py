"""Making way for a driver that is about to be installed, with the least disturbance."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from hook import log
from hook.config import Config
from hook.driver import gate, kernel, origin
from hook.errors import GpuhookError, UnavailableError
from hook.linux import processes
from hook.record import Record
from hook.upgrade import holders, unloading
from hook.upgrade.holders import Holders, Process

if TYPE_CHECKING:
    from hook.kube.eviction import Eviction

HOST_MANAGED, REUSE, INSTALL, UNLOAD, BUSY = "host-managed", "reuse", "install", "unload", "busy"
# A process that has let go of its descriptors, or was killed, takes a while to free a GPU.
RELEASE_SECONDS = 10.0
_NAMED_AT_MOST = 10


class Options(Record):
    version: str
    timeout: float
    stop_holders: bool = False
    evict: bool = False
    force: bool = False


class Outcome(Record):
    verdict: str
    message: str
    # The version that was loaded at the outset.
    loaded: str | None = None
    holders: Holders = Holders()
    evicted: Sequence[str] = ()
    stopped: Sequence[Process] = ()
    killed: Sequence[Process] = ()
    unloaded: Sequence[str] = ()


def judge(config: Config, options: Options) -> Outcome:
    """The verdict as things stand. Nothing is changed."""
    _await_settled(options.timeout)
    if not kernel.init_state():
        return Outcome(INSTALL, f"no driver is loaded, so {options.version} can be installed")
    loaded = kernel.module_version()
    if origin.of(config, loaded) == origin.HOST:
        message = f"the host's own driver, {loaded}, is loaded; use it, or remove it from the host"
        return Outcome(HOST_MANAGED, message, loaded)
    if loaded == options.version:
        return Outcome(REUSE, f"driver {loaded} is loaded already", loaded)
    found = holders.find()
    if _strangers(found) or (_is_held(found) and not found.processes):
        return Outcome(BUSY, _why_busy(found, options), loaded, found)
    return Outcome(UNLOAD, f"driver {loaded} is loaded and idle", loaded, found)


def carry_out(config: Config, options: Options, on_failure: Callable[[Outcome], None]) -> Outcome:
    """`on_failure` learns what was done before an error, if anything was."""
    preparation = _Preparation(config, options)
    try:
        outcome = preparation.run_evicting() if options.evict else preparation.run()
    except GpuhookError as error:
        if so_far := preparation.so_far():
            on_failure(so_far.replace(message=str(error)))
        raise
    level = "warning" if outcome.verdict == BUSY else "info"
    log.event(level, "prepare", outcome.message, verdict=outcome.verdict, version=options.version)
    return outcome


class _Preparation:
    def __init__(self, config: Config, options: Options) -> None:
        self._config = config
        self._options = options
        self._has_reached_eviction = False
        self._loaded: str | None = None
        self._evicted: list[str] = []
        self._stopped: dict[tuple[int, int], Process] = {}
        self._killed: dict[tuple[int, int], Process] = {}
        self._unloaded: list[str] = []

    def run(self) -> Outcome:
        options = self._options
        with ExitStack() as stack:
            outcome = judge(self._config, options)
            if self._has_work(outcome) or gate.is_changing():
                stack.enter_context(unloading.close_gate(options.timeout))
                outcome = judge(self._config, options)
            self._loaded = outcome.loaded
            frees = outcome.verdict in (UNLOAD, BUSY) and self._has_work(outcome)
            if frees:
                unloading.require_permission()
            eviction = stack.enter_context(self._eviction()) if options.evict else None
            if eviction and frees and _pods(outcome.holders):
                try:
                    self._evicted = eviction.evict(lambda: _pods(holders.find()))
                except GpuhookError as error:
                    left = holders.find()
                    return outcome.replace(
                        message=str(error), holders=left, evicted=eviction.evicted
                    )
            elif eviction:
                eviction.lift_stale_cordon()
            if frees:
                outcome = self._conclude(self._free())
            if outcome.verdict in (INSTALL, UNLOAD):
                gate.expect_driver()
            return outcome

    def run_evicting(self) -> Outcome:
        """Even a run that comes to no verdict sees to an earlier run's cordon."""
        try:
            return self.run()
        except (GpuhookError, OSError):
            if self._has_reached_eviction:
                raise
            with self._eviction() as eviction:
                if gate.is_changing():
                    # The cordon may be that of a run that is still at work.
                    eviction.mention_cordon()
                else:
                    eviction.lift_stale_cordon()
            raise

    def so_far(self) -> Outcome | None:
        return self._conclude(holders.find()) if self._has_disturbed() or self._unloaded else None

    def _eviction(self) -> Eviction:
        from hook.kube.eviction import Eviction

        self._has_reached_eviction = True
        return Eviction(self._options.timeout, self._options.force, log.report)

    def _has_work(self, outcome: Outcome) -> bool:
        """Nobody is disturbed unless everybody can be moved."""
        if outcome.verdict != BUSY:
            return outcome.verdict in (INSTALL, UNLOAD)
        return all(_can_move(process, self._options) for process in _strangers(outcome.holders))

    def _free(self) -> Holders:
        """Stop holders as allowed, and unload. Returns what is left: no module, on success."""
        options = self._options
        patience = time.monotonic() + options.timeout * options.stop_holders
        end = patience + RELEASE_SECONDS
        while True:
            unloading.end_our_nvml()
            found = holders.find()
            strangers = _strangers(found)
            if not strangers and not _is_held(found) and self._unload(found):
                return Holders()
            is_late = time.monotonic() >= patience
            if not all(self._may_signal(process) for process in strangers):
                return found
            for process in strangers:
                self._press(process, is_late)
            if time.monotonic() >= end or (is_late and strangers and not options.force):
                return found
            if not self._has_disturbed() and not found.processes and _is_held(found):
                end = min(end, time.monotonic() + RELEASE_SECONDS)
            time.sleep(unloading.POLL_SECONDS)

    def _has_disturbed(self) -> bool:
        return bool(self._stopped or self._killed or self._evicted)

    def _may_signal(self, process: Process) -> bool:
        """Under --evict a pod goes by the API's rules, which only --force overrides."""
        options = self._options
        is_evictable = options.evict and process.pod is not None
        return _can_move(process, options) and (options.force or not is_evictable)

    def _press(self, process: Process, is_late: bool) -> None:
        key = process.pid, process.started
        had_its_time = is_late or (self._options.evict and process.pod is not None)
        if had_its_time and self._options.force:
            if key not in self._killed and processes.send(*key, signal.SIGKILL):
                self._killed[key] = process
                self._announce(f"killed {process.label()}")
        # A process that is stopped acts on SIGTERM only once it runs again.
        elif key not in self._stopped and processes.send(*key, signal.SIGTERM, signal.SIGCONT):
            self._stopped[key] = process
            self._announce(f"asked {process.label()} to stop")

    def _unload(self, found: Holders) -> bool:
        for module in found.modules:
            if not unloading.remove_module(module.name):
                return False
            self._unloaded.append(module.name)
            self._announce(f"unloaded {module.name}")
        return not kernel.init_state()

    def _announce(self, message: str) -> None:
        log.event("info", "prepare-step", message)
        log.report(message)

    def _conclude(self, left: Holders) -> Outcome:
        done = f"driver {self._loaded} is unloaded, so {self._options.version} can be installed"
        return Outcome(
            BUSY if left.modules else UNLOAD,
            _why_busy(left, self._options, tried=True) if left.modules else done,
            self._loaded,
            left,
            self._evicted,
            list(self._stopped.values()),
            list(self._killed.values()),
            self._unloaded,
        )


def _await_settled(timeout: float) -> None:
    end = time.monotonic() + timeout
    while (module := kernel.init_state()) in ("coming", "going"):
        if time.monotonic() >= end:
            raise UnavailableError(
                f"the nvidia module is still {'loading' if module == 'coming' else 'unloading'} "
                f"after {timeout:g} s",
                "see `dmesg`, or raise --timeout",
            )
        time.sleep(unloading.POLL_SECONDS)


def _strangers(found: Holders) -> list[Process]:
    return [process for process in found.processes if not process.is_our_nvml()]


def _pods(found: Holders) -> set[str]:
    return {process.pod for process in _strangers(found) if process.pod}


def _is_held(found: Holders) -> bool:
    return any(module.is_held() for module in found.modules)


def _is_untouchable(process: Process) -> bool:
    return process.pid in (1, os.getpid())


def _can_move(process: Process, options: Options) -> bool:
    allowed = options.stop_holders or (options.evict and process.pod is not None)
    return allowed and not _is_untouchable(process)


def _why_busy(found: Holders, options: Options, tried: bool = False) -> str:
    if not (strangers := _strangers(found)):
        held = [module.name for module in found.modules if module.is_held()] or ["nvidia"]
        advice = (
            "run this as root, in the host's PID namespace"
            if found.unreadable
            else "look for a console on nvidia_drm, a virtual machine's vGPU or a process that is "
            "stuck in the driver or in another PID namespace, or reboot"
        )
        return f"{', '.join(held)} is in use, but by no process that can be stopped; {advice}"
    names = ", ".join(process.label() for process in strangers[:_NAMED_AT_MOST])
    if len(strangers) > _NAMED_AT_MOST:
        names += f" and {len(strangers) - _NAMED_AT_MOST} more"
    if any(map(_is_untouchable, strangers)):
        advice = "gpuhook signals neither PID 1 nor itself, so have that one close the device"
    elif not all(_can_move(process, options) for process in strangers):
        advice = "stop them, or add --stop-holders"
    elif not tried:
        advice = "without --dry-run they are stopped"
    elif options.force:
        advice = "they outlive SIGKILL or are started again, so stop what starts them, or reboot"
    else:
        advice = "they did not stop in time, so raise --timeout or add --force"
    return f"the driver is held by {names}; {advice}"
