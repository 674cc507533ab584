"""What gpuhook's pods do to a node, with no cluster: other engines, and the plugin's containers."""

import json
import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.lab import engines as lab_engines
from tests.lab import operator_toolkit as operator
from tests.lab import spec, system
from tests.lab.base import BUNDLE, checked, run, sh, wait_for, write
from tests.lab.containers import runtime_program
from tests.lab.engines import refusal, report_of
from tests.lab.host import CONFIG
from tests.lab.operator_toolkit import HANDLERS, ROOT, SETTINGS, WITH_CDI
from tests.system.test_cdi import with_nvidias_edits
from tests.system.test_survival import systemctl

pytestmark = pytest.mark.labs("v1-systemd")
engines = lab_engines.engines
CRIO_DROP_IN = Path("/etc/crio/crio.conf.d/zz-gpuhook.conf")
HOOK_ENTRY = Path("/usr/share/containers/oci/hooks.d/oci-nvidia-hook.json")


@pytest.fixture
def toolkit(host, gpuhook):
    host.cleanups.callback(system.remove, ROOT, HOOK_ENTRY)

    def start(**variables):
        env = {**operator.ALWAYS, "NVIDIA_DRIVER_ROOT": "/", "NO_DAEMON": "true", **variables}
        return gpuhook("node", "nvidia-toolkit", env=env)

    return start


@pytest.mark.parts("crun")
def test_crio_with_cdi_on_and_off(host, containers, engines, toolkit):
    for name in "runc", "crun":
        engines.link(name, runtime_program(name))
    engines.start_crio()
    assert "crio: restarted" in checked(toolkit(RUNTIME="crio", **WITH_CDI)).stdout
    runtime = tomllib.loads(CRIO_DROP_IN.read_text())["crio"]["runtime"]
    assert {name: one["runtime_path"] for name, one in runtime["runtimes"].items()} == HANDLERS
    assert "default_runtime" not in runtime and not HOOK_ENTRY.exists()
    assert "crun version" in sh(HANDLERS["nvidia"], "--version")
    report = containers.report(
        gpus="all", via="shim", program=HANDLERS["nvidia"], runtime="crun", systemd=False
    )
    assert (report.allowed_minors, report.cuda_version) == ({*range(8)}, 12040)

    engine = engines.main_pid("crio")
    assert "crio: unchanged" in checked(toolkit(RUNTIME="crio", **WITH_CDI)).stdout
    checked(toolkit(RUNTIME="crio", CRIO_CONFIG_MODE="hook"))
    assert engines.main_pid("crio") == engine and not operator.MANAGEMENT_SPEC.exists()
    entry = json.loads(HOOK_ENTRY.read_text())
    container = containers.make(gpus="2", via="none")
    container.spec["hooks"] = {stage: [entry["hook"]] for stage in entry["stages"]}
    report = container.report()
    assert (report.allowed_minors, report.cuda_version) == ({host.gpus[2].minor}, 12040)
    checked(toolkit(RUNTIME="crio", **WITH_CDI))
    assert not HOOK_ENTRY.exists()


@pytest.mark.slow
def test_a_refusal_leaves_nvidias_toolkit_as_it_is(engines, toolkit):
    wrapper = write(HANDLERS["nvidia"], "#!/bin/sh\n", 0o755)
    assert "no NRI mode" in refusal(toolkit(ENABLE_NRI_PLUGIN="true"))
    assert "on-unavailable" in refusal(toolkit(GPUHOOK_NODE_CONFIG="gpuhook.on-unavailable = 1"))
    assert not (ROOT / "gpuhook").exists()
    assert "none runs on this node" in refusal(toolkit(RUNTIME="crio"))
    write(CONFIG, "# mine\n")
    assert "GPUHOOK_NODE_CONFIG" in refusal(toolkit(NO_RUNTIME_CONFIG="true"))
    assert not wrapper.is_symlink() and not SETTINGS.exists() and CONFIG.read_text() == "# mine\n"


