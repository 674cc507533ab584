"""attach, detach and repair under real engines, with a loop that keeps opening one GPU."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.lab import engines as lab_engines
from tests.lab.base import checked, sh, write
from tests.lab.engines import PARTS, report_of
from tests.system.test_engines_run import counts, watch_args

engines = lab_engines.engines
NAME = "trainer"


def with_docker(engines, gpuhook, systemd, args):
    checked(gpuhook("install", "--engine", "docker", "--no-units"))
    engines.start_docker(*["--exec-opt=native.cgroupdriver=cgroupfs"] * (not systemd))
    flags = ("--runtime=nvidia", "-e", "NVIDIA_VISIBLE_DEVICES=0,1")
    checked(engines.docker_run("--detach", "--name=first", *flags, args=args))
    checked(engines.docker("rename", "first", NAME))
    return engines.docker


def with_podman(engines, gpuhook, systemd, args):
    assert systemd == engines.has_systemd
    engines.start_podman()
    checked(gpuhook("install", "--engine", "podman", "--no-units"))
    devices = ("--device=nvidia.com/gpu=0", "--device=nvidia.com/gpu=1")
    checked(engines.podman_run("--detach", "--rm", f"--name={NAME}", *devices, args=args))
    return engines.podman


def with_containerd(engines, gpuhook, systemd, args):
    engines.start_containerd()
    checked(gpuhook("install", "--engine", "containerd", "--no-units"))
    scope = ("--runc-systemd-cgroup", f"--cgroup=system.slice:ctr:{NAME}") if systemd else ()
    flags = ("--detach", "--null-io", "--gpus=0", "--gpus=1", "--cpu-shares=0", *scope)
    checked(engines.ctr_run(*flags, args=args, name=NAME))

    def client(verb, *rest):
        if verb == "inspect":
            return SimpleNamespace(returncode=0, stdout=engines.ctr("task", "ls").stdout.split()[4])
        if verb == "exec":
            return engines.ctr("task", "exec", "--exec-id=report", *rest)
        # ctr has no update. This is the call that containerd's shim makes for the kubelet's.
        bundle = Path(f"/run/containerd/io.containerd.runtime.v2.task/default/{NAME}")
        resources = json.loads((bundle / "config.json").read_text())["linux"]["resources"]
        path = write(engines.host.scratch / "resources.json", json.dumps(resources))
        runc = ("runc", "--root=/run/containerd/runc/default", *["--systemd-cgroup"] * systemd)
        return lab_engines.run(*runc, "update", "--resources", path, NAME)

    return client


def cells():
    needs = {
        with_docker: ("docker", "containerd"),
        with_podman: ("podman",),
        with_containerd: ("containerd",),
    }
    quick = ("docker-v1-systemd", "podman-v2-systemd")
    for start, names in needs.items():
        for version in ("v1", "v2"):
            for systemd in (True, False):
                # The lab runs the daemons as services, whichever cgroup driver they use.
                lab = f"{version}-systemd" if systemd or start is not with_podman else version
                name = f"{names[0]}-{version}-{'systemd' if systemd else 'cgroupfs'}"
                parts = pytest.mark.parts(*(PARTS["new"][one] for one in names))
                marks = [pytest.mark.labs(lab), parts, *[pytest.mark.slow] * (name not in quick)]
                yield pytest.param(start, systemd, id=name, marks=marks)


@pytest.mark.labs("v1", "v2", "v1-systemd", "v2-systemd")
@pytest.mark.parametrize(("start", "systemd"), list(cells()))
def test_a_kept_gpu_is_never_denied(host, engines, gpuhook, lab, start, systemd):
    client = start(engines, gpuhook, systemd, watch_args(host, 0, 1))
    counts(client, NAME)

    def minors():
        report = report_of(client("exec", NAME, "probe", "report"))
        assert report.present_minors == report.allowed_minors
        return report.allowed_minors

    checked(gpuhook("attach", NAME, "--device", "2"))
    checked(gpuhook("detach", NAME, "--device", "1"))
    wrongful = counts(client, NAME).wrongful
    assert (minors(), wrongful > 0) == ({3, 5}, True)
    # The labs of v2 may have no controller, and then there is no limit to change.
    checked(client("update", "--cpu-shares=512" if "v1" in lab else "--restart=no", NAME))
    for _ in range(3 * engines.has_systemd):
        sh("systemctl", "daemon-reload")
    (listed,) = json.loads(checked(gpuhook("ps", "--json")).stdout)["containers"]
    assert NAME in (listed["name"], listed["id"])
    assert ([gpu["index"] for gpu in listed["gpus"]], listed["status"]) == (["0", "2"], "ok")
    assert (
        "/system.slice/" in listed["cgroup"] or "/machine.slice/" in listed["cgroup"]
    ) == systemd

    Path(f"/proc/{listed['pid']}/root/dev/nvidia5").unlink()
    assert "made /dev/nvidia5 again" in checked(gpuhook("repair", NAME)).stdout
    assert minors() == {3, 5}
    assert counts(client, NAME)[1:] == (0, wrongful)
