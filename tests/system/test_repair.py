"""check finds the containers that lost a GPU, and repair gives back exactly what they had."""

import errno
import json
import os
import re
from pathlib import Path

import pytest

import cgroups
from cgroups import bpf, ebpf
from tests.lab import parts, spec, system
from tests.lab.base import BUNDLE, checked, run, sh, wait_for, write
from tests.lab.ways import DRIVER_DIR, LIB, make_read_only, output
from tests.system import live_rule

pytestmark = pytest.mark.labs("v1", "v2")


def revoke(container):
    """What a runtime or systemd does when it writes the cgroup anew, knowing of no GPU."""
    cgroup = cgroups.locate(container.pid)
    if cgroup.version == 1:
        for line in Path(cgroup.path, "devices.list").read_text().splitlines():
            if line.startswith("c 195:"):
                Path(cgroup.path, "devices.deny").write_text(line)
        return
    policy = [cgroups.Rule("c", major, None, "rwm") for major in (1, 5, 136)]
    policy.append(cgroups.Rule("c", None, None, "m"))
    with bpf.open_cgroup(cgroup.path) as fd, bpf.load(ebpf.from_policy(policy)) as new:
        (program_id, *others), flags = bpf.attached(fd)
        for other in others:
            with bpf.open_program(other) as program:
                bpf.detach(fd, program)
        with bpf.open_program(program_id) as old:
            bpf.replace(fd, old, new, flags)


def statuses(gpuhook, *args):
    result = gpuhook("check", "--json", *args)
    found = {one["id"]: one["status"] for one in json.loads(result.stdout)["containers"]}
    assert result.returncode == int(any(status != "ok" for status in found.values()))
    return found


def started_by_nvidia(host, containers, how, gpus="0", **options):
    """With the spec that NVIDIA's tools would leave, and a rule in the live cgroup only."""
    if how == "spec":
        return containers.start(via="none", devices=["/dev/nvidia3", "/dev/nvidiactl"], **options)
    container = containers.make(gpus=gpus if how == "hook" else None, via="none", **options)
    control = live_rule.hook(3, 255)
    script = f"#!/bin/sh\nexec {' '.join(control['args'])}"
    if how == "hook":
        path = write(host.scratch / "nvidia-container-runtime-hook", script, 0o755)
        args = [path.name, "prestart"]
    else:
        path = write(host.scratch / "containerd", script, 0o755)
        args = ["containerd", "oci-hook", "--", "/usr/bin/nvidia-container-cli", "configure"]
        args += ["--device=0", "--utility", "--pid={{pid}}", "{{rootfs}}"]
    container.spec["hooks"] = {"prestart": [{**control, "path": str(path), "args": args}]}
    return container.start()


@pytest.mark.parametrize("via", ["hook", "shim"])
@pytest.mark.parametrize("runtime", ["runc-rc93", "runc", "crun"])
def test_check_then_repair(host, containers, gpuhook, via, runtime):
    containers.start(via=via, runtime=runtime)
    healthy = containers.start(gpus="1", via=via, runtime=runtime)
    hurt = containers.start(gpus="0,2", via=via, runtime=runtime)
    had, pid = hurt.report()["allowed"], hurt.pid
    assert statuses(gpuhook) == {healthy.id: "ok", hurt.id: "ok"}

    revoke(hurt)
    assert statuses(gpuhook) == {healthy.id: "ok", hurt.id: "lost"}
    assert statuses(gpuhook, healthy.id) == {healthy.id: "ok"}
    assert f"{hurt.id}, in cgroup {hurt.cgroup}, cannot open" in gpuhook("check").stdout
    assert (
        f"{hurt.id}: would restore /dev/nvidiactl" in checked(gpuhook("repair", "--dry-run")).stdout
    )
    assert hurt.report().allowed_minors == set()

    assert f"{hurt.id}: restored" in checked(gpuhook("repair")).stdout
    assert hurt.report()["allowed"] == had
    assert hurt.state()["pid"] == pid
    assert statuses(gpuhook) == {healthy.id: "ok", hurt.id: "ok"}


@pytest.mark.parametrize("how", ["hook", "cli", "spec"])
def test_containers_of_nvidias_toolkit(host, containers, gpuhook, how):
    container = started_by_nvidia(host, containers, how)
    checked(container.exec("mknod", "/dev/nvidia4", "c", "195", "4"))
    assert statuses(gpuhook) == {container.id: "ok"}
    revoke(container)
    assert statuses(gpuhook) == {container.id: "lost"}
    checked(gpuhook("repair"))
    assert set(container.report()["allowed"]) == {"nvidia3", "nvidiactl"}


