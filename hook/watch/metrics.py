"""The Prometheus metrics. Their names and labels are promises."""

import math
from collections.abc import Mapping

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram

from hook import __version__
from hook.watch.outcome import STATES, Outcome

NVML_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
# By the `kind` of the events that they count.
COUNTED = {
    "nvml-retry": ("gpuhook_nvml_retries", "NVML queries that failed and were tried again."),
    "fallback": ("gpuhook_fallbacks", "Times that gpuhook went on by a lesser way."),
    "refusal": ("gpuhook_refusals", "Container starts that gpuhook refused."),
    "repair": ("gpuhook_repairs", "Containers that were given their GPU access back."),
}


class Metrics:
    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"gpuhook_{name}", text, labels, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"gpuhook_{name}", text, labels, registry=registry)

        gauge("build_info", "gpuhook's version.", "version").labels(__version__).set(1)
        self._state = gauge("driver_state", "1 for the driver's present state.", "state")
        self._version = gauge("driver_info", "The loaded module's version.", "version")
        self._gpus = gauge("gpus", "GPUs that the driver lists.")
        self._faulty = gauge("gpus_faulty", "GPUs that are lost or in error.")
        self._unrepaired = gauge("containers_without_access", "Those that a repair could not help.")
        self._last_round = gauge("watch_last_round_timestamp_seconds", "When a round last ended.")
        self._last_nvml = gauge("nvml_last_query_seconds", "How long NVML last took.")
        self._last_nvml.set(math.nan)
        self._nvml = Histogram(
            "gpuhook_nvml_query_seconds",
            "How long NVML took to list the GPUs, with its retries.",
            buckets=NVML_BUCKETS,
            registry=registry,
        )
        self._nvml_failures = counter("nvml_failures", "NVML queries that were given up.")
        self._counters = {kind: Counter(*COUNTED[kind], registry=registry) for kind in COUNTED}
        self._rounds = counter("watch_rounds", "Rounds of refresh and repair.", "result")
        for result in ("ok", "error"):
            self._rounds.labels(result)
        self.dropped = counter("watch_events_dropped", "Kubernetes Events that were not posted.")
        self._show_driver(Outcome())

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def note_round(self, outcome: Outcome) -> None:
        self._show_driver(outcome)
        self._unrepaired.set(len(outcome.unrepaired))
        self._rounds.labels("error" if outcome.errors else "ok").inc()
        self._last_round.set_to_current_time()

    def note_event(self, event: Mapping[str, object], is_new: bool) -> None:
        """Counting events from before this process would show as a burst at each restart."""
        kind, seconds = str(event["kind"]), event.get("seconds")
        if kind == "nvml" and isinstance(seconds, int | float) and 0 <= seconds < 1e9:
            self._last_nvml.set(seconds)
            if is_new:
                self._nvml.observe(seconds)
        if is_new and kind == "nvml" and event.get("level") != "info":
            self._nvml_failures.inc()
        if is_new and kind in self._counters:
            self._counters[kind].inc()

    def _show_driver(self, outcome: Outcome) -> None:
        for state in STATES:
            self._state.labels(state).set(state == outcome.state)
        self._version.clear()
        if outcome.version:
            self._version.labels(outcome.version).set(1)
        self._gpus.set(outcome.gpus)
        self._faulty.set(outcome.faulty_gpus)
