"""The device plugin with no kubelet: its command line, and what it makes of the host."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.lab import kube_plugin, parts
from tests.lab.base import checked, wait_for, write
from tests.lab.kube_plugin import GPU, Plugin

pytestmark = pytest.mark.labs("v2")


def once(gpuhook, *options, **env):
    return json.loads(gpuhook("device-plugin", "--once", "--json", *options, env=env).stdout)


def test_the_settings_come_from_options_and_files(host, gpuhook):
    [mig] = host.partition(0, 1)
    chart = {"GPUHOOK_PLUGIN_CONFIG": "flags: {migStrategy: mixed}"}
    first = once(gpuhook, **chart)["devices"][0]
    assert (first["resource"], first["uuid"]) == ("nvidia.com/mig-1g.10gb", mig.uuid)
    assert once(gpuhook, MIG_STRATEGY="none", **chart)["devices"][0]["uuid"] == host.gpus[0].uuid
    slicing = "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 4}]}}"
    write("/etc/gpuhook/device-plugin.yaml", slicing)
    table = checked(gpuhook("device-plugin", "--once", env=chart)).stdout.splitlines()
    assert table[2].split() == [GPU, host.gpus[1].uuid, "-", "4", "-"]
    assert "choose the MIG strategy single or mixed" in table[1]


def test_nothing_is_healthy_that_a_pod_could_not_get(host, gpuhook):
    def problems(*options):
        return {one["problem"] for one in once(gpuhook, *options)["devices"]}

    [problem] = problems("--device-list-strategy=volume-mounts")
    assert "as-volume-mounts is false" in problem
    own = Path("/etc/cdi/nvidia.yaml")
    checked(gpuhook("cdi", "generate", f"--output={own}"))
    assert problems() == {""}
    own.write_text(own.read_text().replace("/compat/", "/gone/"))
    assert problems() == {"no usable CDI spec has its UUID; see `gpuhook cdi list`"}
    assert problems("--device-list-strategy=envvar") == {""}
    host.write_config("mode = ")
    assert "config error" in once(gpuhook)["notes"][0]


@pytest.mark.slow
def test_it_waits_for_a_driver_and_a_kubelet_and_runs_once(host, gpuhook):
    host.unload()
    plugin = Plugin(host, f"--kubelet-socket={host.scratch}/kubelet.sock")
    assert "the nvidia module is not loaded" in plugin.said
    assert not host.nvml.inits
    host.load()
    plugin.until_healthy(8)
    plugin.until(lambda: "cannot reach the kubelet" in plugin.said, "its complaint")
    second = gpuhook("device-plugin", "--listen=off")
    assert second.returncode == 1
    assert "another `gpuhook device-plugin` runs on this node" in second.stderr

    # With the survey held up by NVML, it still sees the driver go.
    host.nvml.hang()
    asked = len(host.nvml.inits)
    host.load()
    plugin.until(lambda: len(host.nvml.inits) > asked, "a survey to hang")
    host.set_initstate("going")
    plugin.until_healthy(0)
    assert plugin.said.count("cannot reach the kubelet") == 1
    assert plugin.stop() == 0
    assert not [*host.scratch.glob("*.sock")]


@pytest.mark.slow
@pytest.mark.parts("containerd-1.6")
def test_containerd_1_6_is_told_to_use_another_strategy(host, gpuhook):
    settings = write(host.scratch / "containerd.toml", "version = 2\n")
    program = parts.path("containerd-1.6") / "bin/containerd"
    places = [f"--{name}={host.scratch}/{name}" for name in ("root", "state", "address")]
    with subprocess.Popen([program, f"--config={settings}", *places]) as engine:
        try:
            problem = wait_for(lambda: once(gpuhook)["devices"][0]["problem"], "its answer", 30)
            assert "this containerd has no CDI" in problem
            assert not once(gpuhook, DEVICE_LIST_STRATEGY="envvar")["devices"][0]["problem"]
        finally:
            engine.kill()


@pytest.mark.slow
@pytest.mark.labs("vm-v2")
@pytest.mark.parts("kernel-module")
def test_it_never_holds_a_real_module(host, gpuhook):
    host.use_kernel_module()
    host.load(dependents=("nvidia_uvm",))
    plugin = Plugin(host, f"--kubelet-socket={host.scratch}/kubelet.sock")
    plugin.until_healthy(8)
    assert json.loads(gpuhook("driver", "holders", "--json").stdout)["processes"] == []
    host.unload()
    plugin.until_healthy(0)
    surveys = kube_plugin.metrics()["surveys_total:ok"]
    plugin.until(lambda: kube_plugin.metrics()["surveys_total:ok"] > surveys + 1, "more surveys")
    assert not os.path.exists("/sys/module/nvidia")
    host.load()
    plugin.until_healthy(8)


def test_it_loads_a_hosts_module_once_in_a_boot(host, gpuhook):
    calls = host.scratch / "calls"
    modprobe = write(host.scratch / "bin/modprobe", f"#!/bin/sh\necho $* >>{calls}\n", 0o755)
    host.unload()
    for _ in range(2):
        gpuhook("device-plugin", "--once", env={"PATH": str(modprobe.parent)})
    assert calls.read_text() == "-b nvidia\n"
