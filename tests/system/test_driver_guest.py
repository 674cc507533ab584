"""Holders, unloading and uevents, against kernel modules with real reference counts."""

import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.base import run, sh, wait_for
from tests.lab.containers import product_program
from tests.lab.modules import DEPENDENTS
from tests.system.driver_tools import (
    NEVER,
    NEXT_VERSION,
    RUN,
    answer,
    assert_gets,
    configure,
    events,
    hold,
    named,
    spawn,
    spawn_gpuhook,
    use_driver_container,
    waiting_start,
)

pytestmark = [pytest.mark.labs("vm-v2"), pytest.mark.parts("kernel-module")]

PREPARE = ("driver", "prepare", "--version", NEXT_VERSION, "--json")


@pytest.fixture
def host(host):
    host.use_kernel_module()
    use_driver_container(host)
    configure(host, wait_seconds=NEVER, nvml_deadline_seconds=NEVER)
    return host


def loaded():
    return {path.name for path in Path("/sys/module").glob("nvidia*")}


def test_exactly_the_holders_are_stopped_while_a_new_start_waits(host, containers, gpuhook):
    host.load(dependents=DEPENDENTS)
    sh("systemd-run", "--unit=trainer", "-p", "StandardInput=file:/dev/nvidia-uvm", "sleep", "9999")
    host.cleanups.callback(run, "systemctl", "stop", "trainer")
    script = "trap 'echo saved; exit' TERM; exec 3</dev/nvidia3; echo held; sleep 9999 3<&- & wait"
    gentle = containers.start(gpus="0", args=["sh", "-c", script])
    wait_for(lambda: "held" in gentle.output, "the container to open its GPU")
    stubborn, bystander = hold(host, "/dev/nvidiactl", stubborn=True), hold(host, "/dev/null")

    busy = answer(gpuhook(*PREPARE), 4)
    holders = {process["pid"]: process for process in busy["holders"]["processes"]}
    assert holders.pop(gentle.pid)["unit"] == gentle.unit
    assert holders.pop(stubborn.pid)["devices"] == ["nvidiactl"]
    assert [(it["unit"], it["devices"]) for it in holders.values()] == [
        ("trainer.service", ["nvidia-uvm"])
    ]
    assert (busy["verdict"], busy["stopped"], len(loaded())) == ("busy", [], 4)
    assert not (RUN / "driver-expected").exists()

    preparing = spawn_gpuhook(host, *PREPARE, "--stop-holders", "--timeout", NEVER)
    wait_for(lambda: "saved" in gentle.output, "the container to be asked to stop")
    late = waiting_start(host, containers, gpus="1", via="shim")
    assert (stubborn.poll(), len(loaded())) == (None, 4)
    stubborn.kill()
    assert preparing.wait() == 0
    assert [event["msg"] for event in events("prepare-step")][3:] == [
        f"unloaded {name}" for name in ("nvidia_drm", "nvidia_modeset", "nvidia_uvm", "nvidia")
    ]
    assert (loaded(), bystander.poll(), late.done()) == (set(), None, False)
    host.load()
    assert_gets(late.result(), host, 1)
    assert {init.initstate for init in host.nvml.inits} == {"live"}


def test_only_force_kills(host, gpuhook):
    host.load()
    stubborn = hold(host, "/dev/nvidia0", stubborn=True)
    busy = answer(gpuhook(*PREPARE, "--stop-holders", "--timeout", "0.5"), 4)
    assert "--force" in busy["message"]
    assert (stubborn.poll(), len(loaded())) == (None, 3)
    done = answer(gpuhook(*PREPARE, "--stop-holders", "--force", "--timeout", "0.5"))
    assert (done["verdict"], [it["pid"] for it in done["killed"]]) == ("unload", [stubborn.pid])
    assert (stubborn.wait(), loaded()) == (-signal.SIGKILL, set())
    assert (RUN / "driver-expected").exists()


def test_without_the_capability_nobody_is_stopped(host):
    host.load()
    holder = hold(host, "/dev/nvidia0")
    command = ("setpriv", "--bounding-set=-sys_module", product_program("gpuhook"), *PREPARE)
    result = run(*command, "--stop-holders", "--force")
    assert "CAP_SYS_MODULE" in result.stderr
    assert (result.returncode, holder.poll(), len(loaded())) == (1, None, 3)


def test_our_own_hung_nvml_is_no_obstacle(host, gpuhook):
    host.load()
    configure(host, nvml_deadline_seconds=0.1, nvml_give_up_seconds=NEVER)
    host.nvml.hang(call="nvmlDeviceGetCount")
    assert answer(gpuhook("info", "--json"))["source"] == "procfs"
    references = Path("/sys/module/nvidia/refcnt")
    wait_for(lambda: int(references.read_text()) > 2, "NVML to hold the module")
    done = answer(gpuhook(*PREPARE))
    assert (done["verdict"], done["stopped"], loaded()) == ("unload", [], set())
    wait_for(lambda: not named("gpuhook-survey"), "the surveyor to end")
    assert len(host.nvml.inits) == 1


def test_starts_wait_out_a_real_load_and_leave_the_module_free(host, containers):
    host.load(init_seconds=NEVER)
    start = waiting_start(host, containers, gpus="2")
    assert (host.initstate, host.nvml.inits) == ("coming", [])
    host.end_delay()
    assert_gets(start.result(), host, 2)
    wait_for(lambda: not named("gpuhook-survey"), "the surveyor to end")
    host.unload()
    assert not loaded()


def test_a_reference_that_no_process_has_is_busy_too(host, gpuhook):
    host.load()
    sender, receiver = socket.socketpair()
    with sender, receiver:
        with open("/dev/nvidia0") as node:
            socket.send_fds(sender, [b"in flight"], [node.fileno()])
        busy = answer(gpuhook(*PREPARE, "--dry-run"), 4)
    assert busy["message"].startswith("nvidia is in use, but by no process")


def test_the_doctor_reads_the_kernels_own_log(gpuhook):
    Path("/dev/kmsg").write_text("NVRM: Xid (PCI:0000:0a:00): 119, pid=7, Timeout from GSP\n")
    findings = answer(gpuhook("doctor", "--json", "--timeout", NEVER), 1)["findings"]
    [finding] = [it for it in findings if it["check"] == "kernel-log"]
    assert finding["message"].startswith("Xid 119 (a GSP RPC timeout) on 0000:0a:00.0: 1,")


def test_a_uevent_ends_the_wait_with_no_poll(host):
    script = f"""
from hook.driver.uevents import Uevents
with Uevents() as uevents:
    print(flush=True)
    print(uevents.wait({NEVER}, poll={NEVER}))
"""
    listener = spawn(host, sys.executable, "-c", script, stdout=subprocess.PIPE, text=True)
    assert listener.stdout.readline()
    Path("/sys/class/mem/null/uevent").write_text("change")
    with pytest.raises(subprocess.TimeoutExpired):
        listener.wait(1)
    host.load(dependents=())
    assert listener.communicate(timeout=120)[0] == "True\n"
