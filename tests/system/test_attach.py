"""ps, attach and detach, under real runtimes."""

import errno
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.lab import parts, spec, system
from tests.lab.base import BUNDLE, checked, run, sh, wait_for, write
from tests.lab.engines import refusal
from tests.lab.parts.runtimes import RUNTIMES
from tests.lab.ways import DRIVER_DIR, LIB, link, make_read_only, output
from tests.system.test_repair import kinds, revoke
from tests.system.test_survival import disturb

pytestmark = pytest.mark.labs("v2")
GPUHOOK = BUNDLE / "bin/gpuhook"
PROFILE = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"


def change(gpuhook, verb, container, devices, *flags):
    result = checked(gpuhook(verb, container.id, "--device", devices, "--json", *flags))
    assert result.stderr == ""
    return json.loads(result.stdout)


def minors(container):
    report = container.report()
    assert report.present_minors == report.allowed_minors
    return report.allowed_minors


def mount_table(pid="self"):
    return Path(f"/proc/{pid}/mountinfo").read_text()


@pytest.mark.parametrize(
    "options",
    [{"runtime": "crun"}, {"userns": True, "read_only": True}],
    ids=["plain", "read-only-userns"],
)
@pytest.mark.parts("crun")
def test_a_container_that_started_with_no_gpu(host, containers, gpuhook, options):
    host.make_socket("persistenced")
    container = containers.start(via="none", **options)
    on_the_host = mount_table()
    planned = change(gpuhook, "attach", container, "0", "--dry-run")
    assert (minors(container), container.report().cuda_version) == (set(), None)
    assert change(gpuhook, "attach", container, "0") == {**planned, "dry_run": False}
    assert planned["attached"] == [{"index": "0", "uuid": host.gpus[0].uuid}]
    assert (minors(container), container.report().cuda_version) == ({3}, 12040)
    output(container, f"test -S /var/run/nvidia-persistenced/socket; ! touch {DRIVER_DIR}/x")
    assert (container.exec("touch", "/x").returncode != 0) == ("read_only" in options)

    mounts = mount_table(container.pid).count("\n")
    change(gpuhook, "attach", container, f"{host.gpus[1].uuid},2")
    assert change(gpuhook, "attach", container, "1")["attached"] == []
    change(gpuhook, "detach", container, "0,2")
    assert minors(container) == {4}
    assert output(container, "ls /proc/driver/nvidia/gpus").split() == [host.gpus[1].bus_id]
    assert (mount_table(container.pid).count("\n"), mount_table()) == (mounts, on_the_host)
    assert kinds(gpuhook, container) == ("ok", [])
    change(gpuhook, "detach", container, "all")
    change(gpuhook, "attach", container, "0")
    assert minors(container) == {3}


def cells():
    for lab in ("v1-systemd", "v2-systemd"):
        for runtime in RUNTIMES:
            for via in ("shim", "hook"):
                for systemd in (True, False):
                    if lab.startswith("v1") and systemd and runtime.startswith("crun"):
                        continue  # Only the guest has the controller that crun needs for that.
                    is_quick = (lab, runtime, via, systemd) == ("v1-systemd", "crun", "shim", False)
                    marks = [pytest.mark.labs(lab), *[pytest.mark.slow] * (not is_quick)]
                    name = f"{lab}-{runtime}-{via}-{'systemd' if systemd else 'cgroupfs'}"
                    yield pytest.param(runtime, via, systemd, id=name, marks=marks)


@pytest.mark.labs("v1-systemd", "v2-systemd")
@pytest.mark.parametrize(("runtime", "via", "systemd"), list(cells()))
def test_the_change_lasts(containers, gpuhook, lab, runtime, via, systemd):
    """It keeps GPU 0 and loses GPU 1, which the shim has put in the runtime's own spec."""
    container = containers.make(gpus="0,1", via=via, runtime=runtime, systemd=systemd)
    container.watch(3, 4)
    change(gpuhook, "attach", container, "2")
    change(gpuhook, "detach", container, "1")
    before = container.counts()
    assert before.wrongful > 0
    disturb(container, "systemd")
    assert minors(container) == {3, 5}

    # Without a controller, which v2 may lack here, only an update of nothing but the list works.
    listed = container.spec["linux"]["resources"]["devices"]
    shares = {"cpu": {"shares": 512}} if lab.startswith("v1") else {}
    container.update(resources=shares)
    if via == "shim" or runtime.startswith("runc"):
        container.update(resources={**shares, "devices": listed})
    if runtime == "runc-rc93":  # It applies the rules that it was started with.
        assert gpuhook("check").returncode == 1
        checked(gpuhook("repair"))
    else:
        assert checked(gpuhook("repair")).stdout == "No running container has lost a GPU.\n"
        assert container.counts()[1:] == (0, before.wrongful)
    assert minors(container) == {3, 5}


