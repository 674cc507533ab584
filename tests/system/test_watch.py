import json
import socket
from pathlib import Path

import pytest

from tests.lab import kube, system
from tests.lab.base import CHECKOUT, sh, wait_for, write
from tests.lab.containers import product_program
from tests.lab.kube_faults import FaultyApi
from tests.lab.kube_watch import Watch, fetch, metrics

pytestmark = pytest.mark.labs("v2")

SPEC = Path("/run/cdi/nvidia.yaml")
ROOT = Path("/run/nvidia/driver")
EVERY_SECOND = "--interval=1"
NO_TIMER = "--interval=86400"


def test_the_first_round_stocks_the_store_and_writes_the_spec(host):
    watch = Watch(host, NO_TIMER)
    found = metrics()
    assert found["driver_state:ready"] == found[f"driver_info:{host.version}"] == 1
    assert (found["gpus"], found["driver_state:absent"]) == (8, 0)
    assert host.gpus[0].uuid in SPEC.read_text()
    assert Path("/var/lib/gpuhook/store", host.version).is_dir()
    assert watch.stop() == 0


def test_the_timer_follows_the_driver_and_keeps_the_ready_file(host):
    ready = host.scratch / "validations/toolkit-ready"
    watch = Watch(host, EVERY_SECOND, f"--ready-file={ready}")
    assert ready.exists()
    host.unload()
    watch.until_metric("driver_state:absent")
    assert not ready.exists()
    host.set_gpus(2)
    watch.until(lambda: metrics()["gpus"] == 2, "the new GPUs")
    assert ready.exists()
    watch.until(lambda: "/dev/nvidia7" not in SPEC.read_text(), "the new spec")


def test_a_driver_root_is_noticed_and_never_held(host):
    host.uninstall()
    ROOT.mkdir(parents=True)
    watch = Watch(host, NO_TIMER)
    assert metrics()["driver_state:loading"] == 1
    host.install(root=ROOT)
    watch.until_metric("driver_state:ready")
    watch.stop()

    watch = Watch(host, NO_TIMER, cwd=ROOT)
    assert watch.process.pid not in {init.pid for init in host.nvml.inits}
    assert "nvidia" not in watch.proc("maps").read_text()
    sh("umount", ROOT)


def test_it_never_loads_the_module_as_a_start_would(host, containers):
    called = host.scratch / "modprobe-called"
    write(host.scratch / "modprobe", f"#!/bin/sh\ntouch {called}\n", 0o755)
    host.unload()
    Watch(host, EVERY_SECOND, env={"PATH": f"{host.scratch}:/usr/bin"}).more_rounds(1)
    assert not called.exists()
    container = containers.make(gpus="0", via="shim")
    container.env["PATH"] = f"{host.scratch}:{container.env['PATH']}"
    container.run("true")
    assert called.exists()


@pytest.mark.labs("v1")
def test_lost_access_is_repaired(host, containers):
    gpu = host.gpus[2]
    container = containers.start(gpus=gpu.uuid)
    (container.cgroup / "devices.deny").write_text(f"c 195:{gpu.minor} rwm")
    assert container.report().allowed_minors == set()
    watch = Watch(host, EVERY_SECOND)
    assert container.report().allowed_minors == {gpu.minor}

    (container.cgroup / "devices.deny").write_text(f"c 195:{gpu.minor} rwm")
    watch.until_metric("repairs_total", 2)
    assert container.report().allowed_minors == {gpu.minor}
    assert f"container {container.id}: restored {gpu.node}" in watch.said


def test_what_starts_went_through_is_counted(host, containers):
    assert containers.run("true", gpus="99").returncode != 0
    host.load()
    host.nvml.fail(times=2)
    Watch(host, NO_TIMER)
    found = metrics()
    assert found["refusals_total"] == 0
    assert found["nvml_retries_total"] == 2
    assert found["nvml_query_seconds_count"] == 1
    assert found["nvml_query_seconds_sum"] == found["nvml_last_query_seconds"] > 0

    assert containers.run("true", gpus="99", via="shim").returncode != 0
    host.unload()
    assert containers.run("true", gpus="0", env={"GPUHOOK_ON_UNAVAILABLE": "cpu"}).returncode == 0
    found = metrics()
    assert (found["refusals_total"], found["fallbacks_total"]) == (1, 1)


def test_an_nvml_that_hangs_holds_up_neither_metrics_nor_starts(host, containers):
    host.write_config("[gpuhook]\nnvml-deadline-seconds = 1\n")
    host.nvml.hang()
    watch = Watch(host, EVERY_SECOND)
    assert metrics()["driver_state:degraded"] == 1
    assert containers.report(gpus=host.gpus[0].uuid).allowed_minors == {host.gpus[0].minor}
    host.nvml.heal()
    watch.until_metric("driver_state:ready")


