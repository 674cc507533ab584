"""The shim changes what a GPU needs, once, and is otherwise the runtime."""

import copy
import json
import os
import signal
import subprocess
from datetime import datetime
from pathlib import Path

import pytest

import cgroups
from tests.lab.base import SYSTEM_PATH, checked, run, sh, wait_for, write
from tests.lab.containers import product_program, runtime_program

pytestmark = pytest.mark.labs("v2")
SHIM = "gpuhook-runtime"
GRANT = {"allow": True, "type": "c", "major": 195, "minor": 3, "access": "rw"}


@pytest.fixture
def fake_runtime(host):
    """Puts a shell script in the runtime's place, and returns the environment for the shim."""

    def install(script, name="runc"):
        write(host.scratch / "bin" / name, f"#!/bin/sh\n{script}\n", 0o755)
        return {"PATH": f"{host.scratch}/bin:{SYSTEM_PATH}"}

    return install


def saved_spec(container):
    return json.loads((container.bundle / "config.json").read_text())


@pytest.mark.parametrize(
    "args",
    [
        "create --bundle {} id",
        "--root create --log-format=json run -d --bundle={} create",
        "-debug restore --image-path x -b {} --detach id",
        "create -b={} id",
        "--systemd-c create -b{} id",
        "create --bun {} id",
        "create id --bundle {}",
    ],
)
def test_each_way_to_name_the_bundle(containers, gpuhook, fake_runtime, args):
    container = containers.make(gpus="0", via="none")
    words = args.format(container.write_spec()).split()
    result = checked(gpuhook(*words, program=SHIM, env=fake_runtime('printf "%s\\n" "$@"')))
    assert (result.stdout.splitlines(), result.stderr) == (words, "")
    assert GRANT in saved_spec(container)["linux"]["resources"]["devices"]


def test_the_working_directory_and_cruns_config_option(containers, gpuhook, fake_runtime):
    container = containers.make(gpus="0", via="none")
    other = write(container.write_spec() / "other.json", json.dumps(container.spec))
    options = {"program": SHIM, "env": fake_runtime(":"), "cwd": container.bundle}
    checked(gpuhook("run", "-f", "other.json", "id", **options))
    assert "gpuhook" in json.loads(other.read_text())
    assert saved_spec(container) == container.spec
    checked(gpuhook("run", "id", **options))
    assert "gpuhook" in saved_spec(container)


def test_unknown_fields_and_the_files_mode_stay(containers, gpuhook, fake_runtime):
    container = containers.make(gpus="0", via="none")
    odd = {
        "big": 2**64 - 1,
        "real": 0.1,
        "text": "é\u2028\U0001f600<\0",
        "none": None,
        "deep": [[{}]],
    }
    for parent in (container.spec, container.spec["linux"], container.spec["mounts"][0]):
        parent["future"] = odd
    path = container.write_spec() / "config.json"
    path.chmod(0o640)
    os.chown(path, 7, 8)
    checked(gpuhook("create", "-b", container.bundle, "id", program=SHIM, env=fake_runtime(":")))
    saved = saved_spec(container)
    assert saved["future"] == saved["linux"]["future"] == saved["mounts"][0]["future"] == odd
    assert saved["process"] == container.spec["process"]
    assert (path.stat().st_mode & 0o777, path.stat().st_uid, path.stat().st_gid) == (0o640, 7, 8)


def test_running_again_injects_once_and_follows_the_request(containers):
    container = containers.make(gpus="0", via="shim")
    original = copy.deepcopy(container.spec)
    container.report()
    once = container.spec = saved_spec(container)
    assert container.report().allowed_minors == {3}
    assert saved_spec(container) == once

    container.spec["process"]["env"].append("NVIDIA_VISIBLE_DEVICES=1")
    report = container.report()
    assert report.present_minors == report.allowed_minors == {4}

    container.spec = saved_spec(container)
    container.spec["process"]["env"].append("NVIDIA_VISIBLE_DEVICES=void")
    assert container.report()["allowed"] == []
    assert saved_spec(container)["linux"] == original["linux"]
    assert saved_spec(container)["mounts"] == original["mounts"]


@pytest.mark.parametrize("name", ["nvidia-container-runtime-hook", "under-another-name"])
def test_together_with_the_hook_it_injects_once(host, containers, name):
    container = containers.make(gpus="0", via="shim")
    hook = host.scratch / name
    hook.symlink_to(product_program("nvidia-container-runtime-hook"))
    container.spec["hooks"] = {"prestart": [{"path": str(hook), "args": [name, "prestart"]}]}
    assert container.start().report().allowed_minors == {3}
    assert container.exec("cat", "/proc/self/mountinfo").stdout.count("gpuhook-driver") == 1


