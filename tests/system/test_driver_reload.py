"""`gpuhook driver reload`: the host's packages are newer than its module."""

import os
from pathlib import Path

import pytest

from tests.lab import modules, parts, system
from tests.lab.base import checked, run, sh, stamp, wait_for, write
from tests.lab.userspace import full_version
from tests.system.driver_tools import (
    NEVER,
    RUN,
    answer,
    assert_gets,
    configure,
    cover,
    findings,
    hold,
    spawn_gpuhook,
    use_driver_container,
    waiting_start,
)

pytestmark = [pytest.mark.labs("v2"), pytest.mark.parts("driver-535", "kernel-module", "kmod")]
RELOAD = ("driver", "reload", "--json")


@pytest.fixture(autouse=True)
def kmod(host):
    """The real programs, and a module tree with nothing in it."""
    for name in ("modprobe", "modinfo", "depmod"):
        program = Path("/usr/local/sbin", name)
        program.symlink_to(parts.path("kmod") / "bin/kmod")
        host.cleanups.callback(program.unlink)
    os.makedirs("/lib/modules", exist_ok=True)
    cover(host, os.path.realpath("/lib/modules"))


def install_modules(host, branch):
    """Where DKMS puts them, with the options that the stand-ins need."""
    tree = Path("/lib/modules", os.uname().release)
    for name in ("nvidia", "nvidia_uvm", "nvidia_modeset"):
        built = stamp(parts.path("kernel-module") / f"{name}.ko", full_version(branch))
        write(tree / f"updates/dkms/{name}.ko", built)
    sh("/usr/local/sbin/depmod", "-a")
    options = (
        f"options nvidia procfs={modules.KernelModule.FILES}"
        f" caps_major={host.majors['nvidia-caps']}\n"
        f"options nvidia_uvm major={host.majors['nvidia-uvm']}\n"
    )
    host.cleanups.callback(system.remove, write("/etc/modprobe.d/lab.conf", options))


def upgrade(host, gpuhook):
    host.install("535")
    host.load("535")
    checked(gpuhook("refresh", "--quick"))
    host.install("550")


def test_nothing_is_touched_unless_the_new_module_can_be_loaded(host, gpuhook):
    upgrade(host, gpuhook)
    assert "gpuhook driver reload" in findings(gpuhook)["driver"]
    for branch, expected in (None, "which has none"), ("535", f"only {full_version('535')}"):
        if branch:
            install_modules(host, branch)
        result = gpuhook(*RELOAD, "--stop-holders")
        assert (result.returncode, expected in result.stderr) == (1, True), result.stderr
    install_modules(host, "550")
    planned = answer(gpuhook(*RELOAD, "--dry-run"))
    assert (planned["verdict"], planned["version"]) == ("reload", full_version("550"))
    write("/sys/module/module/parameters/sig_enforce", "Y\n")
    assert "is not signed" in gpuhook(*RELOAD).stderr
    assert host.initstate == "live" and not (RUN / "reload.json").exists()


def test_there_may_be_nothing_to_reload(host, gpuhook):
    install_modules(host, "550")
    assert answer(gpuhook(*RELOAD))["verdict"] == "current"
    use_driver_container(host)
    assert "driver prepare" in gpuhook(*RELOAD).stderr


@pytest.mark.labs("vm-v2")
def test_from_535_to_550_under_a_running_container(host, containers, gpuhook):
    host.use_kernel_module()
    configure(host, wait_seconds=NEVER, nvml_deadline_seconds=NEVER)
    host.install("535")
    host.load("535")
    idle = containers.start(gpus="2")
    assert idle.report().cuda_version == 12020
    host.install("550")
    install_modules(host, "550")
    unit = "[Service]\nStandardInput=file:/dev/nvidiactl\nExecStart=sleep 9999\n"
    service = write("/run/systemd/system/nvidia-persistenced.service", unit)
    host.cleanups.callback(service.unlink)
    host.cleanups.callback(run, "systemctl", "stop", service.name)
    sh("systemctl", "start", service.name)
    needs = "[Unit]\nRequires=nvidia-persistenced.service\n[Service]\nExecStart=sleep 9999\n"
    host.cleanups.callback(write("/run/systemd/system/slurmd.service", needs).unlink)
    sh("systemctl", "start", "slurmd")
    daemon = sh("systemctl", "show", "-P", "MainPID", service.name)
    stubborn = hold(host, "/dev/nvidia0", stubborn=True)

    busy = answer(gpuhook(*RELOAD), 4)
    assert [one["pid"] for one in busy["holders"]["processes"]] == [stubborn.pid]
    assert sh("systemctl", "show", "-P", "MainPID", service.name) == daemon

    reloading = spawn_gpuhook(host, *RELOAD, "--stop-holders", "--timeout", NEVER)
    wait_for(lambda: not Path(f"/proc/{daemon.strip()}").exists(), "the service to be stopped")
    late = waiting_start(host, containers, gpus="1")
    stubborn.kill()
    done = answer(run("cat", stdin=reloading.stdout))
    assert (reloading.wait(), done["problems"], done["services"]) == (0, [], [service.name])
    assert idle.id in done["repaired"]
    assert sh("systemctl", "is-active", service.name, "slurmd").split() == ["active"] * 2
    for report, index in (idle.report(), 2), (late.result(), 1):
        assert_gets(report, host, index)
        assert report.cuda_version == 12040
