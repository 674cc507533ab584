"""The store on hosts that remount it, fill it, damage it and upgrade under it."""

import fcntl
import os
from pathlib import Path

import pytest

from tests.lab import system
from tests.lab.base import checked, write
from tests.lab.userspace import full_version
from tests.lab.ways import every_way, gpu_fixture, refusal, warnings  # noqa: F401
from tests.system.driver_tools import STORE, answer, configure, findings

pytestmark = [pytest.mark.labs("v2"), pytest.mark.parts("driver-535")]
UPDATES = Path("/lib/firmware/updates")
SEARCH_PATH = Path("/sys/module/firmware_class/parameters/path")
_MS_NOEXEC, _MS_REMOUNT = 8, 32


def remount(host, directory, flags):
    if not os.path.ismount(directory) and str(directory) not in system.mount_points():
        system.mount(directory, directory, flags=system.MS_BIND)
        host.cleanups.callback(system.unmount_beneath, directory)
    system.mount("", directory, flags=_MS_REMOUNT | system.MS_BIND | flags)


def kernel_finds_firmware(version):
    searched = [*SEARCH_PATH.read_text().split(), UPDATES, "/lib/firmware"]
    return any(Path(top, "nvidia", version, "gsp_ga10x.bin").is_file() for top in searched)


def assert_has_cuda(container, version=12040):
    assert container.report().cuda_version == version


@pytest.mark.parametrize("is_read_only", [False, True])
def test_the_kernel_keeps_its_firmware_through_an_upgrade(host, containers, gpuhook, is_read_only):
    old = full_version("535")
    host.install("535")
    host.load("535")
    checked(gpuhook("refresh"))
    assert not UPDATES.exists()
    host.install("550")
    if is_read_only:
        remount(host, Path("/usr/lib/firmware"), system.MS_RDONLY)
    assert not kernel_finds_firmware(old)
    assert "cannot find the GSP firmware" in findings(gpuhook)["firmware"]
    assert_has_cuda(containers.make(gpus="0"), 12020)
    assert kernel_finds_firmware(old)
    assert "firmware" not in findings(gpuhook)

    host.load("550")
    checked(gpuhook("refresh"))
    assert (list(UPDATES.glob("nvidia/*")), SEARCH_PATH.read_text().strip()) == ([], "")


@every_way
def test_a_store_that_is_remounted_noexec(host, gpu):
    assert_has_cuda(gpu.make())
    remount(host, STORE, _MS_NOEXEC)
    assert_has_cuda(gpu.make())
    assert "noexec" in warnings()[-1]


def test_noexec_is_named_when_only_the_store_has_the_driver(host, containers):
    containers.report(gpus="0")
    host.install("535")
    remount(host, STORE, _MS_NOEXEC)
    assert "is on a noexec mount" in refusal(containers.make(gpus="0"))


@pytest.mark.parametrize("was_refreshed", [False, True])
def test_a_store_that_is_remounted_read_only(host, containers, gpuhook, was_refreshed):
    checked(gpuhook("refresh" if was_refreshed else "info"))
    system.remove("/run/cdi")
    remount(host, STORE, system.MS_RDONLY)
    assert answer(gpuhook("refresh", "--json"))["spec"] == "written"
    assert_has_cuda(containers.make(gpus="0", via="shim"))


def test_a_suspended_refresh_holds_up_one_start_for_a_while(host, containers):
    lock = host.cleanups.enter_context(write(STORE / ".lock", "").open())
    fcntl.flock(lock, fcntl.LOCK_EX)
    for _ in range(2):
        assert_has_cuda(containers.make(gpus="0"))
    [warning] = warnings()
    assert "another gpuhook has held it for 10 s" in warning


def test_a_store_with_room_for_one_version(host, gpuhook):
    store = host.scratch / "store"
    store.mkdir()
    size = sum(path.stat().st_size for path in host.driver.files)
    system.mount("lab", store, "tmpfs", options=f"size={size * 5 // 4}")
    configure(host, store=str(store))
    for branch in ("535", "550"):
        host.install(branch)
        host.load(branch)
        assert answer(gpuhook("refresh", "--json"))["store"] == f"{store}/{host.version}"


def damage(path):
    """In a copy of its own, with the size and the time as they were."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0xFF
    path.unlink()
    write(path, bytes(data), status.st_mode & 0o777)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_refresh_mends_a_damaged_copy_and_doctor_notices(host, gpuhook):
    checked(gpuhook("refresh"))
    home, name = STORE / host.version, f"lib/libnvidia-cfg.so.{host.version}"
    damage(home / "files" / name)
    assert f"damaged: {name}" in findings(gpuhook)["store"]
    assert "has been copied again" in checked(gpuhook("refresh")).stdout
    sound = host.driver.find("libnvidia-cfg.so.5").read_bytes()
    assert {path.read_bytes() for path in home.glob(f"**/{name}")} == {sound}

    host.install("535")
    damage(home / "files" / name)
    assert "is left out" in checked(gpuhook("refresh")).stdout
    assert not list(home.glob(f"**/{name}"))


def overwrite(home, name, data):
    for path in list(home.glob(f"**/{name}")):
        status = path.stat()
        write(path, data)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_damaged_store_that_is_read_only_is_done_without(host, containers, gpuhook):
    containers.report(gpus="0")
    libcuda = host.driver.find("libcuda.so.5")
    overwrite(STORE / host.version, libcuda.name, bytes(libcuda.stat().st_size))
    remount(host, STORE, system.MS_RDONLY)
    checked(gpuhook("refresh"))
    assert_has_cuda(containers.make(gpus="0"))


@pytest.mark.parametrize("how", ["cut short", "unloadable"])
def test_an_only_copy_that_cannot_load_is_not_given(host, containers, how):
    containers.report(gpus="0")
    libcuda, home = host.driver.find("libcuda.so.5"), STORE / host.version
    data = libcuda.read_bytes()
    host.install("535")
    # The second has the type of an object file.
    overwrite(
        home, libcuda.name, data[:9999] if how == "cut short" else data[:16] + b"\1" + data[17:]
    )
    assert "libcuda.so.550" in refusal(containers.make(gpus="0"))
    assert "is damaged, and is left out" in warnings()[-1]
    assert not list(home.glob(f"views/**/{libcuda.name}"))


@pytest.mark.parametrize("written", [0, 40, 100_000])
def test_a_library_that_was_half_written_is_taken_once_it_is_whole(host, containers, written):
    path = host.driver.find("libcuda.so.5")
    data = path.read_bytes()
    write(path, data[:written])
    assert "libcuda.so.550" in refusal(containers.make(gpus="0"))
    with path.open("ab") as file:
        file.write(data[written:])
    assert_has_cuda(containers.make(gpus="0"))


def test_only_a_real_library_counts_as_an_installed_driver(host, gpuhook):
    directory = Path("/usr/lib/x86_64-linux-gnu")
    empty, text, dangling = (directory / f"libnvidia-ml.so.{n}.1" for n in (470, 510, 520))
    host.cleanups.callback(system.remove, empty, text, dangling)
    write(empty, "")
    write(text, "not a library")
    dangling.symlink_to("gone")
    assert answer(gpuhook("driver", "status", "--json"))["installed"] == {"/": [host.version]}