def test_an_annotation_cannot_pose_as_the_shims_note(containers):
    container = containers.make(gpus="0", via="shim")
    deny_all = container.spec["linux"]["resources"]["devices"]
    forged = {"format": 1, "added": {"linux.resources.devices": deny_all}}
    container.spec["annotations"] = {"gpuhook": json.dumps(forged)}
    assert container.report().allowed_minors == {3}
    assert saved_spec(container)["linux"]["resources"]["devices"][0] == deny_all[0]


@pytest.mark.parametrize("gpus", [None, "0"], ids=["shortcut", "python"])
def test_the_runtime_inherits_everything(host, containers, fake_runtime, gpus):
    """Compared with the same call made without the shim."""
    # The shell reads its own state first, by builtins: each fork changes its signal mask.
    env = fake_runtime(
        """while read -r line; do case $line in Sig[BI]*) echo $line; esac; done </proc/self/status
        echo /proc/self/fd/* $PPID; umask; pwd; cat; cat <&9
        env | grep -v ^_GPUHOOK_WRAPPED= | grep = | sort; echo complaint >&2; exit 42"""
    )
    env |= {"LD_LIBRARY_PATH": "/theirs", "LISTEN_FDS": "1", "LC_ALL": "nonsense"}
    bundle = containers.make(gpus=gpus, via="none").write_spec()
    extra = write(host.scratch / "extra", "descriptor 9\n")
    wrapper = f'trap "" USR1; exec 9<{extra}; exec env --block-signal=USR2 "$@"'

    def through(program):
        command = ("sh", "-c", wrapper, "-", program, "create", "-b", bundle, "id")
        result = run(*command, env=env, input="stdin\n", cwd=host.scratch, umask=0o027)
        return result.returncode, result.stdout, result.stderr

    direct = through(host.scratch / "bin/runc")
    assert direct[0] == 42
    assert f"SigBlk: {1 << signal.SIGUSR2 - 1:016x}\n" in direct[1]
    assert "/proc/self/fd/9 " in direct[1]
    assert "stdin\ndescriptor 9\n" in direct[1]
    assert through(product_program(SHIM)) == direct