@pytest.mark.slow
@pytest.mark.parts("containerd")
@pytest.mark.parametrize("name", ["k3s", "rke2", "k0s", "microk8s"])
def test_the_toolkit_reaches_a_distribution(engines, toolkit, name):
    engines.start_distribution(name)
    checked(toolkit(RUNTIME="containerd"))
    assert engines.logged_default(name) == "nvidia"
    shim = "/usr/local/bin/nvidia-container-runtime"
    assert (shim if name in ("k3s", "rke2") else HANDLERS["nvidia"]) in engines.last_start(name)
    assert f"{name}: unchanged" in checked(toolkit(RUNTIME="containerd")).stdout


@pytest.mark.slow
@pytest.mark.parts("containerd", "docker")
def test_the_toolkit_on_docker(host, engines, toolkit):
    engines.start_docker()
    checked(toolkit(RUNTIME="docker"))
    assert engines.docker_info()["Runtimes"].keys() >= HANDLERS.keys()
    report = report_of(engines.docker_run("--rm", "-e", "NVIDIA_VISIBLE_DEVICES=4"))
    assert report.allowed_minors == {host.gpus[4].minor}


@pytest.mark.slow
@pytest.mark.parts("containerd")
@pytest.mark.parametrize("name", ["k3s", "rke2", "k0s", "microk8s"])
def test_the_charts_pod_reaches_a_distribution(host, engines, name):
    engines.start_distribution(name)
    home, ready = host.scratch / "opt/gpuhook", host.scratch / "ready"
    options = (f"--directory={home}", f"--ready-file={ready}")
    links = "--link-dir=/usr/local/sbin"
    command = (BUNDLE / "bin/gpuhook", "node", "run", *options, "--set-as-default", links)
    with subprocess.Popen([*command, "--", "--listen=off"]) as pod:
        try:
            wait_for(ready.exists, "the pod to watch")
        finally:
            pod.terminate()
    assert engines.logged_default(name) == "nvidia"
    assert os.path.islink("/usr/local/sbin/nvidia-container-runtime")
    sh(BUNDLE / "bin/gpuhook", "node", "uninstall", *options)
    assert engines.logged_default(name) == "runc" and not home.exists()


def test_a_bundle_is_not_copied_into_itself(host):
    home = shutil.copytree(BUNDLE, host.scratch / "gpuhook", symlinks=True)
    for _ in range(2):
        said = run(home / "bin/gpuhook", "node", "prepare", f"--directory={home}", "--", "--help")
        assert "driver prepare" in checked(said).stdout
    [copy] = home.glob("bundles/[0-9]*")
    assert sorted(os.listdir(copy)) == sorted(os.listdir(BUNDLE))


def from_the_plugins_spec(host, containers, runtime):
    container = with_nvidias_edits(host, containers, runtime=runtime)
    if {"type": "cgroup"} not in container.spec["linux"]["namespaces"]:
        container.spec["linux"]["namespaces"].append({"type": "cgroup"})
    return container


@pytest.mark.labs("v1-systemd", "v2-systemd")
@pytest.mark.parametrize("runtime", ["runc-1.1.5"])
def test_access_from_the_plugins_spec_lasts(host, containers, runtime):
    granted, other = host.gpus[2].minor, host.gpus[3].minor
    denials = {}
    for has_hooks in True, False:
        shutil.rmtree("/dev/char", ignore_errors=True)
        container = from_the_plugins_spec(host, containers, runtime)
        if not has_hooks:
            del container.spec["hooks"]
        container.watch(granted, other)
        for _ in range(2):
            systemctl("daemon-reload")
            container.update(resources={"pids": {}})
        _, denials[has_hooks], wrongful = container.counts()
        assert not wrongful
        container.delete()
    assert denials[True] == 0 < denials[False]


@pytest.mark.slow
@pytest.mark.labs("v2-systemd")
@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_the_plugins_container_is_granted_no_more_than_it_had(host, containers, runtime):
    gpu, container = host.gpus[2], from_the_plugins_spec(host, containers, runtime)
    # A node that the engine lists and does not allow.
    container.spec["linux"]["devices"].append(spec.device(host.gpus[3].node))
    container.watch(gpu.minor, host.gpus[3].minor)
    for _ in range(3):
        systemctl("daemon-reload")
    assert container.counts()[1:] == (0, 0)
    grant = json.loads(os.getxattr(container.cgroup, "trusted.gpuhook.grant"))
    assert grant["nodes"] == [[str(gpu.node), 195, gpu.minor]]
