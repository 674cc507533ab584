"""Whole stories in the guest: a real kubelet, containerd and kernel module, booted once.

The driver pod's init container is gpuhook's. Its main container only sleeps, and the test then
does an installer's work: it loads the stand-in module and fills /run/nvidia/driver. The story of
the GPU Operator has a driver container that decides for itself.
"""

import json
from pathlib import Path

import pytest

import cgroups
from cgroups import v2
from tests.lab import kube, kube_node, parts, userspace
from tests.lab.base import run, sh
from tests.lab.kube import NAMESPACE, NODE
from tests.lab.kube_driver_pod import DEPLOY, Operator, digest
from tests.lab.kube_node import pod_spec

pytestmark = [
    pytest.mark.slow,
    pytest.mark.labs("vm-v2"),
    pytest.mark.parts("kubernetes", "containerd", "kernel-module", "driver-535"),
]

ROOT = Path("/run/nvidia/driver")
READY = Path(kube.GUEST_VALUES["readyFile"])
PLUGIN_LABEL = "nvidia.com/gpu.deploy.device-plugin"


class Stage:
    def __init__(self, host, node):
        self.host, self.node, self.cluster = host, node, node.cluster
        self.gpu = host.gpus[1]

    def clear(self):
        """No pod but gpuhook's, no driver anywhere, and no Event."""
        for kind in ("StatefulSet", "DaemonSet", "Pod"):
            self.cluster.delete(kind)
        self.cluster.delete("Pod", "driver", NAMESPACE, grace=1)
        self.node.wait_for(self.end_pods, "the last story's pods to go")
        self.remove_driver()
        self.cluster.delete("Event")

    def end_pods(self):
        """True once they are gone. The kubelet does not shorten a grace period that has begun."""
        pods = self.cluster.list("Pod")
        for pod in pods:
            for status in pod["status"].get("containerStatuses", []):
                container = status.get("containerID", "").rpartition("/")[2]
                run("systemctl", "kill", "--signal=KILL", f"cri-containerd-{container}.scope")
        return not pods and not self.cluster.get("Pod", "driver", NAMESPACE)

    def remove_driver(self):
        self.node.wait_for(self.host_is_idle, "the module to be idle")
        self.host.unload()
        self.remove_files()

    def host_is_idle(self):
        counts = Path("/sys/module/nvidia/refcnt")
        holders = list(counts.parent.glob("holders/*"))
        return not counts.exists() or int(counts.read_text()) == len(holders)

    def remove_files(self):
        for root in list(self.host.installations):
            self.host.uninstall(root)
            del self.host.installations[root]
            if root == ROOT:
                # Not lazily, as a driver container does it: this fails if anything holds the root.
                sh("umount", ROOT)

    def install_driver(self, branch, root=ROOT, **options):
        self.host.load(branch, **options)
        self.host.install(branch, root=root)
        self.node.wait_for(READY.exists, "watch to see the driver")

    def start_driver_pod(self, branch, *options):
        version = f"--version={userspace.full_version(branch)}"
        spec = kube_node.driver_pod_spec(version, "--json", *options)
        self.cluster.create("Pod", "driver", NAMESPACE, spec={**spec, "nodeName": NODE})

    def prepared(self):
        """The init container's JSON and its whole log, once the installer may run."""
        said = self.node.running("driver", NAMESPACE).logs("prepare")
        print(said)
        return verdict(said), said

    def holder_spec(self, on_term="exit", grace=5):
        script = f"exec 3<{self.gpu.node}; trap '{on_term}' TERM; sleep 864000 & wait"
        probe = {"exec": {"command": ["test", "-e", "/proc/1/fd/3"]}, "timeoutSeconds": 600}
        return pod_spec("sh", "-c", script, gpus=self.gpu.uuid, grace=grace, startupProbe=probe)

    def start_set(self, kind, name, spec):
        labels = {"app": name}
        template = {"metadata": {"labels": labels}, "spec": spec}
        self.cluster.create(
            kind, name, spec={"selector": {"matchLabels": labels}, "template": template}
        )
        return self.node.daemon(f"app={name}", "default")

    def start_stubborn_set(self):
        """A StatefulSet whose pod holds the GPU and sits out SIGTERM for an hour."""
        return self.start_set("StatefulSet", "db", self.holder_spec(on_term="", grace=3600))

    def cuda_of_a_new_pod(self):
        pod = self.node.start_pod("new", pod_spec(gpus=self.gpu.uuid))
        report = pod.report()
        assert report.allowed_minors == {self.gpu.minor}
        return report.cuda_version

    def was_cordoned(self):
        return bool(self.cluster.events("GPUDriverCordoned"))


