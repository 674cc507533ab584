"""The driver's files are found wherever the host keeps them, and the store keeps them whole."""

import json
import os
import shutil
from pathlib import Path

import pytest

from hook.config import Config
from hook.driver import store
from hook.driver.store import build, versioned
from tests.lab import system
from tests.lab.base import sh, write
from tests.lab.host import CONFIG, NVIDIA_CONFIG

pytestmark = pytest.mark.labs("v2")
STORE = Path("/var/lib/gpuhook/store")
ROOT = "/run/nvidia/driver"


def assert_works(host, containers, **options):
    container = containers.start(gpus="0", **options)
    assert container.report().cuda_version == 12040
    assert container.exec("nvidia-smi", "--help").returncode == 0
    assert (
        container.exec("ls", f"/lib/firmware/nvidia/{host.version}/gsp_ga10x.bin").returncode == 0
    )
    return container


@pytest.mark.parametrize("layout", ["debian", "runfile", "rhel"])
@pytest.mark.parametrize("root", ["/", ROOT, "/srv/driver"])
def test_layouts_and_roots(host, containers, layout, root):
    host.uninstall()
    host.install(layout=layout, root=root)
    host.write_config(f'[nvidia-container-cli]\nroot = "{root}"')
    assert_works(host, containers)


def test_the_operators_root_needs_no_setting(host, containers):
    host.uninstall()
    host.install(root=ROOT)
    assert_works(host, containers)


@pytest.mark.parts("driver-535")
def test_absolute_links_stay_in_the_driver_root(host, containers, gpuhook):
    """The same links lead to another driver when they are followed on the host."""
    host.install("535")
    host.install("550", root=ROOT)
    assert os.readlink(f"{ROOT}/usr/bin/nvidia-smi").startswith("/etc/alternatives/")
    host.write_config(f'[nvidia-container-cli]\nroot = "{ROOT}"', NVIDIA_CONFIG)
    listing = json.loads(gpuhook("list", "--json").stdout)
    paths = listing["binaries"] + listing["libraries"] + listing["firmwares"]
    assert all(path.startswith(f"{ROOT}/") for path in paths)
    inside = assert_works(host, containers).exec("md5sum", "/usr/bin/nvidia-smi").stdout
    assert inside.split()[0] == sh("md5sum", f"{ROOT}/usr/lib/nvidia/current/nvidia-smi").split()[0]


def test_our_config_wins_over_nvidias(host, containers):
    host.write_config('[nvidia-container-cli]\nroot = "/nowhere"', NVIDIA_CONFIG)
    host.write_config("\ufeff# saved on Windows\r\n[gpuhook]\r\n  wait-seconds = 1  \r\n", CONFIG)
    assert_works(host, containers)


def test_a_directory_that_only_the_loader_knows(host, containers):
    libcuda = Path(host.driver.find("libcuda.so.5"))
    elsewhere = host.scratch / "odd place"
    elsewhere.mkdir()
    shutil.move(libcuda, elsewhere)
    sh("ldconfig", elsewhere)
    assert_works(host, containers)


def test_a_package_installed_later_is_picked_up(host, containers):
    program = Path("/usr/bin/nvidia-cuda-mps-control")
    aside = shutil.move(program, host.scratch)
    assert containers.run("which", program.name, gpus="0").returncode == 1
    shutil.move(aside, program)
    assert containers.run("which", program.name, gpus="0").returncode == 0


def test_the_store_is_one_mount_of_hard_links(host, containers):
    container = assert_works(host, containers)
    stored = STORE / host.version / "files/lib" / f"libcuda.so.{host.version}"
    assert stored.samefile(host.driver.find("libcuda.so.5"))
    assert container.exec("cat", "/proc/self/mountinfo").stdout.count("gpuhook-driver") == 1
    assert not [
        path for path in container.upper.rglob("*") if path.is_file() and not path.stat().st_size
    ]


