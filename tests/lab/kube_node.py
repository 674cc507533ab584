"""The lab's machine as a Kubernetes node: the real kubelet and containerd, under systemd.

Needs the parts `kubernetes` and `containerd`.
"""

import fcntl
import json
import os
import runpy
import socket
import struct
import subprocess
import sys
from pathlib import Path

from hook import __version__
from tests.lab import kube, parts, system
from tests.lab.base import CHECKOUT, STATE, SYSTEM_PATH, LabError, require_lab, run, sh, write
from tests.lab.containers import Counts, Report, image_root, runtime_program

LAB_IMAGE = "localhost/lab:1"
IMAGE_BUILDER = CHECKOUT / "packaging/image/build.py"
GPUHOOK_ARCHIVE = CHECKOUT / "dist/gpuhook-image.tar"
CONFIG = Path("/etc/containerd/config.toml")
DATA = STATE / "node"
# The kubelet refuses 127.0.0.1 as a node's address, so the loopback interface gets a second one.
ADDRESS = "192.0.2.1"
SIOCSIFADDR = 0x8916
# What the kubelet would set, where the kernel is the machine's own.
TUNABLES = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
RUNC = Path("/usr/local/bin/runc")
# The kubelet always asks for a CPU weight, and outside a guest there may be no controller for it.
RUNC_WITHOUT_LIMITS = """\
#!/bin/sh
for word; do
  [ "$before" != --bundle ] || {} -IS -c '
import json, sys
with open(sys.argv[1]) as file:
    spec = json.load(file)
spec["linux"]["resources"] = {{"devices": spec["linux"]["resources"]["devices"]}}
with open(sys.argv[1], "w") as file:
    json.dump(spec, file)' "$word/config.json"
  before=$word
done
exec {} "$@"
"""
CONTAINERD_CONFIG = f"""\
version = 3
root = "{DATA}/containerd"

[plugins."io.containerd.cri.v1.images".pinned_images]
  sandbox = "{LAB_IMAGE}"

[plugins."io.containerd.cri.v1.runtime"]
  restrict_oom_score_adj = true
  disable_apparmor = true

[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc.options]
  SystemdCgroup = true
"""


def build_image(bundle, archive, name=f"localhost/gpuhook:{__version__}"):
    sh(sys.executable, IMAGE_BUILDER, archive, "--bundle", bundle, "--name", name)
    return archive


