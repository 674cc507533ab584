"""gpuhook as the GPU Operator's driver manager, with the real API server, kubelet and containerd.

The module is simulated, and a pod holds it by opening /dev/full. Where it must be unloaded, the
manager runs from the source with that one system call replaced. The guest has the real unload.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hook.kube.cordon import ANNOTATION, PAUSED
from tests.lab import kube, kube_node, system
from tests.lab.base import CHECKOUT, DEADLINE, write
from tests.lab.kube import NODE
from tests.lab.kube_driver_pod import (
    ACCOUNT,
    DEPLOY,
    PID_FILE,
    PROGRESS,
    ROOT,
    STATE_FILE,
    VARIABLES,
    Operator,
    digest,
)
from tests.lab.kube_node import pod_spec
from tests.system.driver_tools import pci_devices, spawn

pytestmark = [pytest.mark.labs("v2-systemd"), pytest.mark.parts("kubernetes", "containerd")]

SETTINGS, CHANGED = digest(), digest(module_option="NVreg_EnableGpuFirmware=0")
MODULE = Path("/sys/module/nvidia")
MANAGER = """
import errno, os, shutil, sys
from hook import main
from hook.upgrade import unloading

def delete_module(name):
    if not name or "UNLOAD_FAILS" in os.environ:
        return errno.EIO if name else errno.ENOENT
    shutil.rmtree(f"/sys/module/{name}")
    if name == "nvidia":
        shutil.rmtree("/proc/driver/nvidia")
    return 0