def verdict(log):
    return json.JSONDecoder().raw_decode(log[log.index("{\n") :])[0]


@pytest.fixture(scope="module")
def booted(shared_host):
    shared_host.reset()
    shared_host.use_kernel_module()
    with kube.Cluster(controllers=True, scheduler=True) as cluster, kube_node.Node(cluster) as node:
        if not cluster.is_beside_guest:
            cluster.install_chart(**kube.GUEST_VALUES)
        node.gpuhook_pod()
        yield Stage(shared_host, node)


@pytest.fixture
def stage(booted):
    booted.clear()
    booted.node.wait_for(lambda: not READY.exists(), "watch to see that the driver is gone")
    return booted


def test_the_driver_pod_restarts_at_the_same_version(stage):
    stage.start_driver_pod("550")
    assert stage.prepared()[0]["verdict"] == "install"
    stage.install_driver("550")
    user = stage.node.start_pod("user", stage.holder_spec())
    module = Path("/sys/module/nvidia").stat().st_ino

    stage.node.running("driver", NAMESPACE).delete()
    stage.remove_files()
    stage.start_driver_pod("550")
    assert stage.prepared()[0]["verdict"] == "reuse"
    stage.host.install("550", root=ROOT)

    assert user.is_undisturbed()
    report = user.report()
    assert (report.allowed_minors, report.cuda_version) == ({stage.gpu.minor}, 12040)
    assert Path("/sys/module/nvidia").stat().st_ino == module
    assert not stage.was_cordoned() and not stage.cluster.is_cordoned()


def test_a_pod_keeps_its_gpu_under_the_static_cpu_manager(stage):
    node, gpu = stage.node, stage.gpu
    stage.install_driver("550")
    withheld = f"/probe/nvidia{stage.host.gpus[2].minor}"
    pod = node.start_pod("gpu", pod_spec("probe", "watch", gpu.node, withheld, gpus=gpu.uuid))
    control = node.start_pod("control", pod_spec())

    def give_the_control_a_gpu():
        """As NVIDIA's hook gives it: in the live cgroup alone."""
        found = cgroups.locate(control.pid)
        without_systemd = cgroups.Cgroup(found.version, found.mount, found.path)
        v2.allow(without_systemd, [cgroups.Rule("c", 195, gpu.minor)], None)
        return control.report().allowed_minors == {gpu.minor}

    def cpus_are(wanted):
        cpusets = (Path(cgroups.locate(one.pid).path, "cpuset.cpus") for one in (pod, control))
        return all(cpuset.read_text().strip() == wanted for cpuset in cpusets)

    node.wait_for(lambda: cpus_are("0-1"), "the shared CPUs")
    whole_cpu = {"limits": {"cpu": "1", "memory": "64Mi"}}
    pinned = node.start_pod("pinned", pod_spec(resources=whole_cpu))
    node.wait_for(lambda: cpus_are("0"), "the CPU manager to take a CPU away")
    node.systemctl("daemon-reload")
    # Not sooner: the CPU manager updates each new container once, at a time of its own.
    node.wait_for(give_the_control_a_gpu, "the control to have its GPU")
    pinned.delete()
    node.wait_for(lambda: cpus_are("0-1"), "the CPU manager to give it back")
    node.systemctl("daemon-reload")

    assert control.report().allowed_minors == set()
    assert pod.counts()[1:] == (0, 0)
    assert pod.report().allowed_minors == {gpu.minor}
    assert pod.is_undisturbed()
    assert not stage.cluster.events("GPUAccessRepaired")


def test_the_host_has_its_own_driver_held_by_nvidia_drm(stage):
    stage.install_driver("550", "/", dependents=("nvidia_uvm", "nvidia_modeset", "nvidia_drm"))
    user = stage.node.start_pod("user", stage.holder_spec())
    modules = Path("/proc/modules").read_text()

    stage.start_driver_pod("535", "--force")
    status, said = stage.node.failed_prepare("driver")
    assert status != 0
    assert verdict(said)["verdict"] == "host-managed"

    assert "nvidia_drm" in modules
    assert all(Path("/sys/module", line.split()[0]).exists() for line in modules.splitlines())
    assert user.is_undisturbed()
    assert not stage.was_cordoned() and not stage.cluster.is_cordoned()


