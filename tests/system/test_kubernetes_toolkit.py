"""gpuhook's image in the GPU Operator's toolkit pod, on a real kubelet and containerd."""

import fcntl
import json
import os
import tomllib
import urllib.request
from pathlib import Path

import pytest

from tests.lab import kube, kube_node, kube_plugin, system
from tests.lab import operator_toolkit as operator
from tests.lab.base import sh
from tests.lab.host import CONFIG
from tests.lab.kube_node import pod_spec
from tests.lab.operator_toolkit import HANDLERS, MANAGEMENT_SPEC, ROOT, TOOLKIT
from tests.system.test_kubernetes_chart import import_variant

pytestmark = [pytest.mark.labs("v2-systemd"), pytest.mark.parts("kubernetes", "containerd")]

HOME = ROOT / "gpuhook"
HARDENED = {
    "ACCEPT_NVIDIA_VISIBLE_DEVICES_ENVVAR_WHEN_UNPRIVILEGED": "false",
    "ACCEPT_NVIDIA_VISIBLE_DEVICES_AS_VOLUME_MOUNTS": "true",
}
DEFAULTS = {**operator.ON_CONTAINERD, **operator.WITH_CDI}


@pytest.fixture
def node(host):
    host.uninstall()
    driver = host.install(root=operator.DRIVER_ROOT)
    operator.validate_driver()
    operator.write_plugins_spec(host, driver)
    host.cleanups.callback(system.remove, ROOT, "/var/lib/gpuhook/install.json", "/run/containers")
    with kube.Cluster() as cluster, kube_node.Node(cluster) as node:
        for name in HANDLERS:
            cluster.create("RuntimeClass", name, handler=name)
        yield node


def start_toolkit(node, variables, **options):
    spec = {**operator.pod_spec(variables, **options), "nodeName": kube.NODE}
    node.cluster.create("Pod", "toolkit", spec=spec)
    return node.running("toolkit")


def said(pod, words):
    pod.node.wait_for(lambda: words in pod.logs("main"), f"the toolkit to say {words!r}")
    return pod.logs("main")


def workload(node, gpu, name):
    """It has its GPU from the device plugin's spec, and keeps trying that one and another."""
    request = f"/var/run/nvidia-container-devices/cdi/{operator.PLUGIN_KIND}/{gpu.uuid}"
    spec = pod_spec(
        *("probe", "watch", f"/dev/nvidia{gpu.minor}", f"/probe/nvidia{(gpu.minor + 1) % 8}"),
        volumeMounts=[{"name": "gpu", "mountPath": request}],
    )
    volumes = [{"name": "gpu", "hostPath": {"path": "/dev/null"}}]
    return node.start_pod(name, {**spec, "runtimeClassName": "nvidia", "volumes": volumes})


def is_well(pod):
    return pod.counts()[1:] == (0, 0) and pod.is_undisturbed() and pod.exec("echo", "a") == "a\n"


