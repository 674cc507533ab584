"""Containers start whatever NVML does."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.lab import nvml, system
from tests.lab.base import wait_for
from tests.system.driver_tools import (
    NEVER,
    RUN,
    answer,
    assert_gets,
    assert_untouched,
    await_quiet,
    both_ways,
    closed_gate,
    configure,
    events,
    fall_off_the_bus,
    in_background,
    messages,
    named,
    refusal,
)

pytestmark = pytest.mark.labs("v2")
CACHE = RUN / "gpus-nvml.json"


@pytest.fixture
def host(host):
    """No start falls back because the machine is slow."""
    configure(host, nvml_deadline_seconds=NEVER)
    return host


def hang(host, **when):
    configure(host, nvml_deadline_seconds=0.3, nvml_give_up_seconds=NEVER, wait_seconds=1)
    host.nvml.hang(**when)


def await_inits(host, count):
    wait_for(lambda: len(host.nvml.inits) >= count, "NVML to be initialised")


def block_information(host, index):
    """Reading a FIFO blocks, as reading this file does behind a hung GPU."""
    path = Path("/proc/driver/nvidia/gpus", host.gpus[index].bus_id, "information")
    path.unlink()
    os.mkfifo(path)


def age_the_cache():
    from hook.driver.gpus.cache import checksum

    for path in RUN.glob("gpus-*.json"):
        document = json.loads(path.read_text())
        document["inventory"]["taken_at"] -= 60
        document["checksum"] = checksum(document["inventory"])
        path.write_text(json.dumps(document))


@both_ways
@pytest.mark.parametrize("code", [nvml.TIMEOUT, nvml.UNKNOWN])
@pytest.mark.parametrize("call", ["nvmlInit", "nvmlDeviceGetHandleByIndex"])
def test_three_failures_are_retried(host, containers, via, code, call):
    host.nvml.fail(code, times=3, call=call)
    assert_gets(containers.report(gpus="2", via=via), host, 2)
    assert (len(host.nvml.inits), len(events("nvml-retry"))) == (4, 3)
    assert events("nvml")[0]["seconds"] >= 0.05 + 0.1 + 0.2  # The least that the backoff takes.
    assert not events("fallback")


def test_attempts_are_a_setting(host, containers):
    configure(host, nvml_attempts=2, nvml_deadline_seconds=NEVER)
    host.nvml.fail(nvml.TIMEOUT)
    assert_gets(containers.report(gpus="2"), host, 2)
    assert len(host.nvml.inits) == 2
    assert "Timeout" in messages("fallback")


def test_a_lasting_error_is_not_retried(host, containers):
    host.nvml.fail(nvml.VERSION_MISMATCH)
    assert_gets(containers.report(gpus="2"), host, 2)
    assert len(host.nvml.inits) == len(events("fallback")) == 1


@both_ways
def test_a_crash_is_survived(host, containers, via):
    host.nvml.crash()
    assert_gets(containers.report(gpus=host.gpus[5].uuid, via=via), host, 5)
    assert len(host.nvml.inits) == 5
    assert "crashed" in messages("fallback")


@both_ways
@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_only_the_first_start_waits_for_a_hung_nvml(host, containers, via, runtime):
    hang(host)
    # As engines start it: a foreground `crun run` does not return before the orphans of its hooks.
    assert_gets(containers.start(gpus="1", via=via, runtime=runtime).report(), host, 1)
    await_inits(host, 1)
    [surveyor], [child] = named("gpuhook-survey"), named("gpuhook-nvml")
    for pid in surveyor, child:
        assert {os.readlink(f"/proc/{pid}/fd/{fd}") for fd in range(3)} == {"/dev/null"}
        assert os.readlink(f"/proc/{pid}/cwd") == "/"
    configure(host, nvml_deadline_seconds=NEVER)
    assert_gets(containers.report(gpus="6", via=via, runtime=runtime), host, 6)
    age_the_cache()
    assert_gets(containers.report(gpus="7", via=via, runtime=runtime), host, 7)
    assert (len(host.nvml.inits), len(events("fallback"))) == (1, 3)

    host.nvml.heal()
    await_quiet()
    assert_gets(containers.report(gpus="0", via=via, runtime=runtime), host, 0)
    assert (len(host.nvml.inits), len(events("fallback"))) == (1, 3)


@pytest.mark.slow
@both_ways
def test_a_hang_with_default_settings(host, containers, via):
    configure(host)
    host.nvml.hang()
    seconds = []
    for pause in (0, 0, 0, 31):
        time.sleep(pause)
        container = containers.make(gpus="1", via=via)
        started = time.monotonic()
        assert_gets(container.report(), host, 1)
        seconds.append(round(time.monotonic() - started, 2))
    print(f"{via}: starts took {seconds} s")
    assert seconds[0] < 15
    assert max(seconds[1:]) < 2


def test_a_hung_nvml_is_given_up_and_later_asked_again(host, containers, gpuhook):
    configure(host, nvml_deadline_seconds=0.3, nvml_give_up_seconds=1)
    host.nvml.hang()
    assert_gets(containers.report(gpus="1"), host, 1)
    await_quiet()
    host.nvml.heal()
    configure(host, nvml_deadline_seconds=NEVER)
    age_the_cache()
    assert_gets(containers.report(gpus="1"), host, 1)
    await_quiet()
    assert answer(gpuhook("driver", "status", "--json"))["source"] == "nvml"


@pytest.mark.parametrize("change", ["gate", "reload"])
def test_a_hung_nvml_lets_go_when_the_driver_changes(host, containers, change):
    hang(host)
    containers.report(gpus="1")
    await_inits(host, 1)
    if change == "reload":
        host.load()
        await_quiet()
    else:
        with closed_gate():
            await_quiet()
    assert len(host.nvml.inits) == 1


def test_a_hung_gpu_that_blocks_procfs_too_costs_only_itself(host, containers):
    hang(host)
    block_information(host, 3)
    assert_gets(containers.report(gpus="2,4"), host, 2, 4)
    assert "GPU 3 (0000:10:00.0) does not answer" in refusal(containers, gpus="3")


@both_ways
def test_a_lost_gpu_costs_only_itself(host, containers, via):
    host.lose(2)
    assert_gets(containers.report(gpus="1,3,7", via=via), host, 1, 3, 7)
    assert_gets(containers.report(gpus="all", via=via), host, 0, 1, 3, 4, 5, 6, 7)
    for name in ("2", "1,2", host.gpus[2].uuid, host.gpus[2].bus_id):
        assert "GPU 2 (0000:0d:00.0) is lost" in refusal(containers, gpus=name, via=via)
    assert_untouched(containers.make(gpus="2", via=via, env={"GPUHOOK_ON_UNAVAILABLE": "cpu"}))


def test_indices_stay_when_nvml_drops_a_gpu_from_its_list(host, containers):
    host.nvml.publish([gpu for gpu in host.gpus if gpu.index != 2])
    assert_gets(containers.report(gpus="1,3,7"), host, 1, 3, 7)
    assert "GPU 2 (0000:0d:00.0) is lost" in refusal(containers, gpus="2")


def test_gpus_that_a_nested_host_was_not_given_have_no_index(host, containers):
    host.nvml.publish([host.gpus[1], host.gpus[5]])
    for gpu in host.gpus:
        if gpu.index not in (1, 5):
            os.unlink(gpu.node)
    assert_gets(containers.report(gpus="1"), host, 5)
    assert "this host has GPUs 0 to 1" in refusal(containers, gpus="2")


def test_a_lost_gpu_stays_lost_when_nvml_then_fails(host, containers):
    host.lose(2)
    containers.report(gpus="1")
    await_quiet()
    host.nvml.fail(nvml.VERSION_MISMATCH)
    age_the_cache()
    containers.report(gpus="1")
    await_quiet()
    assert not CACHE.exists()
    assert "is lost" in refusal(containers, gpus="2")


def test_a_fallback_keeps_the_order_that_nvml_gave(host, containers):
    host.lose(2)
    host.nvml.publish([host.gpus[1], host.gpus[0], *host.gpus[2:]])
    assert_gets(containers.report(gpus="0"), host, 1)
    host.nvml.fail(nvml.VERSION_MISMATCH)
    for _ in range(2):
        await_quiet()
        age_the_cache()
        containers.report(gpus="3")
        await_quiet()
        assert not CACHE.exists()
        assert_gets(containers.report(gpus="0"), host, 1)


def test_a_mig_request_waits_for_an_nvml_that_has_recovered(host, containers):
    mig = host.partition(4, 1)[0]
    host.nvml.fail(nvml.VERSION_MISMATCH)
    containers.report(gpus="0")
    await_quiet()
    host.nvml.heal()
    host.nvml.crawl(1.5)
    age_the_cache()
    assert containers.report(gpus=mig.uuid).allowed_caps == set(mig.caps)


def test_a_gpu_that_falls_off_the_bus_is_refused_from_a_warm_cache(host, containers):
    assert_gets(containers.report(gpus="4"), host, 4)
    fall_off_the_bus(host, 4)
    assert "is lost" in refusal(containers, gpus="4")
    assert_gets(containers.report(gpus="5"), host, 5)
    assert len(host.nvml.inits) == 1


@both_ways
def test_one_initialisation_serves_sixteen_starts(host, containers, via):
    host.nvml.crawl(1)
    made = [containers.make(gpus=str(number % 8), via=via) for number in range(16)]
    with ThreadPoolExecutor(16) as pool:
        for number, report in enumerate(pool.map(lambda one: one.report(), made)):
            assert_gets(report, host, number % 8)
    assert len(host.nvml.inits) == 1
    assert not events("fallback")


@both_ways
def test_a_warm_start_asks_neither_nvml_nor_procfs(host, containers, via):
    containers.report(gpus="0", via=via)
    host.nvml.hang()
    for gpu in host.gpus:
        block_information(host, gpu.index)
    assert_gets(containers.report(gpus="all", via=via), host, *range(8))
    assert len(host.nvml.inits) == 1


@both_ways
def test_a_fallback_never_guesses(host, containers, via):
    host.gpus[1].uuid_in_procfs = False
    mig = host.partition(4, 2)[0]
    host.nvml.fail(nvml.VERSION_MISMATCH)
    for name in (host.gpus[1].uuid, mig.uuid, "4:0"):
        assert "cannot tell which device" in refusal(containers, gpus=name, via=via)
    assert_gets(containers.report(gpus=f"1,{host.gpus[2].uuid}", via=via), host, 1, 2)


@both_ways
def test_requirements_are_judged_without_nvml(host, containers, via):
    host.nvml.fail(nvml.VERSION_MISMATCH)

    def requiring(condition):
        return {"gpus": "0", "via": via, "env": {"NVIDIA_REQUIRE_CUDA": condition}}

    assert_gets(containers.report(**requiring("cuda>=12.4")), host, 0)
    assert "cuda>=12.5" in refusal(containers, **requiring("cuda>=12.5"))
    assert_gets(containers.report(**requiring("brand=tesla")), host, 0)
    assert "brand=tesla" in messages("fallback") + messages("start")


@both_ways
def test_the_cache_ends_with_the_load_that_it_describes(host, containers, via):
    containers.report(gpus="0", via=via)
    first, second = host.gpus[:2]
    first.minor, second.minor = second.minor, first.minor
    host.load()
    assert_gets(containers.report(gpus="0", via=via), host, 0)
    assert len(host.nvml.inits) == 2


def test_the_cache_ends_with_a_partition(host, containers):
    old = host.partition(0, 1)[0]
    assert set(old.caps) == containers.report(gpus=old.uuid).allowed_caps
    host.partition(0, None)
    new = host.partition(0, 1)[0]
    assert "unknown device" in refusal(containers, gpus=old.uuid)
    assert set(new.caps) == containers.report(gpus=new.uuid).allowed_caps


def test_a_damaged_cache_costs_one_refresh(host, containers):
    containers.report(gpus="0")
    good = CACHE.read_bytes()
    wrong_minor = json.loads(good)
    wrong_minor["inventory"]["gpus"][0]["minor"] = 6
    damages = (b"", good[:99], b"\xff\0" * 9, b"[]", json.dumps(wrong_minor).encode())
    for count, damaged in enumerate(damages, 2):
        await_quiet()
        CACHE.write_bytes(damaged)
        assert_gets(containers.report(gpus="0"), host, 0)
        assert len(host.nvml.inits) == count
    assert not events("fallback")


@both_ways
def test_a_killed_lock_holder_costs_one_refresh(host, containers, via):
    host.nvml.hang(times=1)
    start = in_background(host, containers.make(gpus="3", via=via).report)
    wait_for(lambda: any(path.stat().st_size for path in nvml.DIRECTORY.glob("fault-*")), "a hang")
    [surveyor] = named("gpuhook-survey")
    os.kill(surveyor, signal.SIGKILL)
    assert_gets(start.result(), host, 3)
    await_quiet()  # Its hung child went with it.
    assert len(host.nvml.inits) == 2
    assert not events("fallback")


def test_a_full_run_directory_causes_no_storm(host, containers):
    RUN.mkdir(exist_ok=True)
    system.mount("lab", RUN, "tmpfs", options="size=4k")
    (RUN / "filler").write_bytes(bytes(4096))
    assert_gets(containers.report(gpus="3"), host, 3)
    assert len(host.nvml.inits) <= 3


def test_profiles_and_links_are_listed(host, gpuhook):
    profiles = ["1g.10gb", "1g.10gb+me", "1g.24gb+gfx", "1c.2g.20gb"]
    host.gpus[0].nvlinks = {host.gpus[1].bus_id: 4, "switch": 2}
    host.partition(2, 4, profile=profiles)
    gpus = answer(gpuhook("info", "--json"))["gpus"]
    assert [gpu["nvlinks"] for gpu in gpus[:2]] == [host.gpus[0].nvlinks, {}]
    assert [mig["profile"] for mig in gpus[2]["migs"]] == profiles
