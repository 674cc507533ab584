"""`gpuhook doctor` finds each fault, and none on a sound host."""

import os
import time
from pathlib import Path

import pytest

from tests.lab.base import sh, write
from tests.system.driver_tools import (
    NEXT_VERSION,
    answer,
    await_quiet,
    fall_off_the_bus,
    findings,
    kernel_log_fixture,  # noqa: F401
    refusal,
)

pytestmark = pytest.mark.labs("v2")


@pytest.fixture
def doctor(gpuhook, kernel_log):
    return lambda status: findings(gpuhook, status)


@pytest.mark.labs("v1", "v2")
def test_a_sound_host_fits_one_screen(containers, gpuhook, lab, kernel_log):
    containers.start(gpus="0")
    result = gpuhook("doctor", "--timeout", "600")
    assert result.returncode == 0, result.stdout
    lines = result.stdout.splitlines()
    assert len(lines) <= 24
    well = {line.split()[1] for line in lines if line.startswith("ok")}
    assert well >= {"driver", "kernel-log", "nouveau", "nodes", "runtime", "persistence", "gpus"}
    assert f"{lab}, without systemd" in result.stdout
    assert "1 with GPUs, and none has lost access" in result.stdout


def test_xids_since_the_last_load(doctor, kernel_log):
    lines = [
        "NVRM: Xid (PCI:0000:07:00): 48, pid=1, An uncorrectable double bit error",
        "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.163.01",
        "NVRM: Xid (PCI:0000:0a:00): 119, pid=7, name=smi, Timeout waiting for RPC from GSP!",
        "NVRM: Xid (PCI:0000:0a:00): 120, pid=7, GSP task exception",
        "NVRM: Xid (PCI:0000:0d:00): 79, pid='<unknown>', GPU has fallen off the bus.",
    ]
    kernel_log.write_text("".join(f"4,{n},{n}000,-;{line}\n" for n, line in enumerate(lines)))
    fallen, timeout, error = doctor(1)["kernel-log"].splitlines()
    assert "Xid 79 (the GPU has fallen off the bus) on 0000:0d:00.0" in fallen
    assert "power the host off and on" in fallen
    for line, xid in (timeout, 119), (error, 120):
        assert f"Xid {xid}" in line
        assert "--gpu-reset -i 0000:0a:00.0" in line
        assert "NVreg_EnableGpuFirmware=0" in line


def test_a_slow_nvml_without_persistence(host, doctor):
    host.set_gpus(8, persistent=False)
    host.nvml.crawl(2)
    found = doctor(0)
    assert "warning: it answered in" in found["nvml"]
    assert "nvidia-smi -pm 1" in found["persistence"]


def test_the_remedy_for_nodes_mends_them(host, doctor):
    os.unlink("/dev/nvidia5")
    os.unlink("/dev/nvidia-uvm")
    host.make_node("/dev/nvidia-uvm", host.majors["unrelated"], 0)
    message, remedy = doctor(0)["nodes"].split(" => ")
    assert "/dev/nvidia5 /dev/nvidia-uvm;" in message
    sh("sh", "-ec", remedy)
    assert "nodes" not in doctor(0)


def test_nouveau_in_the_drivers_place(host, doctor):
    host.unload()
    write("/sys/module/nouveau/initstate", "live\n")
    found = doctor(1)
    assert "blacklist nouveau" in found["nouveau"]
    assert "modprobe nvidia" in found["driver"]
    assert not host.nvml.inits


@pytest.mark.parts("crun")
def test_a_mismatch_and_the_refusal_that_crun_hid(host, containers, doctor):
    host.load(NEXT_VERSION)
    refusal(containers, gpus="0", runtime="crun")
    found = doctor(1)
    for check in ("driver", "refusals"):
        assert "version mismatch" in found[check]
        assert "reboot" in found[check]


def test_starts_learn_of_a_lost_gpu_from_the_doctor(host, containers, doctor):
    containers.report(gpus="2")
    host.lose(2)
    fall_off_the_bus(host, 5)
    found = doctor(1)["gpus"]
    assert "GPU 2 (0000:0d:00.0) is lost" in found
    assert f"{host.gpus[5].bus_id} is lost" in found
    assert "is lost" in refusal(containers, gpus="2")


@pytest.mark.labs("v1")
def test_a_container_that_lost_access(host, containers, gpuhook, doctor):
    container = containers.start(gpus="0")
    (container.cgroup / "devices.deny").write_text(f"c 195:{host.gpus[0].minor} rwm")
    assert f"{container.id[:12]} => gpuhook repair" in doctor(1)["containers"]
    gpuhook("repair")
    assert "containers" not in doctor(0)


def test_the_set_up(host, doctor):
    host.write_config(
        '[nvidia-container-cli]\nno-cgroups = true\n[nvidia-container-runtime]\nruntimes = ["no"]\n'
    )
    host.cleanups.callback(write("/usr/local/bin/dockerd", "#!/bin/sh\n", 0o755).unlink)
    found = doctor(1)
    assert "remove no-cgroups" in found["cgroup"]
    assert "none of no is found" in found["runtime"]
    assert "gpuhook install --engine docker" in found["engines"]


def test_a_broken_configuration_stops_no_other_check(host, doctor):
    host.write_config("[gpuhook\n")
    host.set_gpus(1, persistent=False)
    found = doctor(1)
    assert "config.toml" in found["config"]
    assert "persistence" in found


def test_it_ends_when_nvml_and_procfs_hang(host, gpuhook):
    host.nvml.hang()
    for path in Path("/proc/driver/nvidia/gpus").glob("*/information"):
        path.unlink()
        os.mkfifo(path)
    started = time.monotonic()
    report = answer(gpuhook("doctor", "--json", "--timeout", "5"), 1)
    # The hang has no end; the slack is for a loaded machine.
    assert time.monotonic() - started < 60
    assert [it["status"] for it in report["findings"] if it["check"] == "nvml"] == ["problem"]
    await_quiet()


@pytest.mark.slow
def test_the_default_deadline(host, gpuhook):
    host.nvml.hang()
    started = time.monotonic()
    result = gpuhook("doctor")
    print(result.stdout, f"took {time.monotonic() - started:.1f} s")
    assert time.monotonic() - started < 20
    assert "it failed (no answer in" in result.stdout
