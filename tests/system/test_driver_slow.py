"""A real driver is slow, moves its times, and fails after it has answered."""

import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import yaml

from hook.engines import units
from tests.lab import nvml
from tests.lab.base import checked, sh, wait_for, write
from tests.lab.containers import product_program
from tests.lab.ways import EVERY_CAPABILITY, every_way, gpu_fixture  # noqa: F401
from tests.system.driver_tools import (
    RUN,
    answer,
    assert_gets,
    await_quiet,
    both_ways,
    configure,
    findings,
    kernel_log_fixture,  # noqa: F401
    pci_devices,
    refusal,
)
from tests.system.test_driver_nvml import age_the_cache

pytestmark = pytest.mark.labs("v2")
SPEC = Path("/var/run/cdi/nvidia.yaml")


def published():
    return [device["name"] for device in yaml.safe_load(SPEC.read_text())["devices"]]


def slow_procfs(host, seconds, stuck=()):
    """Each `information` file waits its turn for the driver's one lock. Some never get it."""
    turn, over = threading.Lock(), threading.Event()
    host.cleanups.callback(over.set)

    def serve(path, text):
        while not over.wait(0.05):
            try:
                fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            except OSError:
                continue
            with turn:
                over.wait(seconds)
            try:
                os.write(fd, text)
            except BrokenPipeError:
                pass
            os.close(fd)

    for gpu in host.gpus:
        path = Path("/proc/driver/nvidia/gpus", gpu.bus_id, "information")
        text = path.read_bytes()
        path.unlink()
        os.mkfifo(path)
        if gpu.index not in stuck:
            threading.Thread(target=serve, args=(path, text), daemon=True).start()


@pytest.mark.parametrize(
    ("via", "nvml_seconds", "file_seconds", "settings"),
    [
        ("hook", 60, 0.8, {"nvml_deadline_seconds": 0.3}),
        ("shim", 3, 30, {"nvml_deadline_seconds": 0.3}),
        pytest.param("hook", 16, 3, {}, marks=pytest.mark.slow),
        pytest.param("shim", 25, 60, {}, marks=pytest.mark.slow),
    ],
)
def test_slow_is_not_faulty(host, containers, via, nvml_seconds, file_seconds, settings):
    configure(host, **settings)
    host.nvml.crawl(nvml_seconds)
    slow_procfs(host, file_seconds)
    assert_gets(containers.report(gpus="all", via=via), host, *range(8))


def test_a_gpu_is_not_given_up_while_nvml_gets_further(host, containers):
    configure(host, nvml_deadline_seconds=0.3)
    host.nvml.crawl(0.9, call="nvmlDeviceGetHandleByIndex")
    slow_procfs(host, 0, stuck=[3])
    assert_gets(containers.report(gpus="all"), host, *range(8))


@pytest.mark.slow
def test_with_no_progress_all_goes_on_without_the_silent_gpu(host, containers):
    configure(host, nvml_deadline_seconds=0.3, wait_seconds=3600, nvml_give_up_seconds=3600)
    host.nvml.hang()
    slow_procfs(host, 0, stuck=[3])
    assert_gets(containers.report(gpus="all"), host, 0, 1, 2, 4, 5, 6, 7)


@both_ways
def test_a_mig_request_waits_for_a_slow_nvml(host, containers, via):
    configure(host, nvml_deadline_seconds=0.3)
    mig = host.partition(4, 1)[0]
    host.nvml.crawl(1.5)
    assert containers.report(gpus=mig.uuid, via=via).allowed_caps == set(mig.caps)


def test_no_spec_is_published_until_it_can_be_true(host, gpuhook):
    configure(host, nvml_deadline_seconds=0.3, wait_seconds=1)
    migs = host.partition(4, 2)
    host.nvml.hang()
    for command in ("refresh",), ("cdi", "generate"):
        result = gpuhook(*command)
        assert result.returncode == 1
        assert "no true CDI spec can be written yet: GPU 4" in result.stderr
    assert not SPEC.exists()
    host.nvml.heal()
    await_quiet()
    assert {migs[1].uuid, "4:1"} <= {*published()} and "4" not in published()


def test_a_spec_from_procfs_is_rewritten_when_nvml_answers(host, gpuhook):
    configure(host, nvml_deadline_seconds=0.3)
    host.gpus[1].uuid_in_procfs = False
    host.lose(2)
    host.nvml.hang()
    checked(gpuhook("refresh"))
    assert "2" in published() and host.gpus[1].uuid not in published()
    host.nvml.heal()
    await_quiet()
    assert "2" not in published() and host.gpus[1].uuid in published()