@pytest.mark.labs("v1", "v2")
@pytest.mark.parts("crun")
def test_a_gpu_in_the_engines_own_list(containers, gpuhook):
    """As from CDI or --device. containerd sends that list again with each update."""
    devices = ["/dev/nvidiactl", "/dev/nvidia3", "/dev/nvidia4"]
    for via in ("shim", "none"):
        container = containers.start(via=via, runtime="crun", devices=devices)
        assert change(gpuhook, "detach", container, "1")["removed_nodes"] == ["/dev/nvidia4"]
        assert {*container.report()["allowed"]} == {"nvidiactl", "nvidia3"}
        listed = container.spec["linux"]["resources"]["devices"]
        container.update(resources={"devices": [*listed, spec.allow("/dev/null")]})
        if via == "none":
            assert container.report().allowed_minors == {3, 4}
            assert kinds(gpuhook, container) == ("stale", ["excess"])
            checked(gpuhook("repair"))
        assert minors(container) == {3}
        revoke(container)
        checked(gpuhook("repair"))
        assert minors(container) == {3}


def test_mig_devices(host, containers, gpuhook):
    first, second = host.partition(1, 2)
    container = containers.start(gpus=f"0,{first.uuid}")
    assert [gpu["index"] for gpu in change(gpuhook, "attach", container, "1:1")["gpus"]] == [
        *("0", "1:0", "1:1")
    ]
    change(gpuhook, "detach", container, "1:0")
    assert (minors(container), container.report().allowed_caps) == ({3, 4}, {*second.caps})
    change(gpuhook, "detach", container, "1")
    assert (minors(container), container.report().allowed_caps) == ({3}, set())

    tenant = containers.start(gpus=second.uuid)
    first, second = host.partition(1, 2)
    assert kinds(gpuhook, tenant) == ("faulty", ["excess", "gpu"])
    gpuhook("repair", tenant.id)
    change(gpuhook, "attach", tenant, "2")
    assert (minors(tenant), tenant.report().allowed_caps) == ({5}, set())
    assert kinds(gpuhook, tenant) == ("faulty", ["gpu"])

    everything = containers.start(gpus="all")
    change(gpuhook, "detach", everything, "0")
    assert everything.report().allowed_caps == {*first.caps, *second.caps}
    change(gpuhook, "detach", everything, "1")
    assert everything.report().allowed_caps == set()


@pytest.mark.parametrize("via", ["hook", "shim"])
def test_the_mounts_of_its_own_follow(host, containers, gpuhook, via):
    pci = Path("/sys/bus/pci/devices")
    system.mount("lab", pci, "tmpfs")
    host.cleanups.callback(sh, "umount", pci)
    for gpu in host.gpus[:2]:
        (pci / gpu.bus_id / f"drm/renderD{128 + gpu.index}").mkdir(parents=True)
    # No GPU opens in this lab, so /dev/full stands in for the one that is to be in use.
    host.make_node("/dev/dri/renderD128", 226, 128)
    host.make_node("/dev/dri/renderD129", 1, 7)
    container = containers.start(gpus="0", via=via, env={"NVIDIA_DRIVER_CAPABILITIES": "all"})
    change(gpuhook, "attach", container, "1")
    assert "0x18]" in output(container, f"cat {PROFILE}")
    change(gpuhook, "detach", container, "0")
    assert "0x10]" in output(container, f"cat {PROFILE}")
    assert output(container, "cd /dev/dri; find . ! -type d | sort").split() == [
        f"./by-path/pci-{host.gpus[1].bus_id}-render",
        "./renderD129",
    ]
    output(container, "exec 3</dev/dri/renderD129; sleep 1000 >/dev/null 2>&1 &")
    assert "is in use by s" in refusal(gpuhook("detach", container.id, "-d", "1"))
    assert minors(container) == {4}