def test_a_lost_gpu_shows(host):
    host.lose(3)
    watch = Watch(host, NO_TIMER)
    assert (metrics()["driver_state:degraded"], metrics()["gpus_faulty"]) == (1, 1)
    assert f"{host.gpus[3].bus_id} is lost".lower() in watch.said.lower()


def test_a_broken_config_is_said_once_and_outlived(host):
    host.write_config("[gpuhook\n")
    watch = Watch(host, EVERY_SECOND)
    watch.until_metric("watch_rounds_total:error", 2)
    assert metrics()["driver_state:unknown"] == 1
    assert watch.said.count("config.toml") == 1
    host.write_config("")
    watch.until_metric("driver_state:ready")


def test_it_listens_on_loopback_unless_told_otherwise(host, gpuhook):
    watch = Watch(host, NO_TIMER)
    with socket.create_connection(("127.0.0.1", 9412)):
        assert fetch("/other")[0] == 404, "an idle client blocks nobody"
    assert fetch("/metrics", address="127.0.0.2")[0] is None
    second = gpuhook("watch")
    assert second.returncode == 1
    assert "Address already in use" in second.stderr and "--listen" in second.stderr
    watch.stop()
    Watch(host, NO_TIMER, "--listen=0.0.0.0:9412")
    assert fetch("/metrics", address="127.0.0.2")[0] == 200


@pytest.mark.parametrize(
    ("option", "words"),
    [("--listen=nowhere", "an IP address"), ("--events", "NODE_NAME"), ("--json", "--once")],
)
def test_bad_options_get_one_line(gpuhook, option, words):
    result = gpuhook("watch", option)
    [line] = result.stderr.splitlines()
    assert result.returncode != 0 and words in line


def test_one_round_by_itself(host, gpuhook):
    found = json.loads(gpuhook("watch", "--once", "--json").stdout)
    assert (found["format"], found["state"], found["errors"]) == (1, "ready", [])
    system.remove(SPEC.parent)
    write(SPEC.parent, "a file in the way")
    result = gpuhook("watch", "--once")
    assert result.returncode == 1
    assert "ready" in result.stdout and "were not refreshed" in result.stdout


@pytest.mark.parts("kubernetes")
def test_events_outlast_an_api_server_in_trouble(host, containers):
    cluster = host.cleanups.enter_context(kube.Cluster())
    proxy = host.cleanups.enter_context(FaultyApi())
    cluster.install_chart()
    kubeconfig = kube.write_kubeconfig(host.scratch / "k", cluster.token("gpuhook"), proxy.url)
    proxy.add("POST", lambda request: request.refuse(429), times=2)
    proxy.add("POST", lambda request: request.forward(), times=1)
    watch = Watch(
        host, NO_TIMER, "--events", env={"NODE_NAME": kube.NODE, "KUBECONFIG": kubeconfig}
    )
    watch.until(lambda: len(proxy.seen) == 4, "the retries")
    [event] = cluster.events()
    assert (event["reason"], event["involvedObject"]["name"]) == ("GPUDriverReady", kube.NODE)

    proxy.add("POST", lambda request: request.refuse(403), times=1)
    containers.run("true", gpus="99")
    watch.until_metric("watch_events_dropped_total")
    watch.until(lambda: 'the verb "create" on the resource "events"' in watch.said, "the denial")

    containers.run("true", gpus="\x1b[2J")
    [event] = watch.until(lambda: cluster.events("GPUStartRefused"), "the refusal's Event")
    assert event["message"].isprintable() and "\x1b" not in watch.said


@pytest.mark.labs("v2-systemd")
def test_the_unit(host):
    unit = "gpuhook-watch.service"
    text = (CHECKOUT / "packaging/units" / unit).read_text()
    # The lab boots without sysinit.target.
    text = text.replace("[Unit]\n", "[Unit]\nDefaultDependencies=no\n")
    files = {
        f"/run/systemd/system/{unit}": text.replace(
            "/usr/bin/gpuhook", str(product_program("gpuhook"))
        ),
        "/etc/default/gpuhook-watch": 'GPUHOOK_WATCH_OPTIONS="--interval 600 --listen :9500"\n',
    }
    for path, content in files.items():
        host.cleanups.callback(write(path, content).unlink)
    sh("systemctl", "daemon-reload")
    sh("systemctl", "start", unit)
    wait_for(lambda: fetch("/healthz", 9500)[0] == 200, "the unit's first round")
    assert SPEC.exists()
    sh("systemctl", "stop", unit)
    assert sh("systemctl", "show", "--value", "-p", "Result", unit).strip() == "success"


@pytest.mark.slow
@pytest.mark.labs("vm-v2")
@pytest.mark.parts("kernel-module")
def test_uevents_wake_it_and_it_never_holds_the_module(host):
    host.use_kernel_module()
    host.load()
    watch = Watch(host, NO_TIMER)
    assert metrics()["driver_state:ready"] == 1
    host.unload()
    watch.until_metric("driver_state:absent")
    host.set_gpus(2)
    watch.until(lambda: metrics()["gpus"] == 2, "the new GPUs")
    host.unload()
