"""The tests that test_platforms_arm64.py runs inside the arm64 guest."""

import json
import os
import tarfile
from pathlib import Path

import pytest

from hook import __version__
from tests.lab import parts
from tests.lab.base import BUNDLE, checked, sh
from tests.lab.containers import image_root
from tests.lab.ways import GpuContainers

DIST = BUNDLE.parent
# Of GPUs 1 and 0.
GRANTED, OTHER = 4, 3


@pytest.fixture(scope="session", autouse=True)
def arm64_parts():
    """Give the lab the arm64 counterpart of each part, and finish the image, which takes arm64."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "path", lambda name: Path("/parts", name))
        root = image_root("image", False)
        sh("chroot", root, "/usr/bin/busybox", "--install", "-s", "/usr/bin")
        sh("ldconfig", "-r", root)
        yield


@pytest.fixture(scope="module")
def host(shared_host):
    """One host for all, since filling the store is slow here."""
    with shared_host.cleanups:
        yield shared_host


def assert_has_its_gpu(container):
    report = container.report()
    assert report.present_minors == report.allowed_minors == {GRANTED}
    assert report.cuda_version == 12040


def test_the_machine_is_arm64_with_large_pages():
    assert (os.uname().machine, os.sysconf("SC_PAGE_SIZE")) == ("aarch64", 16384)


def test_a_container_that_does_not_ask_has_no_gpu(containers):
    report = containers.report()
    assert report.present_minors == report.allowed_minors == set()
    assert report.cuda_version is None


@pytest.mark.parametrize("way", ["hook", "shim", "cdi"])
def test_a_container_gets_one_gpu_and_keeps_it_through_an_update(host, way):
    container = GpuContainers(host, way).start(gpus="1")
    assert_has_its_gpu(container)
    library = container.report()["cuda"]["file"]
    real = host.driver.find("libcuda.so.")
    assert Path(f"/proc/{container.pid}/root{library}").read_bytes() == real.read_bytes()
    listing = checked(container.exec("ldconfig", "-p")).stdout
    assert "libcuda.so.1 (libc6,AArch64)" in listing
    container.update("--cpu-share", "512")
    assert_has_its_gpu(container)


@pytest.mark.parametrize(("way", "kept"), [("shim", {GRANTED}), ("hook", set())])
def test_an_update_that_rewrites_the_rules(containers, gpuhook, way, kept):
    """This runc puts the spec's rules back, so the hook alone loses, and is the control."""
    container = containers.start(gpus="1", via=way, runtime="runc-rc93")
    assert_has_its_gpu(container)
    container.update("--cpu-share", "512")
    assert container.report().allowed_minors == kept
    checked(gpuhook("repair"))
    assert container.report().allowed_minors == {GRANTED}


def test_a_running_container_is_given_another(containers, gpuhook):
    container = containers.start(gpus="1")
    checked(gpuhook("attach", container.id, "--device", "0"))
    report = container.report()
    assert report.present_minors == report.allowed_minors == {GRANTED, OTHER}


def test_info_lists_the_gpus(host, gpuhook):
    found = json.loads(checked(gpuhook("info", "--json")).stdout)
    assert [gpu["uuid"] for gpu in found["gpus"]] == [gpu.uuid for gpu in host.gpus]


def test_the_doctor_finds_no_fault(gpuhook):
    result = gpuhook("doctor", "--timeout", "600")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("command", ["device-plugin", "driver"])
def test_the_heavy_commands_load(gpuhook, command):
    assert "Usage:" in checked(gpuhook(command, "--help")).stdout


def test_every_compiled_module_loads():
    """A command imports most of them late, so another Python takes them from the bundle."""
    internal = BUNDLE / "_internal"
    names = [
        str(path.relative_to(internal)).removeprefix("python3.13/lib-dynload/").split(".")[0]
        for path in internal.rglob("*.so")
    ]
    assert {"msgspec/_core", "yaml/_yaml", "_ssl", "cgroups/_native"} <= set(names)
    script = f"""if True:
        import sys
        sys.path[:] = ["{internal}", "{internal}/python3.13/lib-dynload"]
        import sysconfig, hook.driver.uevents
        for name in {names}:
            __import__(name.replace("/", "."))
        print(sysconfig.get_config_var("MULTIARCH"))
    """
    assert sh("/python/bin/python", "-I", "-S", "-c", script) == "aarch64-linux-gnu\n"


def test_the_deb_installs_and_serves_a_container(containers):
    [deb] = DIST.glob(f"gpuhook_{__version__}-*_arm64.deb")
    sh("dpkg", "--force-unsafe-io", "--install", deb)
    assert_has_its_gpu(containers.make(gpus="1", via="shim", program="/usr/bin/gpuhook-runtime"))


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """gpuhook's own image: its root, and its settings."""
    root = tmp_path_factory.mktemp("image")
    with tarfile.open(DIST / "gpuhook-image.tar") as archive:
        [entry] = json.load(archive.extractfile("manifest.json"))
        settings = json.load(archive.extractfile(entry["Config"]))["config"]
        with tarfile.open(fileobj=archive.extractfile(entry["Layers"][0]), mode="r|gz") as layer:
            layer.extractall(root, filter="fully_trusted")
    return root, settings


def run_in_image(containers, image, *args, **options):
    root, settings = image
    env = dict(entry.split("=") for entry in settings["Env"])
    container = containers.make(via="none", env=env, **options)
    container.spec["root"]["path"] = str(root)
    return checked(container.run(*args)).stdout


def test_the_images_entrypoint_runs(containers, image):
    assert __version__ in run_in_image(containers, image, *image[1]["Entrypoint"], "--version")


def test_the_images_shell_runs_the_operators_script(containers, image):
    script = "cat /etc/group && sleep 0.1 && exec nvidia-toolkit --help"
    printed = run_in_image(containers, image, "/bin/sh", "-c", script)
    assert printed.startswith("root:x:0:")
    assert "Usage:" in printed
