"""Taking the decision's steps, in its order, and leaving the node as it was found."""

import time
from collections.abc import Callable
from contextlib import ExitStack

from hook import log
from hook.config import Config
from hook.driver import gate
from hook.errors import GpuhookError
from hook.kube import identity
from hook.upgrade import driver_container, freeing, holders, prepare, unloading
from hook.upgrade.decision import BUSY, INSTALL, UNLOAD, Step, decide
from hook.upgrade.freeing import Freeing, Outcome
from hook.upgrade.operator import mofed, rivals
from hook.upgrade.operator.operands import Operands
from hook.upgrade.operator.variables import Variables

# For a module that is loading, or another run. The drain's limit is for pods alone.
SETTLE_SECONDS = 300.0


class _Busy(Exception):
    """The driver stays held, so no later step is taken."""


def run(config: Config, variables: Variables) -> Outcome:
    with ExitStack() as stack:
        outcome = _Manager(config, variables, stack).run()
    prepare.record(outcome, variables.options)
    return outcome


class _Manager:
    """Closing `stack` restores the labels, lifts the cordon, and lets GPU containers start."""

    def __init__(self, config: Config, variables: Variables, stack: ExitStack) -> None:
        self._config, self._variables, self._stack = config, variables, stack
        # Another run's cordon and labels are its own until it ends.
        self._has_gate = gate.is_changing()
        if self._has_gate:
            stack.enter_context(unloading.close_gate(SETTLE_SECONDS))
        eviction = prepare.new_eviction(variables.options, variables.selector)
        self._eviction = stack.enter_context(eviction)
        self._operands = Operands(self._eviction, variables.custom_label)
        self._decide()

    def _decide(self) -> None:
        options = self._variables.options
        facts = prepare.observe(self._config, options.replace(timeout=SETTLE_SECONDS))
        facts = facts.replace(has_upgrade_controller=self._operands.has_upgrade_controller)
        self._decision = decide(options, facts)
        evicts = Step.EVICT in self._decision.steps
        self._options = options.replace(evict=evicts, force=options.force and evicts)
        self._outcome = Outcome(self._decision.verdict, self._decision.reason, facts.loaded)

    def _close_gate(self) -> None:
        """Not for a run that will come to nothing: meanwhile the node's GPUs count as unhealthy."""
        if self._has_gate or self._decision.verdict not in (INSTALL, UNLOAD):
            return
        if Step.CHECK_HOLDERS in self._decision.steps:
            self._check_holders()
        self._stack.enter_context(unloading.close_gate(SETTLE_SECONDS))
        self._decide()

    def run(self) -> Outcome:
        actions: dict[Step, Callable[[], None]] = {
            Step.LABEL_PREINSTALLED: self._operands.send_driver_pod_away,
            Step.CHECK_HOLDERS: self._check_holders,
            Step.EVICT: self._evict,
            Step.STOP_OPERANDS: self._operands.stop_clients,
            Step.STOP_DRA_PLUGIN: self._operands.stop_dra_plugin,
            Step.UNLOAD: self._unload,
            Step.CLEAR_ROOT: driver_container.clear_root,
            Step.FORGET_DIGEST: driver_container.forget_digest,
            Step.REMOVE_RIVALS: rivals.remove,
            Step.EXPECT_DRIVER: gate.expect_driver,
            Step.RESTORE_NODE: self._stack.close,
            Step.AWAIT_MOFED: lambda: mofed.wait(self._variables.uses_host_mofed),
        }
        if self._decision.verdict == UNLOAD:
            log.report(self._decision.reason)
        try:
            self._close_gate()
            for step in self._decision.steps:
                actions[step]()
        except _Busy as busy:
            loaded = self._outcome.loaded
            return Outcome(BUSY, str(busy), loaded, holders.find(), self._eviction.evicted)
        return self._outcome

    def _check_holders(self) -> None:
        """Before any pod is stopped, since a failed init container is run again and again."""
        unloading.require_permission()
        found = holders.find()
        # A process that has just ended may still be closing its GPU.
        end = time.monotonic() + freeing.RELEASE_SECONDS
        while found.is_pinned() and time.monotonic() < end:
            time.sleep(unloading.POLL_SECONDS)
            found = holders.find()
        if found.is_pinned():
            raise _Busy(freeing.why_busy(found, self._options))
        known = self._operands.pods()
        leaving = self._operands.among(known)
        others = [process for process in found.strangers() if process.pod not in leaving]
        if on_host := [process.label() for process in others if not process.pod]:
            raise _Busy(f"the driver is held by {freeing.name_some(on_host)}, in no pod; stop them")
        if others and not self._options.evict:
            names = {f"pod {known[it.pod]}" if it.pod in known else it.label() for it in others}
            advice = self._how_to_evict()
            raise _Busy(f"the driver is held by {freeing.name_some(sorted(names))}; {advice}")

    def _how_to_evict(self) -> str:
        if not self._operands.has_upgrade_controller:
            return "stop them, or set ENABLE_GPU_POD_EVICTION=true"
        return (
            "evicting is left to the operator's upgrade controller, so stop them, or for pods with "
            "a GPU limit call it with "
            f"`kubectl label --overwrite node {identity.node_name()} "
            "nvidia.com/gpu-driver-upgrade-state=upgrade-required`"
        )

    def _evict(self) -> None:
        leaving = self._operands.among(self._operands.pods())
        try:
            self._eviction.evict(lambda: holders.find().pods() - leaving)
        except GpuhookError as error:
            raise _Busy(str(error)) from None

    def _unload(self) -> None:
        work = Freeing(self._options)
        work.loaded, work.evicted = self._outcome.loaded, self._eviction.evicted
        self._outcome = work.run()
        if self._outcome.verdict == BUSY:
            raise _Busy(self._outcome.message)