@pytest.mark.labs("v2-systemd")
def test_the_unit_tries_again(host, gpuhook):
    for name, text in units.texts(str(product_program("gpuhook"))).items():
        if name.endswith((".service", ".timer")):
            soon = text.replace(f"OnActiveSec={units.RETRY_SECONDS}", "OnActiveSec=0.3")
            soon = soon.replace("[Unit]", "[Unit]\nDefaultDependencies=no")  # The lab has no boot.
            host.cleanups.callback(write(f"/run/{name}", soon).unlink)
    host.cleanups.callback(sh, "systemctl", "stop", units.TIMER, units.SERVICE)
    host.partition(4, 1)
    host.nvml.fail(nvml.VERSION_MISMATCH, times=3)
    sh("systemctl", "daemon-reload")
    sh("systemctl", "--no-block", "start", units.SERVICE)
    wait_for(SPEC.exists, "the fourth attempt")
    assert len(host.nvml.inits) == 4 and "4:0" in published()


def test_refresh_sees_mig_mode_change_with_no_instance(host, gpuhook):
    for instances, is_listed in (0, False), (None, True), (0, False):
        host.partition(4, instances)
        if SPEC.exists():
            assert "is wrong about" in findings(gpuhook)["cdi"]
        checked(gpuhook("refresh"))
        assert ("4" in published()) == is_listed
    assert "cdi" not in findings(gpuhook)


def test_the_times_in_procfs_mean_nothing(host, containers):
    mig = host.partition(4, 1)[0]
    containers.report(gpus=mig.uuid)
    time.sleep(0.02)
    for path in Path("/proc/driver/nvidia/capabilities").rglob("*"):
        os.utime(path)
    assert containers.report(gpus=mig.uuid).allowed_caps == set(mig.caps)
    assert len(host.nvml.inits) == 1


def test_a_new_partition_that_procfs_does_not_show_is_found_by_its_uuid(host, containers):
    containers.report(gpus=host.partition(4, 1)[0].uuid)
    time.sleep(1)
    mig = host.partition(4, 1)[0]
    assert containers.report(gpus=mig.uuid).allowed_caps == set(mig.caps)


@every_way
def test_a_mig_device_gets_drm_nodes_only_with_a_graphics_profile(host, gpu):
    plain, drawing = host.partition(4, 2, profile=["1g.24gb", "1g.24gb+gfx"])
    (pci_devices(host) / host.gpus[4].bus_id / "drm/renderD128").mkdir(parents=True)
    host.make_node("/dev/dri/renderD128", 226, 128)
    for mig, has_node in (plain, False), (drawing, True):
        container = gpu.make(mig.uuid, env=EVERY_CAPABILITY)
        assert (container.run("test", "-e", "/dev/dri/renderD128").returncode == 0) == has_node


def log_xid(kernel_log, gpu, xid, detail="pid=1"):
    with kernel_log.open("a") as file:
        address, now = gpu.bus_id.removesuffix(".0"), int(time.monotonic() * 1e6)
        file.write(f"4,1,{now},-;NVRM: Xid (PCI:{address}): {xid}, {detail}\n")


@pytest.mark.parametrize(
    ("xid", "strike"),
    [
        (79, lambda host: host.lose(2)),
        (119, lambda host: host.nvml.hang()),
        (120, lambda host: host.nvml.fail(nvml.VERSION_MISMATCH)),
        (95, lambda host: (setattr(host.gpus[2], "ecc_errors", 1), host.publish())),
        (154, lambda host: (setattr(host.gpus[2], "recovery_action", 1), host.publish())),
    ],
)
def test_watch_knows_of_an_xid_within_a_round(host, containers, gpuhook, kernel_log, xid, strike):
    def faulty_gpus():
        return answer(gpuhook("watch", "--once", "--json"))["faulty_gpus"]

    mig = host.partition(4, 1)[0]
    assert faulty_gpus() == 0
    log_xid(kernel_log, host.gpus[2], 13)
    assert (faulty_gpus(), len(host.nvml.inits)) == (0, 1)
    configure(host, nvml_deadline_seconds=0.5 if xid == 119 else 60)
    strike(host)
    log_xid(kernel_log, host.gpus[2], xid)
    assert faulty_gpus() == faulty_gpus() == 1
    assert len(host.nvml.inits) == 2
    assert "GPU 2 (0000:0d:00.0)" in refusal(containers, gpus="2")
    assert_gets(containers.report(gpus="all"), host, 0, 1, 3, 4, 5, 6, 7)
    assert containers.report(gpus=mig.uuid).allowed_caps == set(mig.caps)
    assert "2" not in published()

    host.gpus[2].lost, host.gpus[2].recovery_action, host.gpus[2].ecc_errors = False, 0, 0
    host.publish()
    host.nvml.heal()
    await_quiet()
    checked(gpuhook("refresh"))
    assert faulty_gpus() == 0 and "2" in published()