@pytest.mark.labs("v1-systemd", "v2-systemd")
def test_a_repair_lasts(host, containers, gpuhook):
    container = started_by_nvidia(host, containers, "hook")
    sh("systemctl", "daemon-reload")
    assert container.report().allowed_minors == set()
    checked(gpuhook("repair"))
    sh("systemctl", "daemon-reload")
    assert container.report().allowed_minors == {3}


@pytest.mark.parametrize(
    "options", [{"gpus": "0"}, {"gpus": "0", "via": "shim"}, {"gpus": "all", "via": "none"}]
)
def test_a_node_of_its_own_making_earns_nothing(containers, gpuhook, options):
    container = containers.start(**options)
    had = container.report().allowed_minors
    script = (
        "rm -f /dev/nvidia3 /dev/nvidiactl; for n in 3 4 ctl; do mknod /dev/nvidia$n c 195 4; done"
    )
    checked(container.exec("sh", "-ec", script))
    revoke(container)
    checked(gpuhook("repair"))
    assert container.report().allowed_minors == had


def test_a_node_in_the_spec_with_no_rule_earns_nothing(containers, gpuhook):
    container = containers.make(via="none", devices=["/dev/nvidia3", "/dev/nvidia4"])
    container.spec["linux"]["resources"]["devices"].pop()
    revoke(container.start())
    checked(gpuhook("repair"))
    assert container.report().allowed_minors == {3}


def test_a_paused_container(containers, gpuhook):
    container = containers.start(gpus="0")
    revoke(container)
    container.pause()
    assert statuses(gpuhook) == {container.id: "lost"}
    checked(gpuhook("repair"))
    container.resume()
    assert container.report().allowed_minors == {3}


@pytest.mark.parametrize("via", ["hook", "shim"])
def test_another_state_directory(host, containers, gpuhook, via):
    container = containers.make(gpus="0", via=via)
    container.command = [*container.command, "--root", host.scratch / "state"]
    host.cleanups.callback(container.runtime, "delete", "--force", container.id)
    container.start()
    assert statuses(gpuhook, "--runtime-root", host.scratch / "state") == {container.id: "ok"}
    assert statuses(gpuhook) == ({container.id: "ok"} if via == "hook" else {})


def test_a_pods_name_stays_text(containers, gpuhook):
    container = containers.make(gpus="0")
    names = {"sandbox-namespace": "ns", "sandbox-name": "[red]\x1b[2J", "container-name": "a\nb"}
    container.spec["annotations"] = {
        f"io.kubernetes.cri.{key}": name for key, name in names.items()
    }
    container.start()
    assert r"ns/[red]\x1b[2J/a\nb" in checked(gpuhook("check")).stdout


def test_an_unknown_id(gpuhook):
    result = gpuhook("repair", "nope")
    assert (result.returncode, result.stdout) == (1, "")
    assert "'nope' matches no running GPU containers" in result.stderr


def test_a_request_that_the_hook_ignored_earns_nothing(host, containers, gpuhook):
    """NVIDIA's hook may have had a stricter configuration than ours."""
    container = containers.make(gpus="all", via="none")
    hook = write(host.scratch / "nvidia-container-runtime-hook", "#!/bin/sh", 0o755)
    container.spec["hooks"] = {"prestart": [{"path": str(hook)}]}
    script = "mknod /dev/nvidiactl c 195 255; mknod /dev/nvidia5 c 195 5"
    checked(container.start().exec("sh", "-ec", script))
    assert statuses(gpuhook) == {}
    checked(gpuhook("repair"))
    assert container.report()["allowed"] == []


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_a_bundle_that_was_used_again(containers, gpuhook, runtime):
    first = containers.start(gpus="0", via="shim", runtime=runtime)
    first.spec["process"].update(env=["NVIDIA_VISIBLE_DEVICES=1"], args=["/bin/true"])
    first.spec["linux"]["cgroupsPath"] += "-second"
    checked(first.runtime("run", "--bundle", first.write_spec(), "second"))
    revoke(first)
    checked(gpuhook("repair"))
    own, other = (cgroups.Rule("c", 195, minor) for minor in (3, 4))
    assert cgroups.denied(cgroups.locate(first.pid), [own, other]) == [other]


