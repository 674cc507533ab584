"""The chart's life on a real kubelet and containerd, with a simulated module.

The scenes share one node, and each leaves the chart installed.
"""

import contextlib
import json
import os
import re
import shutil
import sys
import threading
import tomllib
from pathlib import Path

import pytest
import yaml

from hook.kube.cordon import ANNOTATION, MARKER, Mark
from tests.lab import kube, kube_node
from tests.lab.base import BUNDLE, CHECKOUT, STATE, run, sh, write
from tests.lab.host import CONFIG
from tests.lab.kube import NAMESPACE, NODE
from tests.lab.kube_node import pod_spec

pytestmark = [pytest.mark.labs("v2-systemd"), pytest.mark.parts("kubernetes", "containerd")]

HOME = Path("/opt/gpuhook")
SHIM = HOME / "current/bin/gpuhook-runtime"
VALIDATORS = Path("/run/nvidia/validations/toolkit-ready")
PLUGINS_CTK = Path("/usr/bin/nvidia-ctk")


@pytest.fixture(scope="module")
def node(shared_host):
    shared_host.reset()
    with kube.Cluster(controllers=True, scheduler=True) as cluster, kube_node.Node(cluster) as node:
        node.early = node.start_pod("early", pod_spec())
        cluster.install_chart()
        node.gpuhook_pod()
        yield node


@contextlib.contextmanager
def gpu_pod(node, gpu, name):
    """A pod that must never be denied its GPU, nor disturbed, until the block ends."""
    other = (gpu.minor + 1) % 8
    command = ("probe", "watch", f"/dev/nvidia{gpu.minor}", f"/probe/nvidia{other}")
    pod = node.start_pod(name, pod_spec(*command, gpus=gpu.uuid))
    pod.counts()
    yield pod
    assert pod.counts()[1:] == (0, 0)
    assert pod.is_undisturbed()
    pod.delete()


@contextlib.contextmanager
def calling_the_runtime():
    """As containerd may, at any moment of the block."""
    results, done = [], threading.Event()

    def call():
        while not done.wait(0.1):
            try:
                results.append(run(SHIM.with_name("gpuhook"), "--version").stdout[:7])
                results.append(run(SHIM, "--version").returncode)
            except OSError as error:
                results.append(str(error))

    caller = threading.Thread(target=call)
    caller.start()
    try:
        yield
    finally:
        done.set()
        caller.join()
    assert set(results) == {"gpuhook", 0}


def test_the_install_gives_pods_their_gpu(node, shared_host):
    plugins = tomllib.loads(kube_node.CONFIG.read_text())["plugins"]
    options = plugins["io.containerd.cri.v1.runtime"]["containerd"]["runtimes"]["nvidia"]["options"]
    assert options == {"BinaryName": str(SHIM), "SystemdCgroup": True}
    assert PLUGINS_CTK.samefile(HOME / "current/compat/nvidia-ctk")
    assert not VALIDATORS.exists()
    assert node.early.is_undisturbed()
    gpu = shared_host.gpus[2]
    with gpu_pod(node, gpu, "first") as pod:
        report = pod.report()
        assert report.present_minors == report.allowed_minors == {gpu.minor}
        assert report.cuda_version == 12040


def test_the_pod_posts_events_with_its_one_right(node):
    cluster = node.cluster
    assert cluster.rights("gpuhook") == {("create", "events")}
    assert cluster.rights("gpuhook", NAMESPACE) == set()
    node.wait_for(lambda: cluster.events("GPUDriverReady"), "the driver's Event")
    cluster.create("Pod", "greedy", spec={**pod_spec(gpus="99"), "nodeName": NODE})
    [event, *_] = node.wait_for(lambda: cluster.events("GPUStartRefused"), "the refusal's Event")
    cluster.delete("Pod", "greedy")
    assert "99: unknown device" in event["message"]
    assert "GPUStartRefused" in cluster.kubectl("describe", "node", NODE)


def test_gpuhook_can_be_run_through_the_pod(node, shared_host):
    found = json.loads(node.gpuhook_pod().exec("gpuhook", "watch", "--once", "--json"))
    assert (found["state"], found["version"]) == ("ready", shared_host.version)


