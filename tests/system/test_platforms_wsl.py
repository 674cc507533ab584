"""A simulated WSL2 host."""

import json
import os

import pytest

from tests.lab import parts
from tests.lab.base import checked, stamp
from tests.lab.platforms import GEFORCES, Wsl, may_open
from tests.lab.ways import (
    LIB,
    every_way,
    gpu_fixture,  # noqa: F401
    output,
    put,
    refusal,
    warnings,
)

pytestmark = [pytest.mark.parts("platforms"), pytest.mark.labs("v2")]
by_shim = pytest.mark.parametrize("gpu", ["shim"], indirect=True)


@every_way
@pytest.mark.labs("v1", "v2")
def test_a_container_has_the_node_and_loads_libcuda(host, gpu, containers):
    wsl = Wsl(host)
    container = gpu.start(gpus="all", mounts=[wsl.volume])
    container.update(resources={})
    assert container.report().cuda_version == wsl.cuda
    assert may_open(container, "/dev/dxg")
    assert not may_open(containers.start(), "/dev/dxg")
    assert output(container, "test -c /dev/dxg; /usr/bin/nvidia-smi") == "a stand-in\n"
    assert output(container, f"ls -d {wsl.STORES}/*").split() == [wsl.store]
    assert {*output(container, f"ls {wsl.store}").split()} == {*os.listdir(wsl.store)} - {
        "nvlddmkm.sys"
    }
    assert "nvidia" not in output(container, "ls /proc/driver")
    assert not os.path.exists("/var/lib/gpuhook/store")
    assert not warnings()


@every_way
def test_one_gpu_of_two_is_no_confinement(host, gpu, gpuhook):
    wsl = Wsl(host, count=2)
    checked(gpu.run(gpus="all"))
    assert not warnings()
    assert gpu.report(gpus=GEFORCES[1].uuid, mounts=[wsl.volume]).cuda_version == wsl.cuda
    assert "/dev/dxg serves every GPU of this host" in warnings()[-1]
    assert "serves every GPU" in gpuhook("doctor").stdout


@by_shim
def test_none_gives_no_node(host, gpu):
    Wsl(host)
    assert not may_open(gpu.start(gpus="none"), "/dev/dxg")


@every_way
@pytest.mark.parametrize("version", ["566.03", "560.94"])
def test_a_new_windows_driver(host, gpu, gpuhook, version):
    wsl = Wsl(host)
    running, prepared = gpu.start(mounts=[wsl.volume]), gpu.make(mounts=[wsl.volume])
    wsl.install(version, 12070, "a01")
    assert prepared.report().cuda_version == 12070
    assert running.report().cuda_version is None
    assert "stale" in gpuhook("check").stdout
    checked(gpuhook("repair"))
    assert running.report().cuda_version == 12070


@by_shim
def test_adapters(host, gpu):
    wsl = Wsl(host)
    wsl.install("566.03", 12070, "a01", compute_only=True)
    assert gpu.report(mounts=[wsl.volume]).cuda_version == 12070
    wsl.set("dxcore-is-old")
    assert "Windows has no NVIDIA driver" in refusal(gpu.make())
    wsl.install("566.03", 12070, "a01")
    assert gpu.report(mounts=[wsl.volume]).cuda_version == 12070


@by_shim
def test_a_dxcore_that_hangs(host, gpu):
    Wsl(host).set("dxcore-hangs")
    host.write_config("[gpuhook]\nnvml-deadline-seconds = 0.3")
    assert "libdxcore.so failed: no answer" in refusal(gpu.make())
    checked(gpu.run(gpus=None))


@by_shim
def test_without_nvml(host, gpu):
    wsl = Wsl(host)
    wsl.set("nvml-fails")
    assert gpu.report(gpus=GEFORCES[0].uuid, mounts=[wsl.volume]).cuda_version == wsl.cuda


@by_shim
def test_requirements(host, gpu):
    Wsl(host)
    assert "driver is 560.94" in refusal(gpu.make(env={"NVIDIA_REQUIRE_DRIVER": "driver>=570"}))
    checked(gpu.run(env={"NVIDIA_REQUIRE_CUDA": "cuda>=12.6,driver>=560"}))


def test_the_commands(host, containers, gpuhook):
    wsl = Wsl(host)
    checked(gpuhook("refresh"))
    container = containers.start(gpus="0")
    info = json.loads(gpuhook("info", "--json").stdout)
    assert (info["platform"], info["driver"]["version"]) == ("wsl", "560.94")
    assert "/dev/dxg" in checked(gpuhook("info")).stdout
    assert f"{wsl.store}/libcuda.so.1.1" in checked(gpuhook("explain", container.id)).stdout
    [row] = json.loads(checked(gpuhook("check", "--json")).stdout)["containers"]
    assert (row["driver"], row["granted"]) == ("560.94", ["/dev/dxg"])
    found = json.loads(gpuhook("doctor", "--json").stdout)["findings"]
    assert {one["status"] for one in found if one["check"] != "engines"} == {"ok"}, found
    assert f"nvidia.com/gpu={GEFORCES[0].uuid}" in gpuhook("cdi", "list").stdout
    assert "has no meaning on WSL2" in gpuhook("driver", "reload").stderr
    assert "has no meaning on WSL2" in gpuhook("detach", container.id, "--device=0").stderr


@every_way
def test_the_hosts_libcuda_wins_over_the_images(host, gpu):
    wsl, compat = Wsl(host), "/usr/local/cuda/compat"
    container = gpu.make(env={"LD_LIBRARY_PATH": compat}, mounts=[wsl.volume])
    for name in ("libcuda.so.1", "libcuda.so.575.57.08"):
        put(container, f"{compat}/{name}", stamp(parts.path("platforms") / "wsl-cuda", "- 12090 x"))
    assert container.start().report().cuda_version == wsl.cuda
    output(container, f"test -s {LIB}/libcuda.so")


@by_shim
def test_a_new_adapter_is_seen(host, gpu):
    wsl = Wsl(host)
    checked(gpu.run())
    wsl.publish("windows", GEFORCES)
    wsl.set_adapters(*[f"3100 0 {wsl.store}"] * 2)
    checked(gpu.run(gpus=GEFORCES[1].uuid))


@by_shim
def test_an_unknown_version_is_no_silent_pass(host, gpu):
    Wsl(host).set("nvml-fails")
    checked(gpu.run(env={"NVIDIA_REQUIRE_DRIVER": "driver>=570"}))
    assert any("cannot be judged" in warning for warning in warnings())


def test_a_container_that_another_tool_started(host, containers, gpuhook):
    Wsl(host)
    container = containers.start(via="none", devices=["/dev/dxg"])
    assert container.id[:12] in checked(gpuhook("ps")).stdout
