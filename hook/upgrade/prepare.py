"""Making way for a driver that is about to be installed, with the least disturbance."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from hook import log
from hook.config import Config
from hook.driver import gate, kernel, origin, platforms
from hook.driver.platforms import discrete
from hook.errors import GpuhookError, UnavailableError
from hook.upgrade import driver_container, freeing, holders, unloading
from hook.upgrade.decision import BUSY, INSTALL, UNLOAD, Facts, Options, Step, decide
from hook.upgrade.freeing import Freeing, Outcome

if TYPE_CHECKING:
    from hook.kube.eviction import Eviction


def observe(config: Config, options: Options) -> Facts:
    if (platform := platforms.current(config)) is not discrete:
        return Facts(platform.version(config) or "of the system", is_hosts=True)
    _await_settled(options.timeout)
    if not kernel.init_state():
        return Facts(None, options.goes_by_digest() and origin.host_can_load(config))
    loaded = kernel.module_version()
    if not options.goes_by_digest():
        is_hosts = origin.of(config, loaded) == origin.HOST
    elif driver_container.has_loaded_a_module():
        is_hosts = origin.host_can_load(config, loaded)
    else:
        is_hosts = origin.is_surely_the_hosts(config, loaded)  # Some containers store nothing.
    return Facts(loaded, is_hosts, driver_container.stored_digest())


def judge(config: Config, options: Options) -> tuple[Outcome, tuple[Step, ...]]:
    """The verdict as things stand, and the steps that are worth taking. Nothing is changed."""
    facts = observe(config, options)
    decision = decide(options, facts)
    if decision.verdict != UNLOAD:
        return Outcome(decision.verdict, decision.reason, facts.loaded), decision.steps
    found = holders.find()
    steps = decision.steps if freeing.can_free(found, options) else ()
    if freeing.is_busy(found):
        return Outcome(BUSY, freeing.why_busy(found, options), facts.loaded, found), steps
    return Outcome(UNLOAD, f"driver {facts.loaded} is loaded and idle", facts.loaded, found), steps


def carry_out(config: Config, options: Options, on_failure: Callable[[Outcome], None]) -> Outcome:
    """`on_failure` learns what was done before an error, if anything was."""
    preparation = _Preparation(config, options)
    try:
        outcome = preparation.run_evicting() if options.evict else preparation.run()
    except GpuhookError as error:
        if so_far := preparation.freeing.so_far():
            on_failure(so_far.replace(message=str(error)))
        raise
    record(outcome, options)
    return outcome


def record(outcome: Outcome, options: Options) -> None:
    level = "warning" if outcome.verdict == BUSY else "info"
    log.event(level, "prepare", outcome.message, verdict=outcome.verdict, version=options.version)


def new_eviction(options: Options, selector: str = "") -> Eviction:
    from hook.kube.eviction import Eviction
    from hook.kube.pods import Consent

    consent = Consent(options.evict_unmanaged, options.delete_emptydir_data, selector)
    return Eviction(options.timeout, options.force, log.report, consent)


class _Preparation:
    def __init__(self, config: Config, options: Options) -> None:
        self._config = config
        self._options = options
        self._has_reached_eviction = False
        self.freeing = Freeing(options)

    def run(self) -> Outcome:
        options = self._options
        with ExitStack() as stack:
            outcome, steps = judge(self._config, options)
            if steps or gate.is_changing():
                stack.enter_context(unloading.close_gate(options.timeout))
                outcome, steps = judge(self._config, options)
            self.freeing.loaded = outcome.loaded
            if Step.UNLOAD in steps:
                unloading.require_permission()
            eviction = stack.enter_context(self._eviction()) if options.evict else None
            if eviction and Step.EVICT in steps and outcome.holders.pods():
                try:
                    self.freeing.evicted = eviction.evict(lambda: holders.find().pods())
                except GpuhookError as error:
                    left = holders.find()
                    return outcome.replace(
                        message=str(error), holders=left, evicted=eviction.evicted
                    )
            elif eviction:
                eviction.lift_stale_cordon()
            if Step.UNLOAD in steps:
                outcome = self.freeing.run()
            if Step.EXPECT_DRIVER in steps and outcome.verdict in (INSTALL, UNLOAD):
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

    def _eviction(self) -> Eviction:
        self._has_reached_eviction = True
        return new_eviction(self._options)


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