@pytest.mark.parametrize(
    "damage",
    [
        "rm manifest.json",
        "echo '{\"format\": 1}' >manifest.json",
        "truncate -s 99 manifest.json",
        "rm views/*/lib/libcuda.so.1",
        "rm views/*/lib/libcuda.so.5* files/lib/libcuda*",
        "truncate -s 0 files/bin/nvidia-smi",
        "rm -r views",
        "rm -r files",
    ],
)
def test_a_damaged_store_is_mended(host, containers, damage):
    assert_works(host, containers)
    sh("sh", "-ec", damage, cwd=STORE / host.version)
    assert_works(host, containers)


@pytest.mark.parametrize("via", ["hook", "shim"])
@pytest.mark.parametrize("options", ["noexec", "ro", "size=1m", None])
def test_with_no_store_the_files_are_mounted_one_by_one(host, containers, via, options):
    if options:
        STORE.mkdir(parents=True)
        sh("mount", "-t", "tmpfs", "-o", options, "store", STORE)
        host.cleanups.callback(system.remove, STORE)
    else:
        host.write_config('[gpuhook]\nstore = ""')
    for _ in range(2):
        container = assert_works(host, containers, via=via)
        assert "/lib/libcuda.so.5" in container.exec("cat", "/proc/self/mountinfo").stdout
    assert not [path for path in STORE.rglob("*.so*") if path.is_file()]


def test_a_newer_releases_store_is_left_as_it_is(host, containers):
    manifest = STORE / host.version / "manifest.json"
    manifest.parent.mkdir(parents=True)
    manifest.write_text('{"format": 2}')
    assert_works(host, containers)
    assert [path.read_text() for path in manifest.parent.iterdir()] == ['{"format": 2}']


@pytest.mark.parametrize("via", ["hook", "shim"])
def test_a_strict_umask_changes_nothing(host, containers, via):
    container = containers.make(gpus="0", via=via, user=(1000, 1000))
    result = container.run("sh", "-c", "nvidia-smi --help >/dev/null && probe report", umask=0o077)
    assert json.loads(result.stdout)["cuda"]["version"] == 12040


def test_a_query_of_another_root_leaves_the_store_alone(host, containers, gpuhook):
    assert_works(host, containers)
    host.install(root="/run/nvidia/other")
    before = sh("find", STORE, "-printf", "%p %i %T@\n")
    result = gpuhook("--root=/run/nvidia/other", "list", "-b", program="nvidia-container-cli")
    assert result.stdout.startswith("/run/nvidia/other/")
    assert sh("find", STORE, "-printf", "%p %i %T@\n") == before


def test_list_shows_the_hosts_paths_after_a_new_search(gpuhook):
    before = gpuhook("list").stdout
    os.utime("/usr/bin")
    assert "/usr/lib/nvidia/current/nvidia-debugdump" in before
    assert gpuhook("list").stdout == before


def test_no_file_of_the_store_is_ever_writable_by_others(host, monkeypatch):
    modes = []
    copy = shutil.copyfile

    def watched_copy(source, target):
        copy(source, target)
        modes.append(os.stat(target).st_mode)

    monkeypatch.setattr(shutil, "copyfile", watched_copy)
    build.restock(Config(), host.version, versioned.search, ["utility"])
    assert modes
    assert not any(mode & 0o022 for mode in modes)
    assert sh("find", STORE, "!", "-type", "l", "-perm", "/022") == ""


def test_a_cuda_version_that_could_not_be_learnt_is_asked_for_again(host, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(build, "_with_cuda", lambda driver_files: driver_files)
        assert store.find(Config(), host.version, False, versioned.search).cuda == ""
    assert store.find(Config(), host.version, False, versioned.search).cuda == "12.4"


def test_libcuda_is_loaded_again_only_when_it_has_changed(host, monkeypatch):
    build.restock(Config(), host.version, versioned.search)
    monkeypatch.setattr(build, "_with_cuda", lambda found: found.replace(cuda="asked"))
    found = build.restock(Config(), host.version, versioned.search, force=True)
    assert found.cuda == "12.4"
    [libcuda] = [file for file in found.files if file.source == found.source_of("libcuda")]
    write(libcuda.origin, Path(libcuda.origin).read_bytes())
    assert build.restock(Config(), host.version, versioned.search, force=True).cuda == "asked"
