"""The plugin's Prometheus metrics. Their names and labels are promises."""

import threading
from collections.abc import Sequence

import prometheus_client
from prometheus_client import Counter, Gauge

from hook.device_plugin.offer import Device, Offer

HEALTHS = ("healthy", "unhealthy")


class Metrics:
    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=registry)
        self._lock = threading.Lock()

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"gpuhook_plugin_{name}", text, labels, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"gpuhook_plugin_{name}", text, labels, registry=registry)

        self._devices = gauge("devices", "Devices, with their replicas.", "resource", "health")
        self._healthy = gauge("device_healthy", "1 for a healthy device.", "resource", "uuid")
        self._changes = counter("health_changes", "Devices that turned to this health.", "health")
        self.registered = gauge("registered", "1 while the kubelet listens to us.", "resource")
        self.registrations = counter("registrations", "Registrations with the kubelet.")
        self.rivals = gauge("rivals", "Sockets of other plugins that offer the GPUs.")
        self.allocations = counter("allocations", "Calls of Allocate.", "resource", "result")
        self.surveys = counter("surveys", "Surveys of the GPUs.", "result")
        self.dropped = counter("events_dropped", "Kubernetes Events that were not posted.")
        for health in HEALTHS:
            self._changes.labels(health)
        for result in ("ok", "error"):
            self.surveys.labels(result)

    def render(self) -> bytes:
        with self._lock:
            return prometheus_client.generate_latest(self._registry)

    def show(self, offer: Offer, changed: Sequence[Device]) -> None:
        with self._lock:
            self._devices.clear()
            self._healthy.clear()
            for device in offer.devices:
                self._healthy.labels(device.resource, device.uuid).set(not device.problem)
                for health in HEALTHS:
                    count = (device.replicas or 1) * (health == _health(device))
                    self._devices.labels(device.resource, health).inc(count)
            for device in changed:
                self._changes.labels(_health(device)).inc()


def _health(device: Device) -> str:
    return HEALTHS[bool(device.problem)]