class Node:
    """In a guest the kubelet has the static CPU manager. Elsewhere it lacks the controllers."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.in_guest = require_lab().startswith("vm-")
        self._prepare_machine()
        self._write_units()
        sh("systemctl", "daemon-reload")
        self.systemctl("start", "containerd")
        root = subprocess.check_output(["tar", "-C", image_root(), "-c", "."])
        # PID 1 ignores a signal that it has no handler for.
        settings = {
            "Cmd": ["sh", "-c", "trap exit TERM; sleep 864000 & wait"],
            "Env": ["PATH=/usr/bin"],
        }
        archive = runpy.run_path(str(IMAGE_BUILDER))["image_archive"](
            {"amd64": root}, LAB_IMAGE, settings
        )
        self.import_image(write(DATA / "lab.tar", archive))
        if not GPUHOOK_ARCHIVE.exists():
            raise LabError(f"there is no {GPUHOOK_ARCHIVE}: run `make image`")
        self.import_image(GPUHOOK_ARCHIVE)
        self.systemctl("start", "kubelet")
        self.wait_for(lambda: cluster.get("Node", kube.NODE), "the node to register")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.power_off()
        system.remove(DATA, CONFIG.parent, "/run/containerd", "/var/log/pods", "/opt/gpuhook")
        system.remove(*Path("/etc/systemd/system").glob("containerd.service*"))
        system.remove("/etc/systemd/system/kubelet.service", RUNC, "/usr/bin/nvidia-ctk")
        system.unmount_beneath(*(f"/proc/sys/{name}" for name in TUNABLES))

    def _prepare_machine(self):
        system.remove(DATA)
        DATA.mkdir()
        system.mount("node", DATA, "tmpfs", options="size=1500m")
        with socket.socket() as control:
            address = struct.pack("HH4s16x", socket.AF_INET, 0, socket.inet_aton(ADDRESS))
            fcntl.ioctl(control, SIOCSIFADDR, struct.pack("16s", b"lo:node") + address)
        if not self.in_guest:
            for name, value in TUNABLES.items():
                cover = write(DATA / "tunables" / name, f"{value}\n")
                system.mount(cover, f"/proc/sys/{name}", flags=system.MS_BIND)
            if not os.path.lexists("/dev/kmsg"):
                os.symlink("null", "/dev/kmsg")

    def _write_units(self):
        write(CONFIG, CONTAINERD_CONFIG)
        programs = parts.path("containerd") / "bin"
        system.remove(RUNC)
        if self.in_guest:
            RUNC.symlink_to(runtime_program("runc"))
        else:
            write(RUNC, RUNC_WITHOUT_LIMITS.format(sys.executable, runtime_program("runc")), 0o755)
        path = f"Environment=PATH={programs}:{SYSTEM_PATH}"
        self._write_unit("containerd", programs / "containerd", "Type=notify", path)
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": ADDRESS,
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "tlsCertFile": str(kube.certificate()),
            "tlsPrivateKeyFile": str(kube.key()),
            "cgroupDriver": "systemd",
            "enforceNodeAllocatable": [],
            "evictionHard": {"memory.available": "1Mi"},
            "imageGCHighThresholdPercent": 100,
            "failSwapOn": False,
            "localStorageCapacityIsolation": False,
            "makeIPTablesUtilChains": False,
            "resolvConf": "",
            "runtimeRequestTimeout": "15m",
            "crashLoopBackOff": {"maxContainerRestartPeriod": "5s"},
            "featureGates": {"KubeletCrashLoopBackOffMax": True},
            "protectKernelDefaults": not self.in_guest,
        }
        if self.in_guest:
            settings.update(cpuManagerPolicy="static", reservedSystemCPUs="0")
        command = (
            f"{kube.program('kubelet')} --kubeconfig={self.cluster.kubeconfig}"
            f" --config={write(DATA / 'kubelet.json', json.dumps(settings))}"
            f" --root-dir={DATA}/kubelet --hostname-override={kube.NODE} --node-ip={ADDRESS}"
        )
        self._write_unit("kubelet", command, "Restart=always", "RestartSec=2")

    def _write_unit(self, name, command, *lines):
        service = (
            *(f"ExecStart={command}", "Delegate=yes", "KillMode=process", "TasksMax=infinity"),
            *(f"TimeoutSec={kube.PATIENCE}", f"StandardOutput=append:{DATA}/{name}.log", *lines),
        )
        text = "\n".join(("[Unit]", "DefaultDependencies=no", "[Service]", *service, ""))
        write(f"/etc/systemd/system/{name}.service", text)

    def systemctl(self, *args):
        return sh("systemctl", *args, timeout=kube.PATIENCE).strip()

    def engine_pid(self):
        return self.systemctl("show", "--value", "-p", "MainPID", "containerd")

    def import_image(self, archive):
        ctr = parts.path("containerd") / "bin/ctr"
        sh(ctr, "-n", "k8s.io", "images", "import", archive, timeout=kube.PATIENCE)

    def power_off(self):
        """End the kubelet, containerd and every pod at once, with no word to the API server."""
        run("systemctl", "kill", "--signal=KILL", "kubelet", "containerd", "cri-containerd-*")
        self.systemctl("stop", "kubelet", "containerd")
        # It fails over each unit that went away by itself meanwhile.
        run("systemctl", "stop", "cri-containerd-*", "kubepods*", timeout=kube.PATIENCE)

    def boot(self):
        """Start again after `power_off`, with what a reboot clears from /run gone."""
        system.remove("/run/containerd", "/run/gpuhook", "/run/nvidia", "/run/cdi")
        self.systemctl("start", "containerd", "kubelet")

    def wait_for(self, condition, what):
        try:
            return self.cluster.wait_for(condition, what)
        except LabError as error:
            raise LabError(f"{error}\n{self.describe()}") from None

    def describe(self):
        pods = self.cluster.client("kubectl", "get", "pods,events", "-A").stdout
        logs = [*Path("/var/log/pods").glob("*/*/*.log"), DATA / "kubelet.log"]
        return pods + "".join(f"\n--- {log}\n{log.read_text()[-1500:]}" for log in logs)

    # Pods.

    def start_pod(self, name, spec, namespace="default", **metadata):
        self.cluster.create("Pod", name, namespace, metadata, spec={"nodeName": kube.NODE, **spec})
        return self.running(name, namespace)

    def running(self, name, namespace="default"):
        def is_ready():
            pod = self.cluster.get("Pod", name, namespace)
            return pod and RunningPod.is_ready(pod) and RunningPod(self, pod)

        return self.wait_for(is_ready, f"pod {name} to be ready")

    def daemon(self, labels, namespace=kube.NAMESPACE, other_than=None):
        """The ready pod with these labels, once it is a successor of `other_than`."""

        def find():
            for pod in self.cluster.list("Pod", namespace, labels):
                is_new = not other_than or pod["metadata"]["uid"] != other_than.uid
                if is_new and RunningPod.is_ready(pod):
                    return RunningPod(self, pod)
            return None

        return self.wait_for(find, f"a ready pod with {labels}")

    def gpuhook_pod(self, other_than=None):
        return self.daemon("app.kubernetes.io/component=node", other_than=other_than)

    def failed_prepare(self, name):
        """The exit status and the output of a driver pod's init container that failed."""

        def ended():
            status = self.cluster.get("Pod", name, kube.NAMESPACE)["status"]
            for container in status.get("initContainerStatuses", []):
                return container["lastState"].get("terminated") or container["state"].get(
                    "terminated"
                )
            return None

        end = self.wait_for(ended, f"the init container of {name} to end")
        return end["exitCode"], end.get("message", "")


