"""What a start does in each state of the driver."""

import json
import sys
import time
from pathlib import Path

import pytest

from tests.lab import system
from tests.lab.base import CHECKOUT, sh, wait_for, write
from tests.lab.spec import bind
from tests.lab.userspace import full_version
from tests.system.driver_tools import (
    DRIVER_ROOT,
    NEVER,
    NEXT_VERSION,
    RUN,
    STORE,
    answer,
    assert_gets,
    assert_untouched,
    await_quiet,
    both_ways,
    closed_gate,
    configure,
    events,
    in_background,
    messages,
    refusal,
    use_driver_container,
    waiting_start,
)

pytestmark = pytest.mark.labs("v2")
CPU = {"GPUHOOK_ON_UNAVAILABLE": "cpu"}


def absent(host):
    host.uninstall()
    host.unload()


def awaited(host):
    absent(host)
    Path(DRIVER_ROOT).mkdir(parents=True)


def unfilled(host):
    host.uninstall()
    Path(DRIVER_ROOT).mkdir(parents=True)


# How to get into each state, and what its refusal says.
STATES = {
    "absent": (absent, "there is no NVIDIA driver"),
    "awaited": (awaited, "there is no NVIDIA driver"),
    "coming": (lambda host: host.set_initstate("coming"), "still loading"),
    "going": (lambda host: host.set_initstate("going"), "being unloaded"),
    "changing": (lambda host: host.cleanups.enter_context(closed_gate()), "being unloaded"),
    "unfilled": (unfilled, "is not filled yet"),
    "mismatched": (lambda host: host.load(NEXT_VERSION), "version mismatch"),
}
TRANSIENT = ("awaited", "coming", "going", "changing", "unfilled")


def stored():
    return {path.name for path in STORE.glob("[0-9]*")}


@both_ways
@pytest.mark.parts("driver-535")
def test_an_upgrade_from_535_to_550(host, containers, gpuhook, via):
    old, new = full_version("535"), full_version("550")
    host.install("535")
    host.load("535")
    before = containers.start(gpus="0", via=via)

    host.install("550")
    between = containers.report(gpus="1", via=via)
    assert_gets(between, host, 1)
    assert between.cuda_version == before.report().cuda_version == 12020
    status = answer(gpuhook("driver", "status", "--json"))
    assert (status["module"], status["installed"]) == (old, {"/": [new]})
    assert (status["retained"], status["manager"]) == (True, "host")

    host.load("550")
    assert containers.report(gpus="1", via=via).cuda_version == 12040
    assert before.report().cuda_version == 12020
    assert stored() == {old, new}
    assert [init.library_version for init in host.nvml.inits] == [old, new]
    assert not events("fallback")

    before.delete()
    host.install("550")  # The store is looked over when the host's packages change.
    assert containers.report(gpus="1", via=via).cuda_version == 12040
    assert stored() == {new}


@both_ways
@pytest.mark.parts("driver-535")
def test_a_mismatch_names_both_versions_and_the_way_out(host, containers, via):
    configure(host, wait_seconds=NEVER)
    host.load("535")
    message = refusal(containers, gpus="0", via=via)
    for part in (full_version("535"), full_version("550"), "reboot"):
        assert part in message
    assert not host.nvml.inits


@both_ways
@pytest.mark.parametrize("state", STATES)
def test_each_state_refuses_unless_the_container_can_do_without(host, containers, via, state):
    enter, cause = STATES[state]
    enter(host)
    configure(host, wait_seconds=0.5 if state in TRANSIENT else NEVER)
    started = time.monotonic()
    assert cause in refusal(containers, gpus="all", via=via)
    assert state not in TRANSIENT or time.monotonic() - started >= 0.5

    assert_untouched(containers.make(gpus="all", via=via, env=CPU))
    configure(host, wait_seconds=0, on_unavailable="cpu")
    assert_untouched(containers.make(gpus="all", via=via))
    assert [cause in event["msg"] for event in events("fallback")] == [True, True]

    configure(host, wait_seconds=NEVER)
    assert_untouched(containers.make(via=via))
    assert not host.nvml.inits


def installer(host, containers, via, **changes):
    Path("/run/nvidia").mkdir(exist_ok=True)
    options = {"privileged": True, "mounts": [bind("/run/nvidia", "/run/nvidia")], **changes}
    container = containers.make(gpus="all", via=via, args=["nvidia-driver", "init"], **options)
    write(container.rootfs / "usr/bin/nvidia-driver", "#!/bin/sh\nexec probe report\n", 0o755)
    return container


@both_ways
@pytest.mark.parametrize("state", [*STATES, "ready", "hung"])
def test_the_installer_starts_at_once_in_every_state(host, containers, via, state):
    configure(host, wait_seconds=NEVER, nvml_deadline_seconds=NEVER)
    if state in STATES:
        STATES[state][0](host)
    elif state == "hung":
        host.nvml.hang()
    container = installer(host, containers, via)
    report = answer(container.run())
    assert "error" in report["cuda"]
    assert json.loads((container.bundle / "config.json").read_text()) == container.spec
    assert not (container.upper / "etc/ld.so.cache").exists()
    assert (host.nvml.inits, events("wait")) == ([], [])


@pytest.mark.parametrize("change", [{"privileged": False}, {"mounts": []}])
def test_a_lookalike_is_no_installer(host, containers, change):
    absent(host)
    assert "no NVIDIA driver" in installer(host, containers, "hook", **change).run().stderr


