"""People's usual commands, after `gpuhook install`, under the old and the new engines."""

import json
import struct
from pathlib import Path

import pytest

from tests.lab import engines as lab_engines
from tests.lab.base import checked, sh, wait_for, write
from tests.lab.containers import Counts
from tests.lab.engines import generations, report_of

pytestmark = pytest.mark.labs("v1-systemd")
engines = lab_engines.engines
THROUGH_SHIM = ("--runtime", "nvidia", "-e", "NVIDIA_VISIBLE_DEVICES=1")


def assert_has(report, gpus):
    assert report.present_minors == report.allowed_minors == {gpu.minor for gpu in gpus}
    assert report.cuda_version == 12040


def watch_args(host, allowed, denied):
    return "probe", "watch", *(f"/probe/nvidia{host.gpus[i].minor}" for i in (allowed, denied))


def counts(inspect, name):
    """The counts of a container's `probe watch`, once it has gone further."""
    pid = checked(inspect("inspect", "--format", "{{.State.Pid}}", name)).stdout.strip()
    path = Path(f"/proc/{pid}/root/dev/shm/probe-watch")

    def read():
        data = path.read_bytes() if path.exists() else b""
        return Counts(*struct.unpack("3Q", data)) if data else None

    goal = wait_for(read, "the watch to start").opens + 10
    wait_for(lambda: read().opens >= goal, "the watch to go on")
    return read()


def disturb(client, name):
    """Do what takes GPUs away, and return the counts of denials and wrongful opens."""
    counts(client, name)
    checked(client("update", "--cpu-shares", "512", name))
    sh("systemctl", "daemon-reload")
    return counts(client, name)[1:]


@generations("docker")
def test_docker(host, engines, gpuhook):
    # dockerd is there first, with no hook on its PATH.
    engines.start_docker()
    assert "could not select device driver" in engines.docker_run("--gpus", "all").stderr
    checked(gpuhook("install"))

    assert_has(report_of(engines.docker_run("--rm", "--gpus", "all")), host.gpus)
    assert report_of(engines.docker_run("--rm", "--runtime", "nvidia")).allowed_minors == set()
    ways = [("--gpus", "device=1"), THROUGH_SHIM, ("--runtime", "nvidia", "--gpus", "device=1")]
    if engines.age == "new":
        ways += [("--device", "nvidia.com/gpu=1")]
    for flags in ways:
        started = engines.docker_run("--detach", *flags, args=watch_args(host, 1, 2))
        name = checked(started).stdout.strip()
        assert disturb(engines.docker, name) == (0, 0), flags
        checked(engines.docker("restart", "-t", "0", name))
        assert disturb(engines.docker, name) == (0, 0), flags
        assert_has(report_of(engines.docker("exec", name, "probe", "report")), host.gpus[1:2])
        checked(engines.docker("rm", "--force", name))

    for flags in ("--gpus", "device=9"), (*THROUGH_SHIM[:3], "NVIDIA_VISIBLE_DEVICES=9"):
        assert "9: unknown device" in engines.docker_run("--rm", *flags).stderr


@generations("docker", slow=["old"])
def test_a_rule_in_the_live_cgroup_alone_is_lost(host, engines):
    """The control: `disturb` does take access away."""
    engines.start_docker()
    name = checked(engines.docker_run("--detach", args=watch_args(host, 1, 2))).stdout.strip()
    scope = Path(f"/sys/fs/cgroup/devices/system.slice/docker-{name}.scope")
    (scope / "devices.allow").write_text(f"c 195:{host.gpus[1].minor} rw")
    settled = counts(engines.docker, name).denials
    assert counts(engines.docker, name).denials == settled
    assert disturb(engines.docker, name)[0] > settled