unloading._delete_module = delete_module
sys.argv = ["gpuhook", "node", "driver-manager", "--on-node", "uninstall_driver"]
main.main()
"""


@pytest.fixture(scope="module")
def node(shared_host):
    shared_host.reset()
    with kube.Cluster(controllers=True, scheduler=True) as cluster, kube_node.Node(cluster) as node:
        yield node


@pytest.fixture
def operator(host, node):
    host.uninstall()
    write(pci_devices(host) / host.gpus[0].bus_id / "drm/renderD128/dev", "1:7\n")
    operator = Operator(host, node)
    yield operator
    for kind in ("StatefulSet", "Pod"):
        node.cluster.delete(kind, grace=1)
    operator.remove()
    node.wait_for(lambda: not node.cluster.list("Pod"), "the workloads to go")


def holding(on_term="exit", **options):
    return pod_spec(
        "sh",
        "-c",
        f"exec 3</dev/full; trap '{on_term}' TERM; while :; do sleep 9 & wait; done",
        **options,
    )


def create_set(cluster, name, spec):
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": spec}
    cluster.create(
        "StatefulSet", name, spec={"selector": {"matchLabels": labels}, "template": template}
    )


def start_manager(host, cluster, **variables):
    kubeconfig = kube.write_kubeconfig(host.scratch / "kubeconfig", cluster.token(ACCOUNT))
    env = {**VARIABLES, "NODE_NAME": NODE, "KUBECONFIG": kubeconfig, **variables}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    env.setdefault("DRIVER_CONFIG_DIGEST", CHANGED)
    return spawn(host, sys.executable, "-B", "-c", MANAGER, cwd=CHECKOUT, env=env, **options)


def run_manager(host, cluster, status, **variables):
    process = start_manager(host, cluster, **variables)
    said = process.communicate(timeout=DEADLINE)[0]
    print(said)
    assert process.returncode == status
    return said


def leave_a_driver_behind(host):
    """As a driver container does that ends while its module is held."""
    host.install(root=ROOT)
    write(PID_FILE, "1\n")
    write(STATE_FILE, f"{SETTINGS}\n")


def is_restored(operator):
    node = operator.cluster.get("Node", NODE)
    is_marked = ANNOTATION in node["metadata"].get("annotations", {})
    is_paused = any(PAUSED in value for value in node["metadata"]["labels"].values())
    return not (is_marked or is_paused or node["spec"].get("unschedulable"))


def test_a_restart_with_the_same_settings_evicts_nothing(host, node, operator):
    host.unload()
    operator.deploy_driver(SETTINGS)
    operator.deploy_operand("device-plugin", holding())
    node.cluster.create("Pod", "user", spec=holding())
    how, said = operator.await_driver()
    assert how == "installed" and "install: no driver is loaded" in said
    plugin, user = operator.operand("device-plugin"), node.running("user")
    write(MODULE / "refcnt", "4\n")
    module = MODULE.stat().st_ino

    operator.deploy_driver(SETTINGS)
    how, said = operator.await_driver()
    assert how == "skipped"
    assert re.search(f"(?s){plugin.name} to stop.*unmounted the old driver root.*reuse: ", said)
    assert user.is_undisturbed() and MODULE.stat().st_ino == module
    assert not plugin.is_alive() and operator.operand("device-plugin", plugin)
    assert "cordoned" not in said and is_restored(operator)


def test_changed_settings_cost_only_the_holders(host, node, operator):
    cluster = node.cluster
    leave_a_driver_behind(host)
    operator.label({"example.com/monitor": "v2", f"{DEPLOY}dcgm": "false"})
    host.cleanups.callback(operator.label, {"example.com/monitor": None})
    for name in ("device-plugin", "dra-driver"):
        operator.deploy_operand(name, holding())
    create_set(cluster, "trainer", holding())
    cluster.create("Pod", "bystander", spec=pod_spec())
    scratch = {"volumes": [{"name": "scratch", "emptyDir": {}}]}
    cluster.create("Pod", "notebook", spec={**holding(), **scratch})
    plugin, dra = map(operator.operand, ("device-plugin", "dra-driver"))
    trainer, notebook, bystander = map(node.running, ("trainer-0", "notebook", "bystander"))
    labels = operator.labels()

    operator.use_upgrade_controller(True)
    said = run_manager(host, cluster, 4)
    assert "pod default/notebook, pod default/trainer-0; evicting is left to the operator" in said
    operator.use_upgrade_controller(False)
    said = run_manager(host, cluster, 4)
    assert "notebook has no controller" in said and "notebook would lose its emptyDir" in said
    assert all(pod.is_undisturbed() for pod in (plugin, dra, trainer, notebook))
    assert "cordoned" not in said

    consent = {"DRAIN_USE_FORCE": "true", "DRAIN_DELETE_EMPTYDIR_DATA": "true"}
    said = run_manager(
        host, cluster, 0, NODE_LABEL_FOR_GPU_POD_EVICTION="example.com/monitor", **consent
    )
    order = ("^gpuhook: cordoned", "trainer-0", plugin.name, dra.name, "unloaded nvidia$")
    assert re.search("(?ms)" + ".*".join((*order, "unmounted", "uncordoned")), said)
    assert "restored the node label example.com/monitor" in said
    assert not any(pod.is_alive() for pod in (plugin, dra, trainer, notebook))
    assert bystander.is_undisturbed() and is_restored(operator) and operator.labels() == labels
    assert not any((MODULE.exists(), os.path.ismount(ROOT), PID_FILE.exists(), STATE_FILE.exists()))


@pytest.mark.slow
def test_the_node_is_restored_after_a_failure_a_signal_and_a_kill(host, node, operator):
    cluster = node.cluster
    leave_a_driver_behind(host)
    # The operand takes until the test lets it go, so that the manager can be caught waiting.
    operator.deploy_operand("device-plugin", holding(on_term="", grace=3600))
    plugin = operator.operand("device-plugin")

    def caught_waiting():
        create_set(cluster, "trainer", holding())
        node.running("trainer-0")
        process = start_manager(host, cluster)
        assert any(f"{plugin.name} to stop" in line for line in process.stdout)
        assert cluster.is_cordoned() and operator.labels()[f"{DEPLOY}device-plugin"] == PAUSED
        cluster.delete("StatefulSet", "trainer")
        node.wait_for(lambda: not cluster.list("Pod"), "the trainer to go")
        return process

    process = caught_waiting()
    process.terminate()
    assert process.wait(DEADLINE) == 1 and is_restored(operator)

    caught_waiting().kill()
    assert not is_restored(operator)
    os.kill(plugin.pid, 9)
    # As NVIDIA's manager leaves it when it is killed.
    operator.label({f"{DEPLOY}dcgm": PAUSED})
    assert "cannot unload" in run_manager(host, cluster, 1, UNLOAD_FAILS="1")
    assert is_restored(operator) and operator.labels()[f"{DEPLOY}dcgm"] == "true"
    assert os.path.ismount(ROOT) and STATE_FILE.exists()


@pytest.mark.slow
def test_a_reboot_with_a_pod_stuck_in_terminating(host, node, operator):
    cluster = node.cluster
    leave_a_driver_behind(host)
    create_set(cluster, "db", holding(on_term="", grace=3600))
    operator.deploy_operand("dra-driver", pod_spec())
    node.running("db-0")
    operator.operand("dra-driver")
    cluster.patch("Pod", "db-0", {"metadata": {"finalizers": ["example.com/stuck"]}})
    process = start_manager(host, cluster)
    assert any("default/db-0: it is terminating" in line for line in process.stdout)
    process.kill()
    node.power_off()
    host.unload()
    assert cluster.is_cordoned()
    node.boot()

    operator.deploy_driver(CHANGED)
    how, said = operator.await_driver()
    assert how == "installed" and "db-0" not in said
    assert "deletionTimestamp" in cluster.get("Pod", "db-0")["metadata"]
    assert "uncordoned" in said and is_restored(operator)
    cluster.patch("Pod", "db-0", {"metadata": {"finalizers": None}})


@pytest.mark.parametrize("is_loaded", [pytest.param(True, marks=pytest.mark.slow), False])
def test_the_driver_pod_leaves_a_node_that_has_its_own_driver(host, node, operator, is_loaded):
    host.install()
    index = Path("/lib/modules", os.uname().release, "modules.dep")
    write(index, "updates/dkms/nvidia-current.ko.xz: kernel/drivers/gpu/drm/drm.ko\n")
    host.cleanups.callback(system.remove, index)
    if not is_loaded:
        host.unload()
    operator.deploy_driver(SETTINGS)
    label = f"{DEPLOY}driver"
    node.wait_for(lambda: operator.labels()[label] == "pre-installed", "the node to be labelled")
    node.wait_for(lambda: not operator.driver_pods(), "the driver pod to leave")
    assert MODULE.exists() == is_loaded and not PROGRESS.exists()