def test_doctor_knows_the_newer_xids(host, gpuhook, kernel_log):
    for xid in (140, 143, 147):
        log_xid(kernel_log, host.gpus[0], xid)
    change = "GPU recovery action changed from 0x0 (None) to 0x{}"
    log_xid(kernel_log, host.gpus[1], 154, change.format("2 (Node Reboot Required)"))
    log_xid(kernel_log, host.gpus[2], 154, change.format("1 (GPU Reset Required)"))
    log_xid(kernel_log, host.gpus[2], 154, change.format("0 (None)"))
    with kernel_log.open("a") as file:
        file.write("4,1,1,-;NVRM: GPU 0000:07:00.0: RmInitAdapter failed! (0x61:0x56:1599)\n")
    firmware, *others, recovery = findings(gpuhook)["kernel-log"].splitlines()
    assert "no GSP firmware" in firmware and "cooling" not in firmware
    assert [line.split(" (")[0] for line in others] == [
        f"problem: Xid {n}" for n in (140, 143, 147)
    ]
    assert "(Node Reboot Required) on 0000:0a:00.0: 1" in recovery and "=> `reboot`" in recovery


def test_an_idle_watch_wakes_no_gpu(host, gpuhook):
    host.lose(2)
    checked(gpuhook("watch", "--once"))
    age_the_cache()
    device = pci_devices(host) / host.gpus[0].bus_id
    # To read this would show it as lost.
    write(device / "config", b"\xff" * 64)
    write(device / "power/runtime_status", "suspended\n")
    checked(gpuhook("watch", "--once"))
    assert (len(host.nvml.inits), "0" in published()) == (1, True)
    write(device / "power/runtime_status", "active\n")
    checked(gpuhook("watch", "--once"))
    await_quiet()
    assert (len(host.nvml.inits), "0" in published()) == (2, False)


@every_way
@pytest.mark.parametrize("uuid_in_procfs", [True, False])
def test_requirements_are_judged_by_what_nvml_last_said(host, gpu, uuid_in_procfs):
    gpu.report()
    await_quiet()
    host.set_gpus(8, uuid_in_procfs=uuid_in_procfs)
    shutil.rmtree(RUN)
    host.nvml.fail(nvml.VERSION_MISMATCH)
    assert_gets(gpu.report(env={"NVIDIA_REQUIRE_X": "arch>=8.0,brand=nvidia"}), host, 0)
    for condition in ("arch>=9.0", "brand=geforce"):
        assert condition in refusal(gpu, env={"NVIDIA_REQUIRE_X": condition})


def test_another_card_in_the_slot_inherits_nothing(host, containers):
    containers.report(gpus="0")
    await_quiet()
    host.gpus[0].uuid, host.gpus[0].capability = "GPU-00000000-1111-2222-3333-444444444444", (9, 0)
    host.load()
    host.nvml.fail(nvml.VERSION_MISMATCH)
    assert_gets(containers.report(gpus="0", env={"NVIDIA_REQUIRE_X": "arch>=9.0"}), host, 0)


@pytest.mark.parametrize("uuid_in_procfs", [True, False])
def test_a_gpu_is_one_gpu_though_its_addresses_differ(host, containers, gpuhook, uuid_in_procfs):
    host.set_gpus(8, uuid_in_procfs=uuid_in_procfs)
    address, host.gpus[2].bus_id = host.gpus[2].bus_id, "0001:0d:00.0"
    host.nvml.publish(host.gpus)
    gpus = answer(gpuhook("info", "--json"))["gpus"]
    assert (len(gpus), gpus[2]["bus_id"], any(gpu["fault"] for gpu in gpus)) == (8, address, False)
    assert_gets(containers.report(gpus="2"), host, 2)