@both_ways
@pytest.mark.parametrize("initstate", ["coming", "going"])
def test_a_start_waits_for_the_module(host, containers, via, initstate):
    configure(host, wait_seconds=NEVER)
    host.set_initstate(initstate)
    start = waiting_start(host, containers, gpus="2", via=via)
    host.set_initstate("live")
    assert_gets(start.result(), host, 2)
    assert [init.initstate for init in host.nvml.inits] == ["live"]
    assert not events("uevents")  # It would tell of a bundle without pyroute2.


def test_no_retry_initialises_a_module_that_is_going(host, containers):
    configure(host, wait_seconds=NEVER, nvml_deadline_seconds=NEVER)
    host.nvml.hang(times=1)
    host.nvml.fail(times=1)
    container = containers.make(gpus="2")
    start = in_background(host, container.report)
    wait_for(lambda: host.nvml.inits, "NVML to be asked")
    host.set_initstate("going")
    wait_for(lambda: events("wait"), "the start to wait")
    host.nvml.heal()
    host.set_initstate("live")
    assert_gets(start.result(), host, 2)
    assert {init.initstate for init in host.nvml.inits} == {"live"}


@both_ways
def test_a_start_waits_through_a_driver_containers_install(host, containers, gpuhook, via):
    configure(host, wait_seconds=NEVER)
    absent(host)
    answer(gpuhook("driver", "prepare", "--version", full_version("550"), "--json"))
    start = waiting_start(host, containers, gpus="2", via=via)
    host.load()
    # The module is there before the driver root is so much as a directory.
    assert answer(gpuhook("driver", "status", "--json"), 3)["state"] == "loading"
    second = waiting_start(host, containers, gpus="3", via=via)
    staged = host.scratch / "staged"
    host.install(root=staged)
    Path(DRIVER_ROOT).mkdir(parents=True)
    system.mount(staged, DRIVER_ROOT, flags=system.MS_BIND)
    assert_gets(start.result(), host, 2)
    assert second.result().cuda_version == 12040

    await_quiet()
    assert not (RUN / "driver-expected").exists()


def test_a_half_filled_root_is_waited_for(host, containers):
    configure(host, wait_seconds=NEVER)
    use_driver_container(host)
    [libcuda] = Path(DRIVER_ROOT).rglob(f"libcuda.so.{host.version}")
    aside = libcuda.rename(libcuda.with_name("aside"))
    start = waiting_start(host, containers, gpus="2")
    aside.rename(libcuda)
    assert start.result().cuda_version == 12040


@both_ways
def test_nothing_of_ours_keeps_a_driver_root_busy(host, containers, via):
    use_driver_container(host)
    configure(host, nvml_deadline_seconds=0.3, nvml_give_up_seconds=NEVER)
    host.nvml.hang()
    container = containers.start(gpus="0", via=via)
    wait_for(lambda: host.nvml.inits, "NVML to be loaded")
    assert DRIVER_ROOT not in Path(f"/proc/{container.pid}/mountinfo").read_text()
    sh("umount", DRIVER_ROOT)
    assert container.report().cuda_version == 12040
    assert containers.report(gpus="1", via=via).cuda_version == 12040


@pytest.mark.parametrize("allowed", [True, False])
def test_an_installed_module_is_loaded_if_that_is_allowed(host, containers, allowed):
    host.write_config(f"[nvidia-container-cli]\nload-kmods = {str(allowed).lower()}\n")
    host.load(dependents=())
    devices = Path("/proc/devices").read_text()
    with_uvm = devices.replace("\nBlock", f"{host.majors['nvidia-uvm']} nvidia-uvm\n\nBlock")
    source = write(host.scratch / "devices", with_uvm)
    script = f'#!/bin/sh\n[ "$*" = "-b nvidia-uvm" ] && cat {source} >/proc/devices\n'
    host.cleanups.callback(write("/usr/local/sbin/modprobe", script, 0o755).unlink)
    options = {"gpus": "0", "env": {"NVIDIA_DRIVER_CAPABILITIES": "compute"}}
    if allowed:
        assert "nvidia-uvm" in containers.report(**options)["allowed"]
    else:
        assert "modprobe nvidia-uvm" in refusal(containers, **options)
    assert messages("modprobe") == "modprobe nvidia-uvm exited with 0" * allowed


def test_a_modprobe_that_cannot_run_leaves_the_driver_absent(host, containers):
    host.unload()
    host.cleanups.callback(write("/usr/local/sbin/modprobe", "no program", 0o755).unlink)
    assert_untouched(containers.make(gpus="0", env=CPU))
    assert messages("modprobe") == "modprobe nvidia could not be run: Exec format error"


def test_a_driver_with_no_gpu_is_unavailable(host, containers):
    host.set_gpus(0)
    assert "this host has no GPU" in containers.run(gpus="0").stderr
    assert not containers.report(gpus="0", env={"GPUHOOK_ON_UNAVAILABLE": "cpu"})["nodes"]


def test_an_overflow_of_uevents_counts_as_one_of_ours():
    script = """
import socket
from hook.driver.uevents import Uevents
sender = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, 15)
with Uevents() as uevents:
    for count in (1, 20000):
        for _ in range(count):
            try:
                sender.sendto(b"add@/devices/x\\0ACTION=add\\0DEVPATH=/devices/x\\0", (0, 1))
            except OSError:
                pass
        print(uevents.wait(0.3))
"""
    assert sh("unshare", "--net", sys.executable, "-c", script, cwd=CHECKOUT).split() == [
        "False",
        "True",
    ]