def kinds(gpuhook, container):
    (found,) = json.loads(gpuhook("check", "--json", container.id).stdout)["containers"]
    return found["status"], [problem["kind"] for problem in found["problems"]]


def watch_once(gpuhook):
    return json.loads(gpuhook("watch", "--once", "--json").stdout)


@pytest.mark.labs("v1")
@pytest.mark.parametrize("options", [{"via": "shim", "read_only": True}, {"userns": True}])
def test_nodes_and_files_that_are_gone(host, containers, gpuhook, options):
    container = containers.start(gpus="0", **options)
    had = container.report()
    if "userns" in options:
        sh("nsenter", "-t", container.pid, "-m", "/bin/umount", "/dev/nvidia3")
    else:
        output(container, "rm /dev/nvidia3 /dev/nvidiactl; mknod /dev/nvidiactl c 1 3")
    assert kinds(gpuhook, container) == ("lost", ["nodes"])
    inits = len(host.nvml.inits)
    assert watch_once(gpuhook)["repaired"] == [container.id]
    assert (container.report(), len(host.nvml.inits)) == (had, inits)

    system.remove("/var/lib/gpuhook/store")
    assert container.report().cuda_version is None
    assert kinds(gpuhook, container) == ("stale", ["driver-files"])
    checked(gpuhook("repair"))
    assert container.report() == had


@pytest.mark.labs("v1")
@pytest.mark.parts("driver-535", "crun")
def test_a_new_driver_with_no_restart(host, containers, gpuhook):
    host.install("535")
    host.load("535")
    old = host.version
    everyone = [
        containers.make(gpus="0"),
        containers.make(gpus="0", via="shim", runtime="crun", read_only=True),
        containers.make(gpus="0", userns=True),
    ]
    # The image's own copy is covered by a mount, which must follow.
    write(everyone[1].rootfs / f"{LIB[1:]}/libcuda.so.1", "the image's own")
    for container in everyone:
        assert container.start().report().cuda_version == 12020
    busy = everyone[0]
    output(busy, "LD_PRELOAD=libcuda.so.1 probe watch /dev/null /dev/null >/dev/null 2>&1 &")
    busy.counts()

    host.unload()
    assert kinds(gpuhook, busy) == ("faulty", ["no-driver"])
    host.install("550")
    host.load("550")
    assert kinds(gpuhook, everyone[1]) == ("stale", ["old-driver"])
    assert "would mount the loaded driver" in gpuhook("repair", "--dry-run").stdout
    result = gpuhook("repair")
    pid = re.search(r"libraries loaded in probe \(pid (\d+)\); restart", result.stdout)[1]
    assert (result.returncode, result.stderr) == (1, "")
    for container in everyone:
        report = container.report()
        assert (report.cuda_version, report.allowed_minors) == (12040, {3})
        assert old not in Path(f"/proc/{container.pid}/mountinfo").read_text()
        assert old not in output(container, f"ls {LIB}")
        output(container, f"test -s {LIB}/libcuda.so.{host.version}; ! touch {DRIVER_DIR}/x")
    os.kill(int(pid), 9)
    wait_for(lambda: gpuhook("check").returncode == 0, "the old libraries to go")


@pytest.mark.slow
@pytest.mark.labs("v2")
@pytest.mark.parts("driver-535")
@pytest.mark.parametrize("case", ["no store", "read-only filesystem", "a volume of its own"])
def test_a_new_driver_in_an_awkward_root(host, containers, gpuhook, case):
    host.install("535")
    host.load("535")
    container = containers.make(gpus="0", via="shim")
    pinned = f"/lib/libnvidia-pinned.so.{host.version}"
    if case == "no store":
        host.write_config('[gpuhook]\nstore = ""\n')
    elif case == "read-only filesystem":
        make_read_only(container)
    else:
        source = write(host.scratch / pinned[5:], "its own")
        container.spec["mounts"].append(spec.bind(source, pinned))
    assert container.start().report().cuda_version == 12020
    host.install("550")
    host.load("550")
    checked(gpuhook("repair"))
    assert container.report().cuda_version == 12040
    assert container.exec("cat", pinned).stdout == "its own" * ("volume" in case)