def driver_pod_spec(*options):
    """A driver pod as docs/kubernetes.md has it, with an installer that only sleeps."""
    prepare = {
        "name": "prepare",
        "image": f"localhost/gpuhook:{__version__}",
        "args": ["node", "prepare", *options],
        "env": [{"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
        "securityContext": {"privileged": True},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    account = {"serviceAccountName": "gpuhook-driver", "automountServiceAccountToken": True}
    return {**pod_spec(), **account, "hostPID": True, "initContainers": [prepare]}


def pod_spec(*command, gpus=None, grace=5, **container):
    """A pod of the lab's image. With `gpus`, as the device plugin's `envvar` strategy leaves it."""
    container = {"name": "main", "image": LAB_IMAGE, "command": list(command), **container}
    spec = {
        "hostNetwork": True,
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": grace,
        "containers": [container],
    }
    if gpus is not None:
        spec["runtimeClassName"] = "nvidia"
        container["env"] = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": gpus}]
    return spec


class RunningPod:
    """A pod and its first container, as they were when it became ready."""

    def __init__(self, node, pod):
        self.node, self.cluster = node, node.cluster
        metadata = pod["metadata"]
        self.name, self.namespace, self.uid = (metadata[k] for k in ("name", "namespace", "uid"))
        self.container_id = pod["status"]["containerStatuses"][0]["containerID"].split("/")[-1]
        self.bundle = Path(
            "/run/containerd/io.containerd.runtime.v2.task/k8s.io", self.container_id
        )
        self.pid = int((self.bundle / "init.pid").read_text())

    @staticmethod
    def is_ready(pod):
        conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", [])}
        if conditions.get("Ready") != "True" or "deletionTimestamp" in pod["metadata"]:
            return False
        # After a reboot the API server may still show the containers from before.
        container_id = pod["status"]["containerStatuses"][0]["containerID"].split("/")[-1]
        return any(Path("/run/containerd").glob(f"*/k8s.io/{container_id}/init.pid"))

    def is_undisturbed(self):
        pod = self.cluster.get("Pod", self.name, self.namespace)
        return (
            pod is not None
            and pod["metadata"]["uid"] == self.uid
            and "deletionTimestamp" not in pod["metadata"]
            and self.is_alive()
        )

    def is_alive(self):
        try:
            return self.container_id in Path(f"/proc/{self.pid}/cgroup").read_text()
        except OSError:
            return False

    def exec(self, *command):
        return self.cluster.kubectl("exec", "-n", self.namespace, self.name, "--", *command)

    def logs(self, container):
        """Of its latest run."""
        directory = Path(f"/var/log/pods/{self.namespace}_{self.name}_{self.uid}/{container}")
        latest = max(directory.glob("*.log"), key=lambda path: int(path.stem))
        return "".join(line.split(" ", 3)[3] for line in latest.read_text().splitlines(True))

    def report(self):
        runc = (runtime_program("runc"), "--root=/run/containerd/runc/k8s.io")
        output = sh(*runc, "exec", self.container_id, "probe", "report", timeout=kube.PATIENCE)
        return Report(json.loads(output))

    def counts(self, rounds=10):
        """Of `probe watch`, after that many more rounds."""

        def read():
            path = Path(f"/proc/{self.pid}/root/dev/shm/probe-watch")
            data = path.read_bytes() if path.exists() else b""
            return Counts(*struct.unpack("3Q", data.ljust(24, b"\0")))

        target = read().opens + rounds
        self.node.wait_for(lambda: read().opens >= target, "the probe's next rounds")
        return read()

    def delete(self):
        self.cluster.delete("Pod", self.name, self.namespace)
        self.wait_until_gone()

    def wait_until_gone(self):
        def is_gone():
            pod = self.cluster.get("Pod", self.name, self.namespace)
            return (pod is None or pod["metadata"]["uid"] != self.uid) and not self.is_alive()

        self.node.wait_for(is_gone, f"pod {self.name} to go")
