"""Helpers for the device plugin's tests. As a program, it measures what an idle plugin costs."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

from grpclib.client import Channel, UnaryUnaryMethod
from grpclib.server import Server
from prometheus_client.parser import text_string_to_metric_families

from hook.device_plugin import wire
from hook.device_plugin.offer import Device
from hook.device_plugin.service import Service
from hook.device_plugin.settings import Settings
from tests.lab import kube, kube_node, kube_watch, system
from tests.lab.base import CHECKOUT, SYSTEM_PATH, write
from tests.lab.containers import product_program
from tests.lab.host import Host

GPU = "nvidia.com/gpu"
PORT = 9413
# The kubelet keeps it here whatever its --root-dir.
SOCKETS = Path("/var/lib/kubelet/device-plugins")


def metrics():
    """By name without `gpuhook_plugin_`, with the labels' values after colons."""
    return {
        ":".join((one.name.removeprefix("gpuhook_plugin_"), *one.labels.values())): one.value
        for family in text_string_to_metric_families(kube_watch.fetch("/metrics", PORT)[1])
        for one in family.samples
    }


def place_gpus(host):
    """Give the GPUs a place in sysfs: two to a PCI switch, and four to a NUMA node."""
    system.mount("lab", "/sys/bus", "tmpfs")
    host.cleanups.callback(system.unmount_beneath, Path("/sys/bus"))
    (links := Path("/sys/bus/pci/devices")).mkdir(parents=True)
    for gpu in host.gpus:
        node, switch = gpu.index // 4, gpu.index // 2
        bridges = f"0000:c{node}:0{switch}.0/0000:d{switch}:00.0/0000:e{switch}:0{gpu.index}.0"
        home = Path(f"/sys/bus/tree/pci0000:c{node}/{bridges}/{gpu.bus_id}")
        write(home / "numa_node", f"{node}\n")
        (links / gpu.bus_id).symlink_to(home)


class Node(kube_node.Node):
    """Its kubelet reports a change in a second, where the default is ten."""

    def _write_units(self):
        super()._write_units()
        system.remove(SOCKETS)
        path = kube_node.DATA / "kubelet.json"
        write(path, json.dumps({**json.loads(path.read_text()), "nodeStatusUpdateFrequency": "1s"}))

    def __exit__(self, *_):
        super().__exit__()
        system.remove(SOCKETS)

    def restart_kubelet(self):
        """With no CPU controller, a kubelet that finds the BestEffort slice cannot start."""
        self.systemctl("stop", "kubelet")
        self.systemctl("stop", "kubepods-besteffort.slice")
        self.systemctl("start", "kubelet")

    def plugin_pod(self, other_than=None):
        return self.daemon("app.kubernetes.io/component=device-plugin", other_than=other_than)

    def offered(self):
        """By resource, its allocatable and its capacity, as the scheduler sees them."""
        status = self.cluster.get("Node", kube.NODE)["status"]
        return {
            name: (int(status["allocatable"][name]), int(capacity))
            for name, capacity in status["capacity"].items()
            if name.startswith("nvidia.com/") and capacity != "0"
        }

    def await_offer(self, expected):
        self.wait_for(lambda: self.offered() == expected, f"the node to offer {expected}")

    def await_event(self, reason, text):
        def find():
            return [one for one in self.cluster.events(reason) if text in one["message"]]

        return self.wait_for(find, f"the Event {reason} with {text!r}")[-1]

    def submit(self, name, limits, *command, **fields):
        """With no node and no runtime class: the scheduler and the plugin see to the rest."""
        # The request keeps it out of the slice that `restart_kubelet` stops.
        resources = {"limits": limits, "requests": {"memory": "1Mi"}}
        spec = kube_node.pod_spec(*command, grace=1, resources=resources)
        spec["containers"][0]["env"] = [
            {"name": key, "value": value} for key, value in fields.pop("env", {}).items()
        ]
        self.cluster.create("Pod", name, spec={**spec, **fields})

    def schedule(self, name, limits, *command, **fields):
        self.submit(name, limits, *command, **fields)
        return self.running(name)

    def clear_pods(self):
        self.cluster.delete("Pod")
        self.wait_for(lambda: not self.cluster.list("Pod"), "the pods to go")

    def allocations(self, pod):
        """The ids that the kubelet gave the pod, by the NUMA node that it has them under."""
        entries = json.loads((SOCKETS / "kubelet_internal_checkpoint").read_text())["Data"]
        [entry] = [one for one in entries["PodDeviceEntries"] if one["PodUID"] == pod.uid]
        return {int(node): set(ids) for node, ids in entry["DeviceIDs"].items()}


@contextlib.contextmanager
def rival(uuids):
    """Another plugin on NVIDIA's socket. It registers once, and dies with its socket in place."""
    script = f"import asyncio, sys, {__name__} as it; asyncio.run(it.be_rival(sys.argv[1:]))"
    with subprocess.Popen([sys.executable, "-c", script, *uuids], cwd=CHECKOUT) as process:
        try:
            yield
        finally:
            process.kill()


async def be_rival(uuids):
    service, name = Service(Settings(), lambda _: None), "nvidia-gpu.sock"
    service.show([Device(uuid, GPU) for uuid in uuids], ())
    server = Server([service])
    await server.start(path=str(SOCKETS / name))
    async with Channel(path=str(SOCKETS / "kubelet.sock")) as channel:
        register = UnaryUnaryMethod(channel, wire.REGISTER, wire.Registration, wire.Empty)
        await register(wire.Registration(version=wire.VERSION, endpoint=name, resource_name=GPU))
    await server.wait_closed()


class Plugin(kube_watch.Watch):
    """`gpuhook device-plugin` with no pod around it. Ready once made, and ended at the reset."""

    def __init__(self, host, *options):
        self._log = host.scratch / "plugin.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [product_program("gpuhook"), "device-plugin", *options],
                env={"PATH": SYSTEM_PATH},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        host.cleanups.callback(self.stop)
        self.until(lambda: kube_watch.fetch("/healthz", PORT)[0] == 200, "the first survey")

    def until_healthy(self, count):
        self.until(
            lambda: metrics().get(f"devices:healthy:{GPU}") == count, f"{count} healthy GPUs"
        )


def measure(seconds=305, scrape_seconds=15):
    host = Host()
    with host.cleanups, kube.Cluster() as cluster, Node(cluster) as node:
        plugin = Plugin(host)
        node.await_offer({GPU: (8, 8)})
        # The first survey fills the cache, and so brings a second.
        plugin.until(lambda: metrics()["surveys_total:ok"] >= 2, "the plugin to settle")
        before, started = plugin.cpu_seconds(), time.monotonic()
        while (left := started + seconds - time.monotonic()) > 0:
            time.sleep(min(left, scrape_seconds))
            surveys = metrics()["surveys_total:ok"] - 2
        own, children = (
            100 * (end - start) / (time.monotonic() - started)
            for start, end in zip(before, plugin.cpu_seconds(), strict=True)
        )
        print(f"{seconds} s, {len(host.gpus)} GPUs, {surveys:.0f} surveys")
        print(
            f"memory: {plugin.megabytes():.0f} MB resident, at most {plugin.megabytes('VmHWM'):.0f}"
        )
        print(f"of a core: {own + children:.2f}% ({own:.2f}% itself, {children:.2f}% its surveys)")


if __name__ == "__main__":
    measure(*map(int, sys.argv[1:]))