@pytest.mark.parts("driver-535")
@generations("docker", slow=["old"])
def test_a_stopped_container_starts_after_a_driver_upgrade(host, engines, gpuhook):
    host.install("535")
    host.load("535")
    checked(gpuhook("install", "--engine", "docker", "--no-units"))
    engines.start_docker()
    ways = [("--gpus", "device=1"), THROUGH_SHIM]
    if engines.age == "new":
        ways += [("--device", "nvidia.com/gpu=1")]
    for index, flags in enumerate(ways):
        assert report_of(engines.docker_run(f"--name=job{index}", *flags)).cuda_version == 12020
    host.install("550")
    host.load("550")
    for index in range(len(ways)):
        assert_has(report_of(engines.docker("start", "--attach", f"job{index}")), host.gpus[1:2])


@generations("containerd")
def test_ctr(host, engines, gpuhook):
    engines.start_containerd()
    checked(gpuhook("install"))
    assert_has(report_of(engines.ctr_run("--rm", "--gpus", "5")), host.gpus[5:6])
    if engines.age == "new":
        flags = ("--rm", "--device", "nvidia.com/gpu=4")
        assert_has(report_of(engines.ctr_run(*flags, name="cdi")), host.gpus[4:5])


@pytest.mark.labs("v1-systemd", "v2-systemd")
@generations("podman")
def test_podman(host, engines, gpuhook):
    engines.start_podman()
    by_hook = ("--rm", "-e", "NVIDIA_VISIBLE_DEVICES=3")
    assert report_of(engines.podman_run(*by_hook)).allowed_minors == set()
    checked(gpuhook("install"))
    for variable in "NVIDIA_VISIBLE_DEVICES=all", "CUDA_VERSION=12.4.0":
        assert report_of(engines.podman_run("--rm", "-e", variable)).allowed_minors == set()
    assert_has(report_of(engines.podman_run("--rm", "--device=nvidia.com/gpu=1")), host.gpus[1:2])

    checked(gpuhook("install", "--hook"))
    checked(gpuhook("install"))
    assert_has(report_of(engines.podman_run(*by_hook)), host.gpus[3:4])
    assert report_of(engines.podman_run("--rm")).allowed_minors == set()
    # The image's own variable adds nothing to what the engine was asked for.
    by_cdi = ("--device", "nvidia.com/gpu=2", "-e", "NVIDIA_VISIBLE_DEVICES=all")
    assert_has(report_of(engines.podman_run("--rm", *by_cdi)), host.gpus[2:3])
    assert_has(report_of(engines.podman_run("--rm", "--device", "nvidia.com/gpu=all")), host.gpus)
    if engines.age == "new":
        assert_has(report_of(engines.podman_run("--rm", "--gpus", "6")), host.gpus[6:7])

    name = checked(engines.podman_run("-d", *by_cdi, args=watch_args(host, 2, 3))).stdout.strip()
    counts(engines.podman, name)
    for _ in range(5):
        sh("systemctl", "daemon-reload")
    assert counts(engines.podman, name)[1:] == (0, 0)

    checked(gpuhook("uninstall"))
    assert report_of(engines.podman_run(*by_hook)).allowed_minors == set()
    assert "unresolvable" in engines.podman_run("--rm", *by_cdi).stderr


@generations("podman", slow=["old"])
def test_podman_with_its_own_hooks_directory_and_nvidias_leftovers(host, engines, gpuhook):
    engines.start_podman()
    write("/etc/containers/containers.conf.d/1.conf", '[engine]\nhooks_dir = ["/etc/containers/h"]')
    entry = {
        "version": "1.0.0",
        "hook": {"path": "/usr/bin/nvidia-container-runtime-hook", "args": ["x", "prestart"]},
        "when": {"always": True},
        "stages": ["prestart"],
    }
    nvidias = write("/etc/containers/h/oci-nvidia-hook.json", json.dumps(entry))

    checked(gpuhook("install"))
    assert_has(report_of(engines.podman_run("-e", "NVIDIA_VISIBLE_DEVICES=3")), host.gpus[3:4])
    assert_has(report_of(engines.podman_run("--device", "nvidia.com/gpu=2")), host.gpus[2:3])
    checked(gpuhook("uninstall"))
    assert [path.read_text() for path in nvidias.parent.iterdir()] == [json.dumps(entry)]
