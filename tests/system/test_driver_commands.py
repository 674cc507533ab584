"""`gpuhook driver`. What unloads a module is in test_driver_guest.py."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import nvml
from tests.lab.base import run, sh, wait_for, write
from tests.system.driver_tools import (
    DRIVER_ROOT,
    NEXT_VERSION,
    RUN,
    STORE,
    answer,
    closed_gate,
    hold,
    pci_devices,
    spawn,
    spawn_gpuhook,
    unable_to_unload,
    use_driver_container,
)

pytestmark = [pytest.mark.labs("v2"), pytest.mark.parts("no-unloading")]
POD = "0f0e6c1a-93a1-4b0e-8a57-1d2c3b4a5f60"


@pytest.fixture
def prepare():
    def call(version, *flags, status=0):
        command = (*unable_to_unload(), "driver", "prepare")
        return answer(run(*command, "--version", version, "--json", *flags), status)

    return call


def make_drm_node(host, device):
    """A simulated GPU's own nodes cannot be opened, so its DRM node gets the numbers of another."""
    numbers = os.stat(device).st_rdev
    directory = pci_devices(host) / host.gpus[0].bus_id / "drm/renderD128"
    write(directory / "dev", f"{os.major(numbers)}:{os.minor(numbers)}\n")


def spawn_python(host, script):
    process = spawn(host, sys.executable, "-c", script, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


def holding(gpuhook):
    return {it["pid"]: it for it in answer(gpuhook("driver", "holders", "--json"))["processes"]}


def test_status_asks_no_nvml_and_changes_nothing(host, gpuhook):
    host.nvml.hang()
    status = answer(gpuhook("driver", "status", "--json"))
    assert (status["state"], status["module"], status["cuda"]) == ("ready", host.version, "12.4")
    assert (status["manager"], status["installed"]) == ("host", {"/": [host.version]})
    assert f"Module:     {host.version}\n" in gpuhook("driver", "status").stdout
    assert (host.nvml.inits, STORE.exists(), RUN.exists()) == ([], False, False)


def test_status_names_each_state(host, gpuhook):
    def state(code):
        status = answer(gpuhook("driver", "status", "--json"), code)
        return status["state"], status["manager"]

    use_driver_container(host)
    assert state(0) == ("ready", "container")
    host.nvml.fail(nvml.VERSION_MISMATCH)
    gpuhook("info")
    assert state(0) == ("degraded", "container")
    for initstate, name in ("coming", "loading"), ("going", "unloading"):
        host.set_initstate(initstate)
        assert state(3) == (name, "container")
    host.load(NEXT_VERSION)
    assert state(3) == ("mismatched", "unknown")
    host.unload()
    assert state(3) == ("absent", None)


def test_wait_blocks_until_the_driver_is_ready(host, gpuhook):
    host.unload()
    waiting = spawn_gpuhook(host, "driver", "wait")
    assert answer(gpuhook("driver", "wait", "--timeout", "1", "--json"), 3)["state"] == "absent"
    assert waiting.poll() is None
    host.load()
    assert "ready" in waiting.communicate(timeout=120)[0]
    assert waiting.returncode == 0


def test_the_hosts_own_driver_is_left_alone(host, gpuhook, prepare):
    for version in (host.version, NEXT_VERSION):
        assert prepare(version, status=3)["verdict"] == "host-managed"
    gpuhook("info")
    host.uninstall()  # Only the store has it now.
    assert prepare(NEXT_VERSION, "--dry-run", status=3)["verdict"] == "host-managed"
    assert not list(RUN.glob("driver-*"))


def test_the_hosts_driver_is_left_alone_after_an_upgrade_that_the_store_missed(host, prepare):
    host.load("535.247.01")
    make_drm_node(host, "/dev/full")
    holder = hold(host, "/dev/full")
    assert prepare(NEXT_VERSION, "--stop-holders", status=3)["verdict"] == "host-managed"
    assert holder.poll() is None


def test_a_restarted_driver_pod_reuses_its_module(host, gpuhook, prepare):
    use_driver_container(host)
    gpuhook("info")
    sh("umount", DRIVER_ROOT)
    make_drm_node(host, "/dev/full")
    holder = hold(host, "/dev/full")
    outcome = prepare(host.version, "--stop-holders", "--force")
    assert (outcome["verdict"], outcome["unloaded"], holder.poll()) == ("reuse", [], None)
    assert not list(RUN.glob("driver-*"))


def test_with_a_digest_reuse_is_what_the_driver_container_will_do(host, gpuhook):
    def verdict(*flags, **env):
        return answer(gpuhook("driver", "prepare", "--dry-run", "--json", *flags, env=env))[
            "verdict"
        ]

    use_driver_container(host)
    assert verdict("--digest=a") == "unload"
    write("/run/nvidia/nvidia-driver.state", "a\n")
    assert verdict("--digest=a") == verdict("--version=550", DRIVER_CONFIG_DIGEST="a") == "reuse"
    assert verdict(f"--version={host.version}", DRIVER_CONFIG_DIGEST="b") == "unload"
    assert verdict(f"--version={host.version}") == "reuse"


def test_nobody_is_stopped_while_a_console_has_the_driver(host, prepare):
    use_driver_container(host)
    host.load(dependents=("nvidia_uvm", "nvidia_modeset", "nvidia_drm"))
    write("/sys/module/nvidia_drm/refcnt", "1\n")
    # The simulated driver's nodes cannot be opened, so it is lent the major of /dev/ptmx.
    devices = Path("/proc/devices")
    devices.write_text(devices.read_text().replace("\n", "\n  5 nvidia-nvswitch0\n", 1))
    holder = hold(host, "/dev/ptmx")
    outcome = prepare(NEXT_VERSION, "--stop-holders", "--force", status=4)
    assert outcome["message"].startswith("nvidia_drm is in use, but by no process")
    assert ([it["pid"] for it in outcome["holders"]["processes"]], holder.poll()) == (
        [holder.pid],
        None,
    )


def test_with_no_module_the_verdict_is_install(host, prepare):
    host.unload()
    assert prepare(NEXT_VERSION, "--dry-run")["verdict"] == "install"
    assert not RUN.exists()
    assert prepare(NEXT_VERSION)["verdict"] == "install"
    assert (RUN / "driver-expected").exists()


def test_a_dry_run_stops_and_unloads_nothing(host, gpuhook, prepare):
    use_driver_container(host)
    host.load(dependents=("nvidia_uvm", "nvidia_modeset", "nvidia_drm"))
    idle = prepare(NEXT_VERSION, "--dry-run")
    assert (idle["verdict"], idle["unloaded"]) == ("unload", [])
    order = [module["name"] for module in idle["holders"]["modules"]]
    assert order == ["nvidia_drm", "nvidia_modeset", "nvidia_uvm", "nvidia"]

    write("/sys/module/nvidia_drm/refcnt", "1\n")
    assert "nvidia_drm is in use" in prepare(NEXT_VERSION, "--dry-run", status=4)["message"]

    make_drm_node(host, "/dev/full")
    holder = hold(host, "/dev/full")
    flags = ("--dry-run", "--stop-holders", "--evict", "--force")
    result = gpuhook("driver", "prepare", "--version", NEXT_VERSION, *flags)
    assert result.returncode == 4
    assert result.stdout.startswith(f"busy: the driver is held by sleep (pid {holder.pid}")
    assert (holder.poll(), RUN.exists()) == (None, False)


def test_nobody_is_stopped_when_prepare_itself_is_a_holder(host):
    use_driver_container(host)
    make_drm_node(host, "/dev/full")
    holder = hold(host, "/dev/full")
    command = ("driver", "prepare", "--version", NEXT_VERSION, "--stop-holders", "--force")
    with open("/dev/full") as device:
        result = run(*unable_to_unload(), *command, stdin=device)
    assert (result.returncode, holder.poll()) == (4, None)
    assert "neither PID 1 nor itself" in result.stdout


def fake_modules_disabled(host, value):
    """On a tmpfs: a kernel never takes that setting back, and may not have it at all."""
    kernel = Path("/proc/sys/kernel")
    boot_id = (kernel / "random/boot_id").read_text()
    sh("mount", "-t", "tmpfs", "cover", kernel)
    host.cleanups.callback(sh, "umount", kernel)
    write(kernel / "random/boot_id", boot_id)
    write(kernel / "modules_disabled", f"{value}\n")


@pytest.mark.parametrize(
    ("code", "modules_disabled", "advice"),
    [
        (errno.EPERM, 0, "CAP_SYS_MODULE"),
        (errno.EPERM, 1, "kernel.modules_disabled is set, so reboot"),
        (errno.ENOSYS, 0, "reboot the host"),
    ],
)
def test_nobody_is_stopped_for_an_unload_that_would_be_refused(
    host, code, modules_disabled, advice
):
    fake_modules_disabled(host, modules_disabled)
    use_driver_container(host)
    make_drm_node(host, "/dev/full")
    holder = hold(host, "/dev/full")
    command = ("driver", "prepare", "--version", NEXT_VERSION, "--stop-holders", "--force")
    result = run(*unable_to_unload(code), *command)
    assert (result.returncode, result.stderr.count("\n"), holder.poll()) == (1, 1, None)
    assert advice in result.stderr


def test_nobody_is_stopped_when_pid_1_is_a_holder(host):
    use_driver_container(host)
    make_drm_node(host, "/dev/full")
    # A new PID namespace needs a /proc of its own, with the simulated driver in it.
    script = f"""
        mkdir {host.scratch}/proc && cd {host.scratch} && mount -t proc proc proc
        mount --rbind /proc/driver proc/driver && mount --bind /proc/devices proc/devices
        mount --rbind proc /proc
        trap 'echo signalled' TERM
        exec 3</dev/full
        sleep 9999 &
        (exec "$@" 3<&-) || echo "status $?"
        kill $! && wait $! || echo "the other holder ended with $?"
    """
    flags = ("--version", NEXT_VERSION, "--stop-holders", "--force", "--timeout", "0", "--json")
    command = (*unable_to_unload(), "driver", "prepare", *flags)
    printed = sh("unshare", "--pid", "--fork", "--mount", "sh", "-ec", script, "sh", *command)
    outcome, end = json.JSONDecoder().raw_decode(printed)
    assert "neither PID 1 nor itself" in outcome["message"]
    assert [it["pid"] == 1 for it in outcome["holders"]["processes"]] == [True, False]
    assert (outcome["stopped"], outcome["killed"]) == ([], [])
    assert printed[end:].strip() == "status 4\nthe other holder ended with 143"


def test_a_container_is_not_taken_for_our_nvml_by_its_name(host, containers, prepare):
    use_driver_container(host)
    make_drm_node(host, "/dev/full")
    script = (
        "exec 3</dev/full; printf gpuhook-nvml >/proc/$$/comm; echo held; sleep 9999 3<&- & wait"
    )
    container = containers.start(args=["sh", "-c", script])
    wait_for(lambda: "held" in container.output, "the container to open the node")
    assert f"gpuhook-nvml (pid {container.pid}" in prepare(NEXT_VERSION, status=4)["message"]
    assert container.state()["status"] == "running"


def test_one_prepare_at_a_time(host, gpuhook):
    with closed_gate():
        result = gpuhook("driver", "prepare", "--version", host.version, "--timeout", "0")
    assert result.returncode == 1
    assert "another `gpuhook driver prepare` is at work" in result.stderr


@pytest.mark.parametrize(
    "flags",
    [
        ["--version", "550"],
        ["--version", ""],
        ["--force"],
        ["--timeout", "nan"],
        ["--timeout", "-1"],
    ],
)
def test_bad_options_get_one_line(gpuhook, flags):
    result = gpuhook("driver", "prepare", "--version", NEXT_VERSION, *flags)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert flags[0] in result.stderr


def test_holders_by_descriptor_mapping_and_thread(host, gpuhook):
    make_drm_node(host, "/dev/zero")
    renamed = host.scratch / "any name"
    host.make_node(renamed, 1, 5)
    rest = "print(flush=True); time.sleep(9999)"
    start = "import ctypes, os, threading, time; libc = ctypes.CDLL(None); "
    opened = start + "fd = os.open('/dev/zero', os.O_RDONLY); "
    by_descriptor = hold(host, f"'{renamed}'")
    by_mapping = spawn_python(
        host, f"{opened} libc.mmap(None, 4096, 1, 2, fd, ctypes.c_long(0)); os.close(fd); {rest}"
    )
    by_thread = spawn_python(
        host,
        f"{opened} threading.Thread(target=time.sleep, args=[9999]).start(); print(flush=True);"
        "libc.pthread_exit(None)",
    )
    wait_for(lambda: ") Z " in Path(f"/proc/{by_thread.pid}/stat").read_text(), "a thread to end")
    spawn_python(host, f"{start} os.open('/dev/zero', os.O_PATH); {rest}")
    hold(host, "/dev/null")
    found = holding(gpuhook)
    assert set(found) == {by_descriptor.pid, by_mapping.pid, by_thread.pid}
    assert {tuple(it["devices"]) for it in found.values()} == {("dri/renderD128",)}


@pytest.mark.labs("v1", "v2")
def test_holders_are_named_by_container_and_pod(host, containers, gpuhook):
    make_drm_node(host, "/dev/full")
    script = (
        "exec 3</dev/full; printf 'a\\033[2Jb' >/proc/$$/comm; echo held; sleep 9999 3<&- & wait"
    )
    container = containers.make(args=["sh", "-c", script])
    container.spec["linux"]["cgroupsPath"] = f"/kubepods/pod{POD}/{'ab' * 32}"
    container.start()
    wait_for(lambda: "held" in container.output, "the container to open the node")
    holder = holding(gpuhook)[container.pid]
    assert (holder["container"], holder["pod"]) == ("ab" * 32, POD)
    table = gpuhook("driver", "holders").stdout
    assert POD in table
    assert "a\\x1b[2Jb" in table