def test_a_restart_of_the_pod_disturbs_nothing(node, shared_host):
    engine, old = node.engine_pid(), node.gpuhook_pod()
    with gpu_pod(node, shared_host.gpus[0], "steady"), calling_the_runtime():
        old.delete()
        assert "is already" in node.gpuhook_pod(other_than=old).logs("gpuhook")
    assert node.engine_pid() == engine


def import_variant(node, tag):
    """The image of a release whose bundle differs by one file."""
    bundle, archive = STATE / "variant", STATE / "variant.tar"
    shutil.copytree(BUNDLE, bundle, symlinks=True)
    (bundle / "_internal/variant").write_text(tag)
    node.import_image(kube_node.build_image(bundle, archive, f"localhost/gpuhook:{tag}"))
    shutil.rmtree(bundle)
    archive.unlink()


def test_an_upgrade_and_its_rollback_disturb_nothing(node, shared_host):
    engine, first, pod = node.engine_pid(), (HOME / "current").resolve(), node.gpuhook_pod()
    import_variant(node, "second")
    (long_unused := HOME / "bundles/0.0.1-0123456789ab").mkdir()
    with gpu_pod(node, shared_host.gpus[0], "before") as before, calling_the_runtime():
        node.cluster.install_chart(image={"tag": "second"})
        pod = node.gpuhook_pod(other_than=pod)
        assert (HOME / "current/_internal/variant").exists()
        assert first.exists() and not long_unused.exists()
        assert before.exec("echo", "still here") == "still here\n"
        with gpu_pod(node, shared_host.gpus[1], "after"):
            node.cluster.install_chart()
            node.gpuhook_pod(other_than=pod)
    assert (HOME / "current").resolve() == first
    assert node.engine_pid() == engine


def test_an_upgrade_turns_the_default_on_and_off(node, shared_host):
    gpu, daemon, plain = shared_host.gpus[5], node.gpuhook_pod(), kube_node.CONFIG.read_text()
    classless = pod_spec(gpus=gpu.uuid)
    del classless["runtimeClassName"]
    node.cluster.install_chart(setAsDefault=True)
    daemon = node.gpuhook_pod(other_than=daemon)
    while_on = node.start_pod("while-on", classless)
    node.cluster.install_chart()
    node.gpuhook_pod(other_than=daemon)
    while_off = node.start_pod("while-off", classless)

    assert kube_node.CONFIG.read_text() == plain
    assert while_off.report().allowed_minors == set()
    assert while_on.report().allowed_minors == {gpu.minor}
    assert while_on.is_undisturbed() and while_on.exec("echo", "here") == "here\n"
    while_on.delete()
    while_off.delete()


def test_starts_do_not_depend_on_the_daemonset(node, shared_host):
    old = node.gpuhook_pod()
    node.cluster.delete("DaemonSet", "gpuhook", NAMESPACE)
    old.wait_until_gone()
    with gpu_pod(node, shared_host.gpus[4], "alone"):
        pass
    node.cluster.install_chart()
    node.gpuhook_pod()


@pytest.fixture
def driver_account(node):
    cluster = node.cluster
    cluster.install_chart(eviction={"enabled": True})
    node.wait_for(lambda: ("patch", "nodes") in cluster.rights("gpuhook-driver"), "its rights")


@pytest.mark.usefixtures("driver_account")
def test_the_operators_call_reaches_prepare_with_the_pods_own_token(node, shared_host):
    cluster = node.cluster
    left_by_a_crash = {
        "metadata": {"annotations": {ANNOTATION: Mark(cordoned=True).encode()}},
        "spec": {"unschedulable": True},
    }
    cluster.patch("Node", f"{NODE}?fieldManager=gpuhook", left_by_a_crash)
    marker = {**json.loads(Mark(cordoned=True).encode()), "node": NODE}
    write(MARKER, json.dumps(marker))
    spec = kube_node.driver_pod_spec()
    [manager] = spec["initContainers"]
    manager.update(command=["driver-manager"], args=["uninstall_driver"])
    manager["env"].append({"name": "DRIVER_VERSION", "value": shared_host.version})
    cluster.create("Pod", "driver", NAMESPACE, spec={**spec, "nodeName": NODE})
    status, said = node.failed_prepare("driver")
    cluster.delete("Pod", "driver", NAMESPACE)
    assert "host-managed" in said
    assert status == 3
    assert not cluster.is_cordoned()
    assert not os.path.exists(MARKER)