def test_a_signal_reaches_the_container(containers):
    script = "trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done"
    container = containers.make(gpus="0", via="shim", args=("sh", "-c", script))
    command = [*container.command, "run", "-b", container.write_spec(), container.id]
    with subprocess.Popen(command, env=container.env, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 7


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_errors_reach_the_runtimes_log(host, containers, gpuhook, log_format):
    log = write(host.scratch / "log", "")
    bundle = containers.make(gpus='9"\n9', via="none").write_spec()
    options = ("--log", log, "--log-format", log_format)
    result = gpuhook(*options, "create", "-b", bundle, "id", program="nvidia-container-runtime")
    assert result.returncode == 1
    (line,) = log.read_text().splitlines()
    assert "unknown device" in line
    assert "unknown device" in result.stderr
    if log_format == "json":
        record = json.loads(line)
        assert record["level"] == "error"
        assert datetime.fromisoformat(record["time"]).tzinfo
    else:
        assert " level=error msg=" in line


def test_version_and_features_are_the_runtimes(gpuhook):
    version = checked(gpuhook("--version", program=SHIM)).stdout
    assert version.startswith("NVIDIA Container Runtime version ")
    assert version.endswith(sh(runtime_program("runc"), "--version"))
    features = checked(gpuhook("features", program=SHIM))
    assert (features.stdout, features.stderr) == (sh(runtime_program("runc"), "features"), "")


def test_the_configured_runtime_is_found_with_no_path(host, fake_runtime):
    fake_runtime("echo mine", name="other")
    host.write_config(
        f'[nvidia-container-runtime]\nruntimes = ["missing", "{host.scratch}/bin/other"]'
    )
    for _ in range(2):
        assert sh(product_program(SHIM), "kill", "id", env={}) == "mine\n"
    host.write_config("broken = [")
    assert sh(product_program(SHIM), "kill", "id", env={}) == "mine\n"


def test_it_never_wraps_itself(host, gpuhook, fake_runtime):
    env = fake_runtime("echo the real one", name="crun")
    (host.scratch / "bin/runc").symlink_to(product_program(SHIM))
    assert gpuhook("list", program=SHIM, env=env).stdout == "the real one\n"

    fake_runtime(f'{product_program(SHIM)} "$@"')
    result = gpuhook("list", program=SHIM, env=env)
    assert result.returncode == 1
    assert "the runtime calls gpuhook back" in result.stderr

    host.write_config('[nvidia-container-runtime]\nruntimes = ["nvidia-container-runtime"]')
    env = {"PATH": str(product_program("nvidia-container-runtime").parent)}
    assert (
        "none of nvidia-container-runtime is found" in gpuhook("list", program=SHIM, env=env).stderr
    )


@pytest.mark.labs("v1", "v2")
@pytest.mark.parametrize("source", ["stdin", "file"])
@pytest.mark.parametrize("runtime", ["crun"])
def test_an_update_that_changes_the_list_keeps_the_grant(host, containers, runtime, source):
    container = containers.start(gpus="0", via="shim", runtime=runtime)
    stored = container.spec["linux"]["resources"]["devices"]
    unrelated = {"allow": True, "type": "c", "major": host.majors["unrelated"], "access": "rwm"}

    def allowed_after(devices):
        if source == "file":
            container.update(resources={"devices": devices})
        else:
            text = json.dumps({"devices": devices})
            checked(container.runtime("update", "--resources", "-", container.id, input=text))
        report = container.report()
        return report.allowed_minors, "unrelated" in report["allowed"]

    assert allowed_after([*stored, unrelated]) == ({3}, True)
    assert allowed_after(stored) == ({3}, False)


@pytest.mark.labs("v1", "v2", "v1-systemd", "v2-systemd")
@pytest.mark.parametrize("via", ["hook", "shim"])
def test_a_privileged_container_keeps_every_device(containers, via):
    container = containers.start(gpus="0", via=via, privileged=True)
    if container.unit:
        sh("systemctl", "daemon-reload")
    report = container.report()
    assert report.allowed_minors == set(range(80))
    assert "unrelated" in report["allowed"]
    assert report.cuda_version == 12040


@pytest.mark.labs("v1", "v2", "v1-systemd", "v2-systemd")
@pytest.mark.parametrize("via", ["hook", "shim"])
@pytest.mark.parametrize("runtime", ["runc-rc93", "runc", "crun"])
def test_nothing_is_left_behind(lab, containers, via, runtime):
    # In this lab crun cannot make a scope: see test_survival.
    systemd = lab.endswith("systemd") and (lab, runtime) != ("v1-systemd", "crun")

    def traces():
        places = ("/sys/fs/cgroup", "/sys/fs/bpf", "/run/gpuhook", "/var/lib/gpuhook", "/dev")
        # The lab's memory hierarchy is a plain tmpfs, where crun cannot remove its directory.
        real = ("-path", "/sys/fs/cgroup/memory", "-prune", "-o", "-print")
        found = run("find", *places, "/run/systemd/transient", *real).stdout.splitlines()
        mounts = Path("/proc/self/mountinfo").read_text().splitlines()
        return {path for path in (*found, *mounts) if "lab" not in path or "/sys/" in path}

    def cycle():
        container = containers.start(gpus="0", via=via, runtime=runtime, systemd=systemd)
        assert container.report().allowed_minors == {3}
        container.delete()
        return container.id

    first = cycle()  # It fills the store and the caches, which belong to the host.
    wait_for(lambda: not any(first in path for path in traces()), "the first cgroup to go")
    before = traces()
    cycle()
    wait_for(lambda: traces() <= before, "every trace to go", timeout=30)


@pytest.mark.parametrize(("gid", "groups"), [(44, "1000 44"), (0, "1000")])
def test_a_nodes_group_is_added_unless_it_is_roots(containers, gid, groups):
    os.chown("/dev/nvidia3", 0, gid)
    os.chmod("/dev/nvidia3", 0o660)
    result = containers.run("id", "-G", gpus="0", via="shim", user=(1000, 1000))
    assert result.stdout.strip() == groups


def test_a_config_named_for_one_command_does_not_become_the_last_good_one(host, gpuhook):
    host.write_config("[gpuhook]")
    checked(gpuhook("info"))
    other = write(host.scratch / "other.toml", 'nvidia-container-runtime.runtimes = ["absent"]')
    checked(gpuhook("--config", other, "info"))
    host.write_config("broken = [")
    checked(gpuhook("list", program=SHIM))


@pytest.mark.parametrize("runtime", ["crun"])
def test_a_runtime_with_no_cgroups_leaves_its_callers_alone(containers, runtime):
    container = containers.make(gpus="0", runtime=runtime)
    container.command = [*container.command, "--cgroup-manager=disabled"]
    assert container.report().present_minors == {3}
    assert not os.listxattr(cgroups.locate(os.getpid()).path)
