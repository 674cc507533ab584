"""Simulated Jetson boards."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.lab import parts
from tests.lab.base import checked, stamp, write
from tests.lab.platforms import ARM_LIB, CARD, LISTS, ORIN, THOR, VIDEO, Jetson, may_open
from tests.lab.ways import (
    DRIVER_DIR,
    every_way,
    gpu_fixture,  # noqa: F401
    loaded,
    output,
    put,
    refusal,
    warnings,
    ways,
)

pytestmark = [pytest.mark.parts("platforms"), pytest.mark.labs("v2")]
by_shim = pytest.mark.parametrize("gpu", ["shim"], indirect=True)


def document(result):
    return json.loads(result.stdout)


def findings(gpuhook):
    return document(gpuhook("doctor", "--json"))["findings"]


@every_way
@pytest.mark.labs("v1", "v2")
@pytest.mark.parametrize("jetpack", [5, 6, 7])
def test_a_container_has_the_nodes_and_loads_libcuda(host, gpu, containers, jetpack):
    board = Jetson(host, jetpack)
    container = gpu.start()
    assert container.report().cuda_version == board.cuda
    of_gpu = ["/dev/nvidia0", "/dev/nvidia1"] if jetpack == 7 else ["/dev/nvgpu/igpu0/ctrl"]
    container.update(resources={})
    for path in (*of_gpu, "/dev/nvmap", "/dev/dri/renderD128"):
        number = os.stat(path).st_rdev
        assert (
            output(container, f"stat -c %t:%T {path}")
            == f"{os.major(number):x}:{os.minor(number):x}\n"
        )
        assert may_open(container, path)
    assert not may_open(container, "/dev/nvhost-unlisted")
    assert not may_open(containers.start(), "/dev/nvmap")
    assert not warnings()


@every_way
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_keep_their_host_paths(host, gpu, newline):
    board = Jetson(host, newline=newline)
    container = gpu.start()
    for path in (
        *(f"{board.lib}/libcuda.so{ending}" for ending in ("", ".1", ".1.1")),
        f"{ARM_LIB}/libcuda.so",
        f"{ARM_LIB}/tegra/libcuda.so.1",
        f"{ARM_LIB}/tegra-egl/nvidia.json",
        "/etc/vulkan/icd.d/nvidia_icd.json",
        "/lib/firmware/tegra23x/nvdec.fw",
        "/var/nvidia/nvcam/settings/imx477.nito",
        "/etc/nv_tegra_release",
    ):
        assert output(container, f"wc -c <{path}") == f"{os.path.getsize(path)}\n"
    assert output(container, "nvidia-smi") == "a stand-in\n"
    assert (
        output(container, "test -c /dev/dri/by-path/*-card; ls /proc/driver").count("nvidia") == 0
    )
    assert not {"unlisted.txt", "libdangling.so", "libloop.so"} & {
        *output(container, f"ls {board.lib}").split()
    }
    before = loaded(container, "libcuda.so")
    output(container, "ldconfig")
    assert (
        loaded(container, "libcuda.so.1")
        == before
        == f"{DRIVER_DIR}/host{board.lib}/libcuda.so.1.1"
    )


@ways("hook", "shim")
def test_a_root_starts_again_and_keeps_its_own_files(host, gpu):
    board = Jetson(host)
    container = gpu.make(read_only=True)
    own = put(container, f"{board.lib}/libnvrm_gpu.so", "the image's")
    for _ in range(2):
        assert container.report().cuda_version == board.cuda
        assert output(container, f"head -c 4 {board.lib}/libnvrm_gpu.so") == "\x7fELF"
    assert own.read_text() == "the image's"
    assert not warnings()


@ways("hook", "shim")
@pytest.mark.parametrize("options", [{"userns": True}, {"runtime": "crun"}], ids=str)
@pytest.mark.parts("crun")
def test_other_kinds_of_container(host, gpu, options):
    board = Jetson(host)
    assert gpu.report(**options).cuda_version == board.cuda


@by_shim
def test_a_user_gets_the_nodes_group(host, gpu):
    Jetson(host)
    assert str(VIDEO) in output(gpu.make(user=(1000, 1000)), "id -G").split()


@by_shim
def test_the_libcuda_is_the_one_that_the_host_links_to(host, gpu):
    board = Jetson(host, 7)
    container = gpu.start()
    output(container, "ldconfig")
    assert "/openrm/" in loaded(container, "libcuda.so.1")
    board.link(f"{board.lib}/libcuda.so.1", "/opt/nvidia/l4t-gpu-libs/nvgpu/libcuda.so.1.1")
    assert gpu.report().cuda_version == board.cuda - 10


@every_way
@pytest.mark.parametrize(("jetpack", "without_nvml"), [(6, False), (7, False), (7, True)])
def test_a_discrete_gpu_beside_the_integrated_one(host, gpu, gpuhook, jetpack, without_nvml):
    board = Jetson(host, jetpack, with_card=True)
    if without_nvml:
        board.set("nvml-fails")
    own = THOR if jetpack == 7 else ORIN
    listed = document(gpuhook("info", "--json"))["gpus"]
    assert [(one["uuid"], one["architecture"]) for one in listed] == [
        (one.uuid, one.architecture) for one in (own, CARD)
    ]
    integrated, card, both = (gpu.start(gpus=name) for name in (own.uuid, "1", "all"))
    assert [one.report().allowed_minors for one in (integrated, card, both)] == [
        {0, 2},
        {1},
        {0, 1, 2},
    ]
    assert "/dev/nvidia-uvm" in card.report()["nodes"]
    assert may_open(card, "/dev/nvmap")
    assert not may_open(card, "/dev/nvgpu/igpu0/ctrl" if jetpack == 6 else "/dev/dri/card0")
    checked(gpuhook("check"))


@pytest.mark.parametrize("gpu", ["cdi"], indirect=True)
def test_an_image_cannot_name_the_other_gpu_through_cdi(host, gpu):
    Jetson(host, with_card=True)
    container = gpu.start(gpus="1", env={"GPUHOOK_CDI_POWER": "0"})
    assert not may_open(container, "/dev/nvgpu/igpu0/power")
    assert "CDI spec" in refusal(gpu.make(gpus="1", env={"GPUHOOK_CDI_NVMAP": "0"}))


@by_shim
def test_with_no_answer_one_gpu_is_assumed_and_no_discrete_one_is_given(host, gpu, gpuhook):
    board = Jetson(host, 7, with_card=True)
    board.set("nvml-hangs")
    broken = board.set("cuda-fails")
    host.write_config("[gpuhook]\nnvml-deadline-seconds = 0.5")
    assert gpu.report(gpus="all").allowed_minors == {0}
    assert "so one is assumed" in warnings()[-1]
    assert document(gpuhook("driver", "status", "--json"))["state"] == "degraded"
    broken.unlink()
    gpuhook("cdi", "generate")
    assert gpu.report(gpus="all").allowed_minors == {0, 1, 2}


@by_shim
def test_the_driver_is_asked_once(host, gpu):
    board = Jetson(host)
    for _ in range(3):
        checked(gpu.run())
    assert board.inits == ["nvml", "cuda"]


@by_shim
@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("cuda>=12.6,arch=8.7", ""),
        ("driver>=550,brand=tesla", ""),
        ("arch>=9.0", "arch is 8.7"),
        ("cuda>=12.8 brand=unknown,driver>=470,driver<471", "cuda is 12.6"),
    ],
)
def test_only_cuda_and_arch_are_judged(host, gpu, condition, cause):
    Jetson(host)
    result = gpu.run(env={"NVIDIA_REQUIRE_CUDA": condition})
    assert (result.returncode != 0, cause in result.stderr) == (bool(cause), True)


@by_shim
@pytest.mark.parametrize(
    ("jetpack", "directory", "is_used"),
    [(6, "compat_orin", True), (6, "compat", False), (7, "compat", False)],
)
def test_an_images_newer_libcuda(host, gpu, jetpack, directory, is_used):
    board, container = Jetson(host, jetpack), gpu.make()
    library = stamp(parts.path("platforms") / "compat-cuda", "- 12090 nvgpu")
    for name in ("libcuda.so.1.1", "libcuda.so.1"):
        put(container, f"/usr/local/cuda/{directory}/{name}", library)
    assert container.report().cuda_version == (12090 if is_used else board.cuda)


@ways("hook", "shim")
def test_further_lists_go_only_to_those_who_ask(host, gpu):
    board = Jetson(host)
    board.file("/opt/extra/model.bin")
    board.file(LISTS / "extra.CSV", "lib, /opt/extra/model.bin\ndev, nvhost-unlisted\n")
    everything = {"NVIDIA_REQUIRE_JETPACK": "csv-mounts=all"}
    for env in ({}, everything):
        container = gpu.start(env=env)
        assert (container.exec("cat", "/opt/extra/model.bin").stdout == "data\n") == bool(env)
        assert may_open(container, "/dev/nvhost-unlisted") == bool(env)


@by_shim
def test_new_files_show_in_the_next_start(host, gpu):
    board = Jetson(host)
    checked(gpu.run())
    board.file(f"{board.lib}/libnotinstalled.so", "new")
    board.file("/var/nvidia/nvcam/settings/later.nito", "new")
    script = f"cat {board.lib}/libnotinstalled.so /var/nvidia/nvcam/settings/later.nito"
    assert output(gpu.make(), script) == "newnew"


@by_shim
@pytest.mark.parametrize("release", ["36.4.3", "36.5.0"])
def test_an_upgrade_takes_effect_at_the_next_boot(host, gpu, gpuhook, release):
    board = Jetson(host)
    running = gpu.start()
    board.library(f"{board.lib}/libcuda.so.1.1", "tegra-cuda", "- 12070 nvgpu")
    for step in (lambda: None, lambda: board.set_release(release)):
        step()
        checked(gpuhook("watch", "--once"))
        assert gpu.report().cuda_version == running.report().cuda_version == board.cuda
    checked(gpuhook("check"))
    assert "runs on retained libraries" in gpuhook("doctor").stdout
    running.delete()
    shutil.rmtree("/run/gpuhook")
    assert gpu.report().cuda_version == 12070
    assert document(gpuhook("driver", "status", "--json"))["stored"] == [release]


@ways("hook", "shim")
@pytest.mark.parametrize(
    ("directory", "names", "is_used"),
    [
        ("/usr/local/cuda/compat", ["libcuda.so.1", "libcuda.so.460.106.00"], False),
        (f"{ARM_LIB}/tegra", ["libcuda.so.1", "libcuda.so.1.1"], False),
        ("/usr/local/cuda-12.8/compat", ["libcuda.so.1", "libcuda.so.1.1"], True),
    ],
)
def test_an_images_libcuda_on_the_path(host, gpu, directory, names, is_used):
    board, container = Jetson(host), gpu.make(env={"LD_LIBRARY_PATH": directory})
    for name in names:
        put(
            container,
            f"{directory}/{name}",
            stamp(parts.path("platforms") / "wsl-cuda", "- 12080 x"),
        )
    assert container.start().report().cuda_version == (12080 if is_used else board.cuda)
    output(container, f"test -s {ARM_LIB}/tegra/libnvrm_gpu.so")


@by_shim
def test_a_discrete_gpu_needs_uvm(host, gpu, gpuhook):
    Jetson(host, 7, with_card=True)
    host.load(dependents=())
    host.write_config("[nvidia-container-cli]\nload-kmods = false")
    assert "the nvidia-uvm module, which CUDA needs on GPU 1" in refusal(gpu.make(gpus="1"))
    assert "nvidia-uvm is not loaded" in gpuhook("doctor").stdout
    checked(gpu.run(gpus="0"))


@by_shim
def test_a_private_file_stays_private(host, gpu):
    board = Jetson(host)
    path = board.file("/var/nvidia/nvcam/settings/secret.nito", mode=0o600)
    assert "Permission denied" in gpu.run("cat", path, user=(1000, 1000)).stderr
    assert gpu.run("cat", path).stdout == "data\n"
    board.file("/opt/private/key").parent.chmod(0o700)
    board.file(LISTS / "l4t.csv", "lib, /opt/private/key")
    assert gpu.run("cat", "/opt/private/key").stdout == "data\n"
    [copy] = Path("/var/lib/gpuhook/store").glob("*/files/host/opt/private/key")
    assert copy.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("jetpack", [5, 6, 7])
def test_the_commands(host, containers, gpuhook, jetpack):
    board = Jetson(host, jetpack)
    checked(gpuhook("refresh"))
    container = containers.start(gpus="all")
    info = document(gpuhook("info", "--json"))
    assert (info["platform"], info["driver"]["version"]) == ("tegra", board.release)
    assert info["source"] == ("cuda" if jetpack == 5 else "nvml")
    assert (THOR if jetpack == 7 else ORIN).uuid in checked(gpuhook("info")).stdout
    plan = document(gpuhook("explain", "--json", container.bundle))["plan"]
    assert "/dev/nvmap" in [node["path"] for node in plan["nodes"]]
    assert plan["procfs_mode"] == "none"
    [row] = document(gpuhook("ps", "--json"))["containers"]
    assert (row["status"], row["driver"], row["users"]) == ("ok", board.release, [])
    assert [one["index"] for one in row["gpus"]] == ["0"]
    found = findings(gpuhook)
    assert {one["status"] for one in found if one["check"] != "engines"} == {"ok"}, found
    assert {"driver", "lists", "gpus", "store", "cdi"} <= {one["check"] for one in found}
    assert f"{board.lib}/libnvrm_gpu.so" in document(gpuhook("list", "--json"))["libraries"]
    checked(gpuhook("cdi", "generate", "--mode=csv", program="nvidia-ctk"))

    output(container, "rm /dev/nvmap")
    assert "has no node, or a wrong one, at /dev/nvmap" in gpuhook("check").stdout
    checked(gpuhook("repair"))
    output(container, "test -c /dev/nvmap")


def test_commands_that_have_no_meaning(host, containers, gpuhook):
    Jetson(host, 7)
    container = containers.start(gpus="0")
    for words in ("driver reload", "driver holders", f"detach {container.id} --device 0"):
        result = gpuhook(*words.split())
        assert (result.returncode, "has no meaning on a Jetson" in result.stderr) == (1, True)
    assert gpuhook("driver", "prepare", "--version", "580.95.05").returncode == 3
    assert host.initstate == "live"
    assert "unknown device" in refusal(containers.make(gpus="0:0"))
    assert "no IMEX" in refusal(containers.make(gpus="0", env={"NVIDIA_IMEX_CHANNELS": "0"}))


def test_attach(host, containers, gpuhook):
    board, container = Jetson(host), containers.start()
    assert not may_open(container, "/dev/nvmap")
    checked(gpuhook("attach", container.id, "--device", "0"))
    assert may_open(container, "/dev/nvmap")
    assert container.report().cuda_version == board.cuda
    checked(gpuhook("check"))


@by_shim
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda _: [path.unlink() for path in LISTS.iterdir()], "has no list"),
        (lambda board: os.unlink(f"{board.lib}/libcuda.so.1.1"), "has no libcuda"),
        (lambda _: write(LISTS / "devices.csv", "dev, /dev/nvmap"), "none of the GPU's nodes"),
        (lambda _: write(LISTS / "devices.csv", "dev, a".encode("utf-16")), "save it as UTF-8"),
    ],
)
def test_a_broken_board(host, gpu, gpuhook, damage, cause):
    damage(Jetson(host))
    assert cause in refusal(gpu.make())
    assert cause in gpuhook("doctor").stdout + gpuhook("driver", "status").stderr
    checked(gpu.run(gpus=None))


def test_doctor_names_the_lines_that_are_skipped(host, gpuhook):
    Jetson(host).file(LISTS / "own.csv", "# Mine\nlibs, /opt/a\nlib, /opt/b\n/opt/c\n")
    assert any(one["message"].endswith("own.csv are skipped: 2, 4") for one in findings(gpuhook))


@every_way
def test_a_board_with_only_the_ordinary_driver(host, gpu, gpuhook):
    host.cleanups.callback(write("/etc/nv_tegra_release", "# R36 (release)\n").unlink)
    write(LISTS / "drivers.csv", f"lib, {ARM_LIB}/nvidia/libcuda.so.1.1\n")
    report = gpu.report(gpus="3")
    assert (report.allowed_minors, report.cuda_version) == ({host.gpus[3].minor}, 12040)
    assert document(gpuhook("info", "--json"))["platform"] == "discrete"


@by_shim
def test_lists_in_a_directory_of_ones_own(host, gpu):
    board = Jetson(host)
    os.unlink("/etc/nv_tegra_release")
    moved = shutil.move(LISTS, host.scratch / "lists")
    table = "nvidia-container-runtime"
    host.write_config(f'[{table}]\nmode = "csv"\n[{table}.modes.csv]\nmount-spec-path = "{moved}"')
    assert gpu.report().cuda_version == board.cuda