@pytest.mark.usefixtures("driver_account")
def test_a_pod_that_cannot_reach_the_node_is_told_why(node):
    for name, change in ("blind", {"hostPID": False}), ("weak", {}):
        spec = {**kube_node.driver_pod_spec("--version=1.2"), "nodeName": NODE, **change}
        spec["initContainers"][0]["securityContext"] = {"privileged": name != "weak"}
        node.cluster.create("Pod", name, NAMESPACE, spec=spec)
        assert "`hostPID: true`" in node.failed_prepare(name)[1]
        node.cluster.delete("Pod", name, NAMESPACE)


def uninstall(node):
    node.cluster.helm("uninstall", "gpuhook")
    assert kube_node.CONFIG.read_text() == kube_node.CONTAINERD_CONFIG
    assert not os.path.lexists(PLUGINS_CTK)
    assert not CONFIG.exists()
    assert not list(Path("/etc/systemd/system").glob("gpuhook*"))
    assert not list(Path("/usr/local/bin").glob("nvidia*"))
    assert not list(Path("/run/cdi").glob("*"))
    node.wait_for(lambda: not node.cluster.list("Pod", NAMESPACE), "the chart's pods to go")
    assert node.early.is_undisturbed()


def test_an_uninstall_leaves_the_node_as_it_was(node):
    old = node.gpuhook_pod()
    config = '# $(NODE_NAME)\n[gpuhook]\non-unavailable = "cpu"\n'
    values = {"readyFile": str(VALIDATORS), "linkDirectory": "/usr/local/sbin", "enableCdi": True}
    node.cluster.install_chart(config=config, **values)
    assert "left to the GPU Operator" in node.gpuhook_pod(other_than=old).logs("gpuhook")
    assert not VALIDATORS.exists()
    assert "enable_cdi = true" in kube_node.CONFIG.read_text()
    write(VALIDATORS, "")
    assert CONFIG.read_text().endswith('\n# $(NODE_NAME)\n[gpuhook]\non-unavailable = "cpu"\n')
    uninstall(node)
    VALIDATORS.unlink()
    assert not HOME.exists()
    assert not Path("/var/lib/gpuhook/store").exists()
    assert node.cluster.get("RuntimeClass", "nvidia") is None
    node.cluster.install_chart()
    node.gpuhook_pod()


def test_a_pod_outlives_the_uninstall_and_can_still_be_stopped(node, shared_host):
    with gpu_pod(node, shared_host.gpus[0], "survivor") as pod:
        uninstall(node)
        assert pod.report().cuda_version == 12040
    sh("systemd-tmpfiles", "--boot", "--remove", "/etc/tmpfiles.d/gpuhook-removed.conf")
    assert os.listdir(HOME) == []
    assert not Path("/etc/tmpfiles.d/gpuhook-removed.conf").exists()
    node.cluster.install_chart()
    node.gpuhook_pod()