def test_adoption_and_the_way_back(node, host):
    nvidias = operator.NvidiasToolkit(node)
    nvidias.start()
    old = workload(node, host.gpus[0], "old")

    # A pod that is deleted by force may still run when its successor starts.
    toolkit = start_toolkit(node, {**DEFAULTS, **HARDENED})
    said(toolkit, "waiting for the toolkit that holds")
    nvidias.stop()
    node.start_pod("between", pod_spec(grace=0))
    assert "containerd: restarted" in said(toolkit, "is in place")
    runtimes = operator.runtimes_in(tomllib.loads(kube_node.CONFIG.read_text()))
    assert {name: runtimes[name]["options"] for name in HANDLERS} == {
        name: {"BinaryName": path, "SystemdCgroup": True} for name, path in HANDLERS.items()
    }
    assert not operator.DROP_IN.exists()
    assert os.listdir("/run/nvidia/validations") == ["driver-ready"]
    assert (operator.DRIVER_ROOT / "dev/nvidia-uvm").stat().st_rdev == os.stat(
        "/dev/nvidia-uvm"
    ).st_rdev
    with operator.PID_FILE.open() as pid_file, pytest.raises(BlockingIOError):
        fcntl.flock(pid_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert is_well(old)

    admin = {"capabilities": {"add": ["SYS_ADMIN"]}}
    operand = node.start_pod("operand", pod_spec(gpus="all", securityContext=admin))
    report = operand.report()
    assert report.present_minors == report.allowed_minors == {*range(8)}
    assert report.cuda_version == 12040
    assert len(operand.exec("ls", "/proc/driver/nvidia/gpus").split()) == 8
    assert node.start_pod("greedy", pod_spec(gpus="all")).report().allowed_minors == set()
    new = workload(node, host.gpus[1], "new")
    report = new.report()
    assert (report.allowed_minors, report.cuda_version) == ({host.gpus[1].minor}, 12040)

    # The resident follows the nodes, and watches.
    host.make_node("/dev/nvidia-caps/nvidia-cap7", host.majors["nvidia-caps"], 7)
    node.wait_for(lambda: "nvidia-cap7" in MANAGEMENT_SPEC.read_text(), "the spec to follow")
    said(toolkit, "is ready")
    assert b"gpuhook_" in urllib.request.urlopen("http://127.0.0.1:9412/metrics").read()

    engine, files = node.engine_pid(), kube_node.CONFIG.read_text()
    toolkit.delete()
    assert (
        node.start_pod("alone", pod_spec(gpus="all", securityContext=admin)).report().cuda_version
    )
    toolkit = start_toolkit(node, {**DEFAULTS, **HARDENED})
    assert "containerd: unchanged" in said(toolkit, "is in place")
    assert (node.engine_pid(), kube_node.CONFIG.read_text()) == (engine, files)

    toolkit.delete()
    nvidias.start()
    back = workload(node, host.gpus[2], "back")
    assert "gpuhook" not in (back.bundle / "config.json").read_text()
    sh("systemctl", "daemon-reload")
    assert is_well(old) and is_well(new) and is_well(back)
    new.delete()
    nvidias.stop()
    node.start_pod("last", pod_spec(grace=0))


@pytest.mark.slow
def test_without_cdi_through_an_upgrade_and_a_removal(node, host):
    gpu, original = host.gpus[5], kube_node.CONFIG.read_text()
    toolkit = start_toolkit(node, operator.ON_CONTAINERD)
    said(toolkit, "is in place")
    assert not MANAGEMENT_SPEC.exists()
    classless = pod_spec(
        "probe", "watch", f"/dev/nvidia{gpu.minor}", "/probe/nvidia1", gpus=gpu.uuid
    )
    del classless["runtimeClassName"]
    job = node.start_pod("job", classless)
    assert job.report().cuda_version == 12040

    engine = node.engine_pid()
    import_variant(node, "second")
    toolkit.delete()
    toolkit = start_toolkit(node, operator.ON_CONTAINERD, tag="second")
    said(toolkit, "is in place")
    assert (HOME / "current/_internal/variant").exists()
    assert node.engine_pid() == engine and is_well(job)
    doctor = json.loads(toolkit.exec(HOME / "current/bin/gpuhook", "doctor", "--json"))
    assert "containerd is set up, with gpuhook as its default" in str(doctor)

    toolkit.delete()
    toolkit = start_toolkit(node, DEFAULTS)
    assert "containerd: restarted" in said(toolkit, "is in place")
    classless["containers"][0]["command"] = []
    assert node.start_pod("later", classless).report().allowed_minors == set()
    toolkit.delete()

    uninstall = (HOME / "current/bin/gpuhook", "node", "uninstall", f"--directory={HOME}")
    sh(*uninstall)
    assert kube_node.CONFIG.read_text() == original
    assert not CONFIG.exists() and not MANAGEMENT_SPEC.exists()
    assert Path(HANDLERS["nvidia"]).exists()
    job.delete()
    sh(*uninstall)
    assert not HOME.exists() and not [*TOOLKIT.glob("nvidia*")]
    assert not Path("/etc/tmpfiles.d/gpuhook-removed.conf").exists()
    node.start_pod("afterwards", pod_spec(grace=0))


@pytest.mark.slow
def test_the_charts_device_plugin_beside_the_toolkit(host):
    host.uninstall()
    host.install(root=operator.DRIVER_ROOT)
    operator.validate_driver()
    host.cleanups.callback(system.remove, ROOT, "/var/lib/gpuhook/install.json", "/run/containers")
    with (
        kube.Cluster(controllers=True, scheduler=True) as cluster,
        kube_plugin.Node(cluster) as node,
    ):
        said(start_toolkit(node, DEFAULTS), "is in place")
        engine = node.engine_pid()
        cluster.install_chart(devicePlugin={"enabled": True}, setUpNodes=False, directory=str(HOME))
        node.await_offer({kube_plugin.GPU: (8, 8)})
        report = node.schedule("job", {kube_plugin.GPU: 2}).report()
        assert (len(report.allowed_minors), report.cuda_version) == (2, 12040)
        cluster.helm("uninstall", "gpuhook")
        assert node.engine_pid() == engine and (HOME / "current").exists()