@pytest.mark.labs("v2")
def test_numbers_that_changed_hands(host, containers, gpuhook):
    for via in ("hook", "shim"):
        container = containers.start(gpus="0", via=via)
        first, second = host.gpus[:2]
        first.minor, second.minor = second.minor, first.minor
        host.load()
        checked(gpuhook("refresh"))
        assert kinds(gpuhook, container) == ("lost", ["numbers", "excess"])
        checked(gpuhook("repair"))
        report = container.report()
        assert report.present_minors == report.allowed_minors == {first.minor}

        # nvidia-uvm is unloaded, and another driver takes its major. Then it is back.
        devices, uvm = Path("/proc/devices"), host.majors["nvidia-uvm"]
        without_uvm = devices.read_text().replace("nvidia-uvm", "infiniband")
        devices.write_text(without_uvm)
        assert kinds(gpuhook, container) == ("faulty", ["excess", "no-driver"])
        assert gpuhook("repair").returncode == 1
        assert "nvidia-uvm" not in container.report()["allowed"]
        moved = host.majors["unrelated"]
        devices.write_text(without_uvm.replace(f"{uvm} inf", f"{moved} nvidia-uvm\n{uvm} inf"))
        assert kinds(gpuhook, container) == ("lost", ["numbers"])
        checked(gpuhook("repair"))
        report = container.report()
        assert report["nodes"]["/dev/nvidia-uvm"]["major"] == moved
        assert {"nvidia-uvm", "unrelated"} & {*report["allowed"]} == {"unrelated"}
        container.delete()
        host.load()


@pytest.mark.labs("v2")
def test_everyone_agrees_on_a_lost_gpu(host, containers, gpuhook):
    hurt, healthy = containers.start(gpus="0,1"), containers.start(gpus="2")
    host.lose(1)
    findings = json.loads(gpuhook("doctor", "--json").stdout)["findings"]
    (finding,) = (one for one in findings if one["check"] == "containers")
    assert finding["message"] == f"1 of 2 have a faulty GPU, or no driver: {hurt.id[:12]}"
    assert watch_once(gpuhook)["unrepaired"] == [hurt.id]
    host.lose(2)
    assert statuses(gpuhook) == {hurt.id: "faulty", healthy.id: "faulty"}
    result = gpuhook("repair", hurt.id)
    assert (result.returncode, "is lost" in result.stdout) == (1, True)

    checked(gpuhook("attach", hurt.id, "--device", "3"))
    assert hurt.report().allowed_minors == {3, 4, 6}
    checked(gpuhook("detach", hurt.id, "--device", host.gpus[1].uuid))
    assert hurt.report().allowed_minors == {3, 6}
    assert statuses(gpuhook, hurt.id) == {hurt.id: "ok"}


@pytest.mark.parts("old-kernel")
def test_the_hosts_dev_is_left_alone(containers):
    revoke(containers.start(gpus="0"))
    before = os.stat("/dev").st_mtime_ns, Path("/proc/self/mountinfo").read_text()
    for wrapper in ((), (parts.path("old-kernel") / "old-kernel", errno.ENOSYS)):
        assert "cannot open /dev/nvidiactl" in run(*wrapper, BUNDLE / "bin/gpuhook", "check").stdout
    assert (os.stat("/dev").st_mtime_ns, Path("/proc/self/mountinfo").read_text()) == before


@pytest.mark.labs("v2")
def test_nvidias_containers_are_not_ok_once_their_gpu_is_lost_or_moved(host, containers, gpuhook):
    started = [started_by_nvidia(host, containers, "hook", gpus).id for gpus in ("0", "all")]
    host.lose(0)
    assert statuses(gpuhook) == statuses(gpuhook) == dict.fromkeys(started, "faulty")
    first, second = host.gpus[:2]
    first.lost, first.minor, second.minor = False, second.minor, first.minor
    host.load()
    assert statuses(gpuhook) == dict(zip(started, ("unknown", "ok"), strict=True))


@pytest.mark.labs("v2")
def test_a_placeholder_node_is_none_of_ours(containers, gpuhook):
    container = containers.make(via="none", devices=["/dev/nvidia3", "/dev/nvidiactl", "/dev/null"])
    container.spec["linux"]["devices"][-1]["path"] = "/dev/nvidia-uvm"
    before = container.start().report()["allowed"]
    checked(gpuhook("watch", "--once"))
    assert container.report()["allowed"] == before
    output(container, "echo >/dev/null")
