"""The resident process. It keeps the kubelet's view equal to the offer, once a second."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from hook import files, log, paths
from hook.device_plugin import news, offer, rivals, surveyor
from hook.device_plugin.endpoint import Endpoint
from hook.device_plugin.facts import Survey
from hook.device_plugin.metrics import Metrics
from hook.device_plugin.offer import Offer
from hook.device_plugin.service import Service
from hook.device_plugin.settings import Settings
from hook.errors import GpuhookError, InputError
from hook.resident.outbox import Notice, Outbox

LOCK = f"{paths.SYSTEM_RUN_DIR}/device-plugin.lock"
TICK_SECONDS = 1
# Another plugin's socket is gone for a moment whenever that plugin or the kubelet restarts.
TAKEOVER_SECONDS = 5


def take_turn() -> None:
    files.make_directories(paths.SYSTEM_RUN_DIR)
    try:
        files.lock(LOCK, wait=False)
    except BlockingIOError:
        raise InputError(
            "another `gpuhook device-plugin` runs on this node", "stop one of the two"
        ) from None


class Plugin:
    def __init__(self, settings: Settings, kubelet_socket: str, post_events: bool) -> None:
        self.metrics = Metrics()
        self._settings = settings
        self._kubelet_socket = kubelet_socket
        self._outbox = Outbox(self.metrics.dropped.inc) if post_events else None
        self._wake = asyncio.Event()
        self._survey: Survey | None = None
        self._survey_wanted = threading.Event()
        self._decided_from: Survey | None = None
        self._offer = Offer()
        self._endpoints: dict[str, Endpoint] = {}
        self._rivals: dict[str, str] = {}
        self._rivals_seen_at = 0.0
        # By topic, what was last said to be wrong, so that each fault is told once.
        self._faults: dict[str, Sequence[str]] = {}

    def is_ready(self) -> bool:
        return self._survey is not None

    async def run(self, survey_command: Sequence[str], interval: float) -> None:
        """Until SIGTERM."""
        loop, stopped = asyncio.get_running_loop(), asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, stopped.set)

        def deliver(result: Survey | GpuhookError) -> None:
            loop.call_soon_threadsafe(self._note_survey, result)

        arguments = (survey_command, interval, self._survey_wanted, self._is_blocked, deliver)
        surveys = threading.Thread(target=surveyor.run, args=arguments, daemon=True)
        surveys.start()
        try:
            while not stopped.is_set():
                if not surveys.is_alive():
                    raise GpuhookError("the GPUs are no longer surveyed", "start the plugin again")
                self._wake.clear()
                self._decide()
                await self._serve()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), TICK_SECONDS)
        finally:
            for endpoint in self._endpoints.values():
                endpoint.close()

    def _is_blocked(self, survey: Survey) -> bool:
        return bool(survey.obstacle or offer.strategy_problem(survey, self._settings))

    def _note_survey(self, result: Survey | GpuhookError) -> None:
        """A survey that fails says nothing about the GPUs, so the last one holds."""
        if isinstance(result, Survey):
            self._survey, errors = result, result.errors
        else:
            errors = [f"the GPUs could not be surveyed: {result}"]
        self.metrics.surveys.labels("error" if errors else "ok").inc()
        self._tell_faults("survey", "GPUPluginFailed", errors)
        self._wake.set()

    def _decide(self) -> None:
        if not self._survey:
            return
        if not self._survey.obstacle and (away := surveyor.absence()):
            # This holds until the next survey, since the GPUs may not come back as they were.
            self._survey = Survey(away)
            self._survey_wanted.set()
        if self._survey is self._decided_from:
            return
        self._decided_from, before = self._survey, self._offer
        self._offer = offer.decide(self._survey, self._settings, before)
        self.metrics.show(self._offer, news.health_changes(before, self._offer))
        for notice in news.notices(before, self._offer):
            self._tell(notice)

    async def _serve(self) -> None:
        resources = self._offer.by_resource()
        for resource in resources.keys() - self._endpoints.keys():
            self._endpoints[resource] = self._new_endpoint(resource)
        if self._stands_by():
            return
        faults = []
        # A resource that has gone keeps its endpoint, whose empty list takes its capacity to 0.
        for resource, endpoint in self._endpoints.items():
            endpoint.service.show(resources.get(resource, []), self._offer.extras)
            try:
                if await endpoint.keep_registered():
                    self.metrics.registrations.inc()
                    log.report(f"registered {resource} with the kubelet")
            except GpuhookError as error:
                faults.append(error.message)
            self.metrics.registered.labels(resource).set(endpoint.service.is_watched())
        if faults or all(one.service.is_watched() for one in self._endpoints.values()):
            self._tell_faults("kubelet", "GPUPluginFailed", faults)

    def _stands_by(self) -> bool:
        """Under any resource's name, a second plugin would give the same GPUs to other pods."""
        found = rivals.find(os.path.dirname(self._kubelet_socket))
        self.metrics.rivals.set(len(found))
        if found:
            self._rivals, self._rivals_seen_at = found, time.monotonic()
        if not self._rivals:
            return False
        if time.monotonic() - self._rivals_seen_at > TAKEOVER_SECONDS:
            self._rivals = {}
        conflicts = [
            f"another device plugin serves {resource} at {path}, so gpuhook's offers nothing; "
            "remove one of the two"
            for path, resource in self._rivals.items()
        ]
        self._tell_faults("rivals", "GPUPluginConflict", conflicts)
        for resource, endpoint in self._endpoints.items():
            self.metrics.registered.labels(resource).set(0)
            # Our stream for the other's resource stays open and silent until the other has gone.
            # The kubelet would take a word on it for the other's, and its end for the other's end.
            if resource not in self._rivals.values():
                endpoint.close()
        return True

    def _new_endpoint(self, resource: str) -> Endpoint:
        def count(result: str) -> None:
            self.metrics.allocations.labels(resource, result).inc()

        return Endpoint(resource, self._kubelet_socket, Service(self._settings, count))

    def _tell_faults(self, topic: str, reason: str, faults: Sequence[str]) -> None:
        for fault in dict.fromkeys(faults):
            if fault not in self._faults.get(topic, ()):
                self._tell(Notice(reason, fault, True))
        self._faults[topic] = faults

    def _tell(self, notice: Notice) -> None:
        log.report(notice.message)
        if self._outbox:
            self._outbox.add(notice)