def test_a_root_on_a_read_only_filesystem(containers, gpuhook):
    container = containers.make(via="none")
    make_read_only(container)
    gpuhook("attach", container.start().id, "--device", "0")
    assert (minors(container), container.report().cuda_version) == ({3}, 12040)


def test_ps_and_names(host, containers, gpuhook):
    pod = containers.make(gpus="2,0", via="shim")
    names = {"sandbox-namespace": "ml", "sandbox-name": "train-0", "container-name": "main"}
    pod.spec["annotations"] = {f"io.kubernetes.cri.{key}": name for key, name in names.items()}
    web = containers.make(via="none")
    web.spec["annotations"] = {"nerdctl/name": "web"}
    pod.start(), web.start()
    row = ["ml/train-0/main", pod.id, "0,2", host.version, "no", "ok"]
    assert [line.split() for line in checked(gpuhook("ps")).stdout.splitlines()[1:]] == [row]
    assert checked(gpuhook("ps", "-a", "web")).stdout.split()[-6:] == ["web", web.id, *"----"]
    for name in ("ml/train-0/main", "ml/train-0", "train-0"):
        assert pod.id in checked(gpuhook("check", name)).stdout
    assert host.gpus[2].uuid in checked(gpuhook("explain", "train-0")).stdout

    for arguments, words in (
        (("attach", "train-0", "-d", "1"), "the kubelet owns its allocation"),
        (("detach", "train-0", "-d", "0"), "the kubelet owns its allocation"),
        (("detach", "train-0", "-d", "1", "--force"), "does not have '1'; it has 0, 2"),
        (("attach", "train-0", "-d", "1", "--force", "-c", "nope"), "unsupported capability"),
        (("attach", "web", "-d", "9"), "9: unknown device"),
        (("attach", "web", "-d", "none"), "names no GPU"),
        (("attach", "", "-d", "0"), "matches no running containers"),
        (("attach", "lab", "-d", "0"), "matches several running containers"),
        (("detach", "web", "-d", "0"), "has no GPU"),
        (("explain", "nope"), "and is no bundle"),
    ):
        assert words in refusal(gpuhook(*arguments))
    said = checked(gpuhook("attach", "train-0", "-d", "1", "--force")).stdout
    assert said == "ml/train-0/main: attached GPU 1; it has GPUs 0, 1, 2\n"


@pytest.mark.labs("v1")
def test_what_cannot_be_done_changes_nothing(containers, gpuhook):
    privileged = containers.start(gpus="0", privileged=True)
    assert "may open every device" in refusal(gpuhook("detach", privileged.id, "-d", "0"))

    wide = containers.make(gpus="0")
    wide.spec["linux"]["resources"]["devices"].append({**spec.allow("/dev/nvidia3"), "minor": -1})
    had = wide.start().report()
    assert "cannot split it" in refusal(gpuhook("detach", wide.id, "-d", "0"))
    assert wide.report() == had

    blocked = containers.start(gpus="0")
    had = blocked.report()
    output(blocked, "mkdir /dev/nvidia5")
    assert "Is a directory" in refusal(gpuhook("attach", blocked.id, "-d", "1,2"))
    assert blocked.report() == had

    choosy = containers.start(via="none", env={"NVIDIA_REQUIRE_CUDA": "cuda>=99.0"})
    assert "cuda>=99.0" in refusal(gpuhook("attach", choosy.id, "-d", "0"))
    checked(gpuhook("check"))


@pytest.mark.parts("old-kernel")
def test_a_kernel_without_open_tree(containers):
    old = (parts.path("old-kernel") / "old-kernel", errno.ENOSYS, GPUHOOK)
    bare, container = containers.start(via="none"), containers.start(gpus="0")
    assert "lacks open_tree" in refusal(run(*old, "attach", bare.id, "-d", "0"))
    assert bare.report()["allowed"] == []
    warning = checked(run(*old, "attach", container.id, "-d", "1")).stderr
    assert "cannot bring /proc/driver/nvidia up to date" in warning
    checked(run(*old, "detach", container.id, "-d", "0"))
    assert minors(container) == {4}


def test_a_kill_halfway(containers, gpuhook):
    """Each kill comes a little later after the record says that the change has begun."""
    cut_short = 0
    for delay in (0, 0.006, 0.02):
        container = containers.start(via="none")
        command = subprocess.Popen([GPUHOOK, "attach", container.id, "-d", "0"])
        cgroup = container.cgroup
        while command.poll() is None and not os.listxattr(cgroup):
            time.sleep(0.0005)
        time.sleep(delay)
        command.send_signal(signal.SIGKILL)
        command.wait()
        cut_short += "cut short" in checked(gpuhook("repair")).stdout
        assert (minors(container), container.report().cuda_version) == ({3}, 12040)
        container.delete()
    assert cut_short