def test_a_refused_uninstall_says_why_and_is_finished_on_the_node(node):
    node.cluster.install_chart(uninstall={"timeoutSeconds": 1})
    node.gpuhook_pod()
    installed = kube_node.CONFIG.read_text()
    table = 'plugins."io.containerd.cri.v1.runtime".containerd.runtimes.mine'
    write(kube_node.CONFIG, f'{installed}\n[{table}]\noptions.BinaryName = "{SHIM}"\n')
    # The hook's objects without Helm, which would delete the pod at a moment of its own choosing.
    hooks = write(STATE / "hooks.yaml", node.cluster.helm("get", "hooks", "gpuhook"))
    node.cluster.helm("uninstall", "gpuhook", "--no-hooks")
    node.cluster.kubectl("apply", "-f", hooks)

    def has_failed():
        return any("would still call" in str(pod) for pod in node.cluster.list("Pod", NAMESPACE))

    node.wait_for(has_failed, "the uninstaller's refusal")
    kubeconfig = kube.write_kubeconfig(STATE / "waiter", node.cluster.token("gpuhook-uninstall"))
    command = ("node", "await", "--timeout=1", f"{NAMESPACE}/gpuhook-uninstall")
    said = run(BUNDLE / "bin/gpuhook", *command, env={"KUBECONFIG": kubeconfig}).stderr
    assert re.search(f"{NODE}: .*{kube_node.CONFIG} would still call gpuhook-runtime", said)
    assert PLUGINS_CTK.exists()
    node.cluster.kubectl("delete", "--cascade=foreground", "-f", hooks)

    write(kube_node.CONFIG, installed)
    sh(HOME / "current/bin/gpuhook", "node", "uninstall")
    assert kube_node.CONFIG.read_text() == kube_node.CONTAINERD_CONFIG
    node.cluster.install_chart()
    node.gpuhook_pod()


def test_the_files_stay_for_an_engine_that_cannot_be_restarted(node):
    old = node.gpuhook_pod()
    node.cluster.helm("uninstall", "gpuhook", "--no-hooks")
    old.wait_until_gone()
    command = (HOME / "current/bin/gpuhook", "node", "uninstall")
    unsafe = write("/run/systemd/system/containerd.service.d/z.conf", "[Service]\nKillMode=mixed")
    sh("systemctl", "daemon-reload")
    said = run(*command).stderr
    unsafe.unlink()
    sh("systemctl", "daemon-reload")
    assert f"containerd may call {HOME} until restarted" in said
    assert SHIM.exists()
    sh(*command)
    assert not HOME.exists()
    node.cluster.install_chart()
    node.gpuhook_pod()


def test_pods_start_after_the_default_runtime_is_uninstalled(node):
    old = node.gpuhook_pod()
    node.cluster.install_chart(setAsDefault=True)
    node.gpuhook_pod(other_than=old)
    uninstall(node)
    node.start_pod("afterwards", pod_spec()).delete()
    node.cluster.install_chart()
    node.gpuhook_pod()


def test_a_thread_does_not_bar_the_way_onto_the_node():
    script = """if True:
        import os, threading
        from hook.node.enter import enter
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        enter([os.open("/proc/1/ns/mnt", os.O_RDONLY)])
        print(os.readlink("/proc/self/ns/mnt"))"""
    entered = sh("unshare", "--mount", sys.executable, "-c", script, cwd=CHECKOUT)
    assert entered.strip() == os.readlink("/proc/1/ns/mnt")


def test_a_leftover_uninstaller_spares_a_new_install(node):
    hooks = node.cluster.helm("get", "hooks", "gpuhook")
    (leftover := STATE / "leftover.yaml").write_text(hooks)
    node.cluster.kubectl("apply", "-f", leftover)
    pod = node.daemon("app.kubernetes.io/component=uninstall")
    assert "so gpuhook stays" in pod.logs("uninstall")
    assert SHIM.exists()
    node.cluster.kubectl("delete", "-f", leftover)


def test_openshift_may_admit_every_pod(node):
    def rendered(*options):
        text = node.cluster.helm("template", "gpuhook", kube.CHART, *options)
        return [one for one in yaml.safe_load_all(text) if one]

    assert "openshift" not in str(rendered())
    objects = rendered("--api-versions=security.openshift.io/v1", "--set=eviction.enabled=true")
    roles = {one["metadata"]["name"] for one in objects if "openshift" in str(one.get("rules"))}
    bindings = [one for one in objects if one.get("roleRef", {}).get("name") in roles]
    admitted = {subject["name"] for one in bindings for subject in one["subjects"]}
    assert len(admitted) == 3
    assert admitted == {
        one["metadata"]["name"] for one in objects if one["kind"] == "ServiceAccount"
    }


def test_the_image_is_the_same_at_every_build(tmp_path):
    again = kube_node.build_image(BUNDLE, tmp_path / "again.tar")
    assert again.read_bytes() == (CHECKOUT / "dist/gpuhook-image.tar").read_bytes()
