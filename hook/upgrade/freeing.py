"""Freeing the module of its holders and unloading it, with a record of what that took."""

import os
import signal
import time
from collections.abc import Sequence

from hook import log
from hook.driver import kernel
from hook.linux import processes
from hook.record import Record
from hook.upgrade import holders, unloading
from hook.upgrade.decision import BUSY, UNLOAD, Options
from hook.upgrade.holders import Holders, Process

# A process that has let go of its descriptors, or was killed, takes a while to free a GPU.
RELEASE_SECONDS = 10.0
_NAMED_AT_MOST = 10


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


class Freeing:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.loaded: str | None = None
        self.evicted: list[str] = []
        self._stopped: dict[tuple[int, int], Process] = {}
        self._killed: dict[tuple[int, int], Process] = {}
        self._unloaded: list[str] = []

    def run(self) -> Outcome:
        return self._conclude(self._free())

    def so_far(self) -> Outcome | None:
        return self._conclude(holders.find()) if self._has_disturbed() or self._unloaded else None

    def _free(self) -> Holders:
        """Stop holders as allowed, and unload. Returns what is left: no module, on success."""
        options = self._options
        patience = time.monotonic() + (options.timeout if options.stop_holders else 0)
        end = patience + RELEASE_SECONDS
        while True:
            unloading.end_our_nvml()
            found = holders.find()
            strangers = found.strangers()
            if not strangers and not found.is_held() and self._unload(found):
                return Holders()
            is_late = time.monotonic() >= patience
            if not all(self._may_signal(process) for process in strangers):
                return found
            for process in strangers:
                self._press(process, is_late)
            if time.monotonic() >= end or (is_late and strangers and not options.force):
                return found
            if not self._has_disturbed() and not found.processes and found.is_held():
                end = min(end, time.monotonic() + RELEASE_SECONDS)
            time.sleep(unloading.POLL_SECONDS)

    def _has_disturbed(self) -> bool:
        return bool(self._stopped or self._killed or self.evicted)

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
        done = f"driver {self.loaded} is unloaded, so {self._options.coming()} can be installed"
        return Outcome(
            BUSY if left.modules else UNLOAD,
            why_busy(left, self._options, tried=True) if left.modules else done,
            self.loaded,
            left,
            self.evicted,
            list(self._stopped.values()),
            list(self._killed.values()),
            self._unloaded,
        )


def is_busy(found: Holders) -> bool:
    return bool(found.strangers()) or found.is_pinned()


def can_free(found: Holders, options: Options) -> bool:
    """Nobody is disturbed unless everybody can be moved."""
    strangers = found.strangers()
    if strangers and found.is_pinned():
        return False
    return all(_can_move(process, options) for process in strangers)


def name_some(labels: Sequence[str]) -> str:
    more = len(labels) - _NAMED_AT_MOST
    return ", ".join(labels[:_NAMED_AT_MOST]) + (f" and {more} more" if more > 0 else "")


def _is_untouchable(process: Process) -> bool:
    return process.pid in (1, os.getpid())


def _can_move(process: Process, options: Options) -> bool:
    allowed = options.stop_holders or (options.evict and process.pod is not None)
    return allowed and not _is_untouchable(process)


def why_busy(found: Holders, options: Options, tried: bool = False) -> str:
    if not (strangers := found.strangers()) or found.is_pinned():
        held = [module.name for module in found.modules if module.is_held()] or ["nvidia"]
        held = [holders.DRM_MODULE] if strangers else held
        advice = (
            "run this as root, in the host's PID namespace"
            if found.unreadable
            else "look for a console on nvidia_drm, a virtual machine's vGPU or a process that is "
            "stuck in the driver or in another PID namespace, or reboot"
        )
        return f"{', '.join(held)} is in use, but by no process that can be stopped; {advice}"
    names = name_some([process.label() for process in strangers])
    if options.under_operator and not options.force:
        advice = "stop them, and the driver pod's next try will go on"
    elif any(map(_is_untouchable, strangers)):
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
