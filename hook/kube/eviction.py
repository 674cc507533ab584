"""Freeing the driver of pods: the Kubernetes half of `gpuhook driver prepare --evict`."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cached_property
from types import TracebackType

from hook.errors import GpuhookError, describe, quote
from hook.kube import events, identity, pods
from hook.kube.api import Api, KubeError, Unanswered
from hook.kube.cordon import ANNOTATION, Cordon, Mark, left_behind, remembered
from hook.kube.pods import Consent, Pod
from hook.kube.stopping import Stopped, StopSignals

POLL_SECONDS = 1.0
BUDGET_POLL_SECONDS = 3.0
REMINDER_SECONDS = 30.0
# For each request that --force makes, all of which come after the deadline.
DELETE_SECONDS = 30.0
# For the kubelet to stop the processes of a pod that was deleted by force.
FORCE_SECONDS = 10.0
# Within the 30 s that a pod has between SIGTERM and SIGKILL.
LIFT_SECONDS = 15.0
# For what must not hold up the work: a look for an old cordon, or an Event.
GLANCE_SECONDS = 2.0
# For a cordon that is known to be there. After a reboot the API server may be out of reach a while.
STALE_SECONDS = 60.0


class Eviction:
    """Leaving the block lifts our cordon, however it is left. Use it in the main thread."""

    def __init__(
        self,
        timeout: float,
        force: bool,
        report: Callable[[str], None],
        consent: Consent | None = None,
    ) -> None:
        self._consent = consent or Consent()
        self._timeout = timeout
        self._force = force
        self._report = report
        self._cordon: Cordon | None = None
        self._signals = StopSignals()
        self._is_unfinished = self._has_cordoned = self._is_stale_list_enough = False
        self._waits: dict[str, str] = {}
        self._evicted: dict[str, Pod] = {}
        self._refused: dict[str, tuple[float, str]] = {}
        self._reported: dict[str, tuple[float, str]] = {}

    def __enter__(self) -> Eviction:
        return self

    def __exit__(
        self, _: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._signals.winding_up():
            if self._cordon and self._cordon.touched:
                self._lift(self._cordon, has_failed=error is not None or self._is_unfinished)
            elif self._is_unfinished:
                self.mention_cordon()

    @property
    def evicted(self) -> list[str]:
        """As "namespace/name", and also after a failure."""
        return sorted({str(pod) for pod in self._evicted.values()})

    def hold(self) -> Cordon:
        """What is done to the node through this is undone on leaving, also after a signal."""
        self._cordon = self._cordon or self._new_cordon()
        self._signals.catch()
        return self._cordon

    def pods_here(self, deadline: float) -> dict[str, Pod]:
        known = pods.on_node(self._api, self._node, deadline)
        self._require_own_pod(known)
        return known

    def lift_stale_cordon(self) -> None:
        """Undo what a run that crashed left behind. Fails only on a signal."""
        is_expected = remembered() is not None
        seconds = min(self._timeout, STALE_SECONDS) if is_expected else GLANCE_SECONDS
        try:
            self._signals.catch()
            self._announce(self._new_cordon().lift(time.monotonic() + seconds, retry=is_expected))
        except Stopped:
            self.mention_cordon()
            raise
        except GpuhookError as error:
            if left := remembered():
                self._report(left_behind(*left, describe(error)))
                return
            self._report(
                f"could not look for a cordon left by an earlier run ({describe(error)}). "
                f"If the node has the annotation {ANNOTATION}, run this again, or undo what that "
                "lists: `kubectl uncordon` if cordoned is true, and `kubectl label --overwrite "
                "node NODE LABEL=true` for each paused label"
            )

    def mention_cordon(self) -> None:
        """For a run that cannot lift what another one set."""
        if left := remembered():
            self._report(left_behind(*left, "by another run"))

    def evict(self, find_holder_pod_uids: Callable[[], set[str]]) -> list[str]:
        """Evict the holders, and return them as "namespace/name" once none holds the driver.

        With force, what still holds it at the deadline is deleted. Processes that outlive even
        their pod are then the caller's to kill.
        """
        began = time.monotonic()
        deadline = began + self._timeout
        self._is_unfinished = True
        cordon = self.hold()
        cordon.look(deadline)
        while uids := find_holder_pod_uids():
            outage = ""
            try:
                self._round(cordon, uids, deadline)
            except Unanswered as error:
                if not self._has_cordoned:
                    raise
                # There is no time to ask again, but what was learnt so far still stands.
                outage = error.message
            time.sleep(max(0, min(POLL_SECONDS, deadline - time.monotonic())))
            if outage and self._force:
                self._report(outage)
                _wait_for_release(find_holder_pod_uids, deadline)
            if (outage or time.monotonic() >= deadline) and (uids := find_holder_pod_uids()):
                if not self._force:
                    raise self._gave_up(outage, min(time.monotonic() - began, self._timeout))
                self._delete(cordon, uids)
                _wait_for_release(find_holder_pod_uids, time.monotonic() + FORCE_SECONDS)
                break
        self._is_unfinished = False
        return self.evicted

    def _round(self, cordon: Cordon, uids: set[str], deadline: float) -> None:
        known = pods.on_node(self._api, self._node, deadline, self._is_stale_list_enough)
        if not self._is_stale_list_enough:
            self._require_own_pod(known)
        holders = [known[uid] for uid in sorted(uids) if uid in known]
        self._require_evictable(holders, deadline)
        if holders and not self._has_cordoned:
            self._set(cordon, holders, deadline)
            self._has_cordoned = True
        if uids - known.keys() - self._evicted.keys() and not self._force:
            # No eviction ends those processes, so the others might go in vain.
            wait = "it is left running until the holders that have no pod are gone"
            self._waits = dict.fromkeys(map(str, holders), wait)
        else:
            self._waits = self._press(cordon, holders, known, deadline)
        # An eviction names its pod's UID, so an old list misleads only the pausing of labels.
        has_daemons = any(pod.daemon for pod in holders)
        self._is_stale_list_enough = len(holders) == len(uids) and not has_daemons
        for uid in sorted(uids - known.keys()):
            name = str(self._evicted.get(uid, f"with UID {uid}"))
            self._waits[name] = f"node {self._node} has no such pod, but its processes still run"
        self._show(self._waits)

    @cached_property
    def _node(self) -> str:
        return identity.node_name()

    @cached_property
    def _api(self) -> Api:
        return Api(self._report)

    def _new_cordon(self) -> Cordon:
        def require_own_node(deadline: float) -> None:
            if identity.own_pod_uid():
                self.pods_here(deadline)

        return Cordon(self._api, self._node, require_own_node)

    def _require_own_pod(self, known: dict[str, Pod]) -> None:
        """Another node's list lacks our holders, which --force would then kill unasked."""
        if (own := identity.own_pod_uid()) and own not in known:
            raise KubeError(
                f"this pod is not on node {self._node}", "set NODE_NAME from spec.nodeName"
            )

    def _require_evictable(self, holders: list[Pod], deadline: float) -> None:
        """Evicting the others would be for nothing, so this comes first."""
        for pod in holders:
            if pod.static:
                raise KubeError(
                    f"the static pod {pod} holds the driver, and no eviction can stop it",
                    "move its manifest out of the kubelet's directory, and run this again",
                )
            if pod.uid == identity.own_pod_uid():
                raise KubeError(
                    f"this very pod, {pod}, holds the driver",
                    "run gpuhook in an init container, ahead of the containers that use the GPU",
                )
        pods.require_no_loss(holders, self._consent)
        staying = [pod for pod in holders if not pod.terminating]
        if staying and (selector := self._consent.selector):
            chosen = pods.on_node(self._api, self._node, deadline, selector=selector)
            if others := [str(pod) for pod in staying if pod.uid not in chosen]:
                raise KubeError(
                    f"the driver is held by pods that {quote(selector)} does not select: "
                    f"{', '.join(others)}",
                    "delete them yourself, or change DRAIN_POD_SELECTOR_LABEL",
                )

    def _set(self, cordon: Cordon, holders: list[Pod], deadline: float) -> None:
        if not cordon.set(deadline):
            self._report(f"node {self._node} was cordoned by someone else, and will stay so")
            return
        self._report(f"cordoned node {self._node}")
        names = ", ".join(map(str, holders))
        self._post("GPUDriverCordoned", f"cordoned, to evict what holds the GPU driver: {names}")

    def _press(
        self, cordon: Cordon, holders: list[Pod], known: dict[str, Pod], deadline: float
    ) -> dict[str, str]:
        """Evict the holders that can go now. Returns what each is waited for."""
        waits = {}
        # A DaemonSet replaces its pod on a cordoned node too, and the device plugin should serve
        # for as long as workloads do. So these go last.
        workloads_remain = any(not pod.daemon for pod in holders)
        protected = self._protected(holders, deadline)
        for pod in holders:
            if pod.terminating:
                wait = f"it is terminating, with a grace period of {pod.grace_seconds} s"
            elif pod in protected:
                wait = protected[pod]
            elif protected and not any(_may_unblock(pod, other) for other in protected):
                wait = f"it is left running until pod {next(iter(protected))} can be evicted too"
            elif pod.daemon and workloads_remain:
                wait = "it belongs to a DaemonSet, and is evicted after the others"
            else:
                wait = self._evict_one(pod, deadline)
            if not wait or pod.terminating:
                self._keep_away(cordon, pod, known, deadline)
            waits[str(pod)] = wait or "it was evicted"
        return waits

    def _protected(self, holders: list[Pod], deadline: float) -> dict[Pod, str]:
        """A holder that a budget keeps here, for whose sake the others would go in vain."""
        pending = [pod for pod in holders if not pod.terminating]
        if self._force or len(pending) < 2:
            return {}
        # One that was refused before probably still is, which spares asking about the rest.
        for pod in sorted(pending, key=lambda pod: pod.uid not in self._refused):
            obstacle = self._evict_one(pod, deadline, dry_run=True)
            if obstacle.startswith(pods.FORBIDDEN_BY_BUDGET):
                return {pod: obstacle}
        return {}

    def _evict_one(self, pod: Pod, deadline: float, dry_run: bool = False) -> str:
        next_try, obstacle = self._refused.get(pod.uid, (0, ""))
        if time.monotonic() < next_try:
            return obstacle
        if obstacle := pods.evict(self._api, pod, deadline, dry_run):
            self._refused[pod.uid] = time.monotonic() + BUDGET_POLL_SECONDS, obstacle
        elif not dry_run:
            self._evicted[pod.uid] = pod
        return obstacle

    def _keep_away(self, cordon: Cordon, pod: Pod, known: dict[str, Pod], deadline: float) -> None:
        """Pause an operator's DaemonSet, unless that would also remove a pod not yet evicted."""
        if not pod.daemon:
            return
        staying = [
            other
            for other in known.values()
            if not (other.terminating or other.finished or other.uid in self._evicted)
        ]
        for label in sorted(pod.operand_labels):
            if not any(label in other.operand_labels for other in staying):
                cordon.pause([label], deadline)

    def _delete(self, cordon: Cordon, uids: set[str]) -> None:
        known = pods.on_node(self._api, self._node, time.monotonic() + DELETE_SECONDS)
        holders = [known[uid] for uid in sorted(uids) if uid in known]
        self._require_evictable(holders, time.monotonic() + DELETE_SECONDS)
        for pod in holders:
            deadline = time.monotonic() + DELETE_SECONDS
            pods.delete_now(self._api, pod, deadline)
            self._evicted[pod.uid] = pod
            self._keep_away(cordon, pod, known, deadline)
            self._report(f"deleted pod {pod} by force")
            self._post("GPUDriverForcedPod", f"deleted pod {pod} by force", warning=True)

    def _show(self, waits: dict[str, str]) -> None:
        for name, wait in waits.items():
            reminder, shown = self._reported.get(name, (0, ""))
            if wait != shown or time.monotonic() >= reminder:
                self._report(f"waiting for pod {name}: {wait}")
                self._reported[name] = time.monotonic() + REMINDER_SECONDS, wait

    def _gave_up(self, outage: str, seconds: float) -> KubeError:
        reasons = "; ".join(f"pod {name}: {wait}" for name, wait in self._waits.items())
        message = f"the driver is still held after {round(seconds, 1):g} s. {reasons}"
        if outage:
            message = f"{message}. In the end: {outage}" if reasons else outage
        self._post("GPUDriverEvictionFailed", message, warning=True)
        advice = ". Raise --timeout, or add --force to delete what is stuck" if reasons else ""
        return KubeError(message + advice)

    def _lift(self, cordon: Cordon, has_failed: bool) -> None:
        try:
            self._announce(cordon.lift(time.monotonic() + LIFT_SECONDS))
        except GpuhookError as error:
            message = left_behind(self._node, cordon.standing, describe(error))
            if not has_failed:
                raise KubeError(message) from None
            self._report(message)

    def _announce(self, undone: Mark) -> None:
        if undone.cordoned:
            self._report(f"uncordoned node {self._node}")
            self._post("GPUDriverUncordoned", f"lifted the cordon set at {undone.since}")
        for label in undone.paused:
            self._report(f"restored the node label {label}")

    def _post(self, reason: str, message: str, warning: bool = False) -> None:
        deadline = time.monotonic() + GLANCE_SECONDS
        try:
            events.post(self._api, self._node, reason, message, warning, deadline, retry=False)
        except Stopped:
            raise
        except KubeError:
            pass  # It has been reported already, and the operator's account may not post Events.


def _may_unblock(pod: Pod, protected: Pod) -> bool:
    """A budget that keeps one pod lets only unready ones go, and may need their replacements."""
    return pod.namespace == protected.namespace and not pod.ready


def _wait_for_release(find_holder_pod_uids: Callable[[], set[str]], deadline: float) -> None:
    while find_holder_pod_uids() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS / 4)