def test_nothing_outside_the_root_is_touched(host, containers, gpuhook):
    """Links lead to a volume and to the host's paths, and a process swaps them all along."""
    volume = write(host.scratch / "volume/ld.so.cache", "the volume's").parent
    system.mount("volume", shared := write(host.scratch / "shared/x", "").parent, "tmpfs")
    sh("mount", "--make-shared", shared)
    host.cleanups.callback(sh, "umount", "-R", shared)
    mounts = [spec.bind(volume, "/data"), spec.bind(shared, "/shared", "rshared")]
    places = f"{DRIVER_DIR} /etc/nvidia /etc/ld.so.conf.d /dev/nvidia3"
    swap = f"""while :; do for to in /data /shared {volume}; do for at in {places}; do
        rm -rf $at; ln -s $to $at; done; done; done 2>/dev/null"""
    container = containers.make(via="none", mounts=mounts, args=["sh", "-c", swap])
    container.spec["linux"]["rootfsPropagation"] = "rshared"
    link(container, "/etc/ld.so.cache", "/data/ld.so.cache")
    container.start()
    before = mount_table()
    for _ in range(2):
        for verb in ("attach", "detach"):
            flags = ("-c", "all") if verb == "attach" else ()
            assert "internal error" not in gpuhook(verb, container.id, "-d", "0", *flags).stderr
    assert [(one.name, one.read_text()) for one in volume.iterdir()] == [
        ("ld.so.cache", "the volume's")
    ]
    assert (os.listdir(shared), mount_table()) == ([], before)


def test_a_process_that_moved_onto_a_volume(host, containers, gpuhook):
    container = containers.make(via="none", args=["chroot", "/data", "sleep", "1000"])
    sh("cp", "--archive", container.rootfs, volume := host.scratch / "volume")
    container.spec["mounts"].append(spec.bind(volume, "/data"))
    container.start()
    wait_for(lambda: os.path.samefile(f"/proc/{container.pid}/root", volume), "the chroot")
    change(gpuhook, "attach", container, "0")
    assert not os.path.lexists(f"{volume}{LIB}/libcuda.so.1")
    assert (minors(container), container.report().cuda_version) == ({3}, 12040)
    assert kinds(gpuhook, container) == ("unknown", ["hidden"])


@pytest.mark.slow
@pytest.mark.labs("vm-v2")
@pytest.mark.parts("kernel-module")
def test_a_gpu_that_is_in_use(host, containers, gpuhook):
    host.use_kernel_module()
    host.load()
    container = containers.start(gpus="0,1", args=["sh", "-c", "exec sleep 1000 3</dev/nvidia3"])
    (listed,) = json.loads(checked(gpuhook("ps", "--json")).stdout)["containers"]
    assert listed["users"] == [{"pid": container.pid, "name": "sleep"}]
    refused = refusal(gpuhook("detach", container.id, "-d", "0"))
    assert f"/dev/nvidia3 is in use by sleep (pid {container.pid})" in refused
    change(gpuhook, "detach", container, "1")
    assert minors(container) == {3}
    assert output(container, "ls /proc/driver/nvidia/gpus").split() == [host.gpus[0].bus_id]


@pytest.mark.labs("v2")
def test_a_change_leaves_every_other_device_as_it_was(host, containers, gpuhook):
    migs = host.partition(1, 2)
    container = containers.start(gpus="all")
    shown = output(container, "find /proc/driver/nvidia | sort")
    host.lose(2)
    gpuhook("check")
    for verb, devices in ("attach", "1:0"), ("detach", "0"), ("attach", "0"):
        change(gpuhook, verb, container, devices)
    assert container.report().allowed_caps == {cap for mig in migs for cap in mig.caps}
    assert output(container, "find /proc/driver/nvidia | sort") == shown


@pytest.mark.labs("v2")
def test_a_containers_only_node_stays_detached(containers, gpuhook):
    container = containers.start(via="none", devices=["/dev/nvidia3"])
    change(gpuhook, "detach", container, "0")
    checked(gpuhook("watch", "--once"))
    assert container.report().allowed_minors == set()
