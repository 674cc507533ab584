"""The operator's other pods on this node, which leave while their node labels are paused."""

import time
from collections.abc import Callable, Collection

from hook import log
from hook.kube.cordon import OPERAND_PREFIX, is_paused
from hook.kube.eviction import Eviction
from hook.kube.pods import Pod

DRIVER_LABEL = f"{OPERAND_PREFIX}driver"
DRA_PLUGIN_LABEL = f"{OPERAND_PREFIX}dra-driver"
CLIENT_LABELS = tuple(
    OPERAND_PREFIX + name
    for name in (
        *("operator-validator", "container-toolkit", "device-plugin", "gpu-feature-discovery"),
        *("dcgm", "dcgm-exporter", "mig-manager", "nvsm", "client"),
        *("sandbox-validator", "sandbox-device-plugin", "vgpu-device-manager"),
        *("dra-validator", "dcgm-dra", "dcgm-exporter-dra"),
    )
)
UPGRADE_CONTROLLER = "nvidia.com/gpu-driver-upgrade-enabled"
API_SECONDS = 60.0
STOP_SECONDS = 300.0
POLL_SECONDS = 1.0


class Operands:
    """Every label that this pauses is restored when the eviction's block is left."""

    def __init__(self, eviction: Eviction, custom_label: str) -> None:
        self._eviction = eviction
        self._hold = eviction.hold()
        # The driver's own label would end this very pod, and the DRA plugin's has its own turn.
        self._clients = {*CLIENT_LABELS, custom_label} - {"", DRIVER_LABEL, DRA_PLUGIN_LABEL}
        self._all = {*self._clients, DRA_PLUGIN_LABEL}
        metadata = self._hold.look(_soon())["metadata"]
        self._labels = metadata.get("labels", {})
        annotations = metadata.get("annotations", {})
        self.has_upgrade_controller: bool = annotations.get(UPGRADE_CONTROLLER) == "true"
        # This fails if NODE_NAME is another node's, before anything is written to that.
        self.pods()
        # NVIDIA's manager keeps no record, and counts on its next run to restore these.
        left = [label for label in self._all if is_paused(self._labels.get(label, ""))]
        if left:
            self._hold.pause(left, _soon(), take_over=True)

    def pods(self) -> dict[str, Pod]:
        return self._eviction.pods_here(_soon())

    def among(self, pods: dict[str, Pod]) -> set[str]:
        """The UIDs of those that need no eviction."""
        return {uid for uid, pod in pods.items() if _leaves_with(pod, self._all)}

    def send_driver_pod_away(self) -> None:
        self._hold.label_for_good(DRIVER_LABEL, "pre-installed", _soon())
        log.report(f"labelled the node {DRIVER_LABEL}=pre-installed, so that this pod leaves")

    def stop_clients(self) -> None:
        self._stop(self._clients)

    def stop_dra_plugin(self) -> None:
        if DRA_PLUGIN_LABEL not in self._labels:
            return
        # An evicted pod lets go of the driver before the plugin has released its claims.
        if evicted := self._eviction.evicted:
            self._await_end(lambda pod: pod.has_claims and pod.terminating and str(pod) in evicted)
        self._stop([DRA_PLUGIN_LABEL])

    def _stop(self, labels: Collection[str]) -> None:
        self._hold.pause(labels, _soon())
        self._await_end(lambda pod: _leaves_with(pod, labels))

    def _await_end(self, is_awaited: Callable[[Pod], bool]) -> None:
        """One that is stuck costs the node no driver, unless it holds the old one."""
        end = time.monotonic() + STOP_SECONDS
        named: set[str] = set()
        while left := {
            str(pod) for pod in self.pods().values() if is_awaited(pod) and not pod.finished
        }:
            for name in sorted(left - named):
                log.report(f"waiting for pod {name} to stop")
            named |= left
            if time.monotonic() >= end:
                names = ", ".join(sorted(left))
                log.warning(
                    "operand", f"going on, though {names} did not stop in {STOP_SECONDS:g} s"
                )
                return
            time.sleep(POLL_SECONDS)


def _leaves_with(pod: Pod, labels: Collection[str]) -> bool:
    """Only a DaemonSet removes a running pod whose node no longer matches."""
    return pod.daemon and not pod.selects_on.isdisjoint(labels)


def _soon() -> float:
    return time.monotonic() + API_SECONDS