def test_an_upgrade_with_one_holder_and_one_bystander(stage):
    stage.install_driver("535")
    holder = stage.node.start_pod("holder", stage.holder_spec())
    # It was given a GPU, and has not opened it.
    bystander = stage.node.start_pod("bystander", pod_spec(gpus=stage.host.gpus[2].uuid))

    stage.start_driver_pod("550", "--timeout=1800", "--evict-unmanaged")
    result, said = stage.prepared()
    assert result["evicted"] == ["default/holder"]
    assert "waiting for pod default/holder" in said
    assert stage.host.initstate is None
    holder.wait_until_gone()
    assert bystander.is_undisturbed()
    assert stage.was_cordoned() and not stage.cluster.is_cordoned()

    stage.install_driver("550")
    assert stage.cuda_of_a_new_pod() == 12040


def test_force_ends_a_stuck_pod_and_the_device_plugin_stays_away(stage):
    stage.install_driver("535")
    stage.cluster.patch("Node", NODE, {"metadata": {"labels": {PLUGIN_LABEL: "true"}}})
    spec = {**stage.holder_spec(), "nodeSelector": {PLUGIN_LABEL: "true"}}
    plugin = stage.start_set("DaemonSet", "plugin", spec)
    stuck = stage.start_stubborn_set()

    stage.start_driver_pod("550", "--timeout=30", "--force")
    result, said = stage.prepared()
    assert "default/db-0: it is terminating, with a grace period of 3600 s" in said
    assert result["evicted"] == ["default/db-0", f"default/{plugin.name}"]
    assert stage.host.initstate is None
    stuck.wait_until_gone()
    assert not stage.cluster.is_cordoned()

    stage.install_driver("550")
    assert stage.node.daemon("app=plugin", "default", plugin).report().cuda_version == 12040


def test_the_node_reboots_with_a_pod_stuck_in_terminating(stage):
    cluster = stage.cluster
    stage.install_driver("535")
    stuck = stage.start_stubborn_set()
    cluster.patch("Pod", stuck.name, {"metadata": {"finalizers": ["example.com/stuck"]}})
    stage.start_driver_pod("550", "--timeout=3000")

    def is_terminating():
        return "deletionTimestamp" in cluster.get("Pod", stuck.name)["metadata"]

    stage.node.wait_for(is_terminating, "the eviction")
    stage.node.power_off()
    stage.remove_driver()
    assert cluster.is_cordoned()
    cluster.delete("Event")
    stage.node.boot()

    result, said = stage.prepared()
    assert result["verdict"] == "install"
    assert "waiting for pod" not in said
    assert is_terminating()
    assert not stage.was_cordoned() and not cluster.is_cordoned()
    stage.install_driver("550")
    assert stage.cuda_of_a_new_pod() == 12040
    cluster.patch("Pod", stuck.name, {"metadata": {"finalizers": None}})


def test_the_operators_driver_pod_from_nouveau_to_a_changed_module_option(stage, request):
    node, cluster = stage.node, stage.cluster
    operator = Operator(stage.host, node)
    request.addfinalizer(operator.remove)
    sh("insmod", parts.path("kernel-module") / "nouveau.ko")
    operator.deploy_driver(digest())
    how, said = operator.await_driver()
    assert how == "installed" and "unloaded nouveau" in said

    operator.deploy_operand("device-plugin", stage.holder_spec())
    cluster.create("Pod", "bystander", spec=pod_spec(gpus=stage.host.gpus[2].uuid))
    holder = stage.start_set("StatefulSet", "trainer", stage.holder_spec())
    plugin, bystander = operator.operand("device-plugin"), node.running("bystander")
    module = Path("/sys/module/nvidia").stat().st_ino

    operator.deploy_driver(digest())
    how, said = operator.await_driver()
    assert how == "skipped" and "cordoned" not in said
    assert holder.is_undisturbed() and Path("/sys/module/nvidia").stat().st_ino == module
    plugin = operator.operand("device-plugin", plugin)

    operator.deploy_driver(digest(module_option="NVreg_EnableGpuFirmware=0"))
    how, said = operator.await_driver()
    assert how == "installed" and "unloaded nvidia\n" in said
    assert Path("/sys/module/nvidia").stat().st_ino != module
    assert not holder.is_alive() and not plugin.is_alive() and bystander.is_undisturbed()
    assert operator.labels()[f"{DEPLOY}device-plugin"] == "true" and not cluster.is_cordoned()
    assert node.daemon("app=trainer", "default", holder).report().cuda_version == 12040
