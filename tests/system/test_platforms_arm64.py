"""The arm64 bundle, packages and image. `make test-platforms` builds them, and runs this."""

import hashlib
import json
import subprocess
import tarfile

import pytest
from elftools.elf.elffile import ELFFile

from hook import __version__
from tests.lab import arm64, parts
from tests.lab.base import CHECKOUT, checked, run, sh, wait_for, write
from tests.lab.parts.arm64 import cross_compile
from tests.system.test_bundle import assert_needs_only_glibc_2_28, size

pytestmark = [pytest.mark.labs("v2"), pytest.mark.slow]
LOADER, PAGE = "lib/ld-linux-aarch64.so.1", 65536
NAME = f"localhost/gpuhook:{__version__}"


@pytest.mark.parts(*arm64.PARTS)
def test_the_main_job_on_an_arm64_machine(tmp_path):
    status, output = arm64.run_tests(tmp_path, "-v", "tests/system/arm64_guest.py")
    print(output)
    assert status == 0


def test_the_bundle_stands_alone_and_is_under_55_mb():
    assert_needs_only_glibc_2_28(arm64.DIST / "gpuhook")
    assert size(arm64.DIST / "gpuhook") < 55e6


@pytest.fixture(scope="module")
def image_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("image")
    with tarfile.open(arm64.DIST / "gpuhook-image.tar") as archive:
        [entry] = json.load(archive.extractfile("manifest.json"))
        with tarfile.open(fileobj=archive.extractfile(entry["Layers"][0]), mode="r|gz") as layer:
            layer.extractall(root, filter="fully_trusted")
    return root


def fill_last_pages(root):
    """Do for QEMU's user emulator the two things that it does only for 4 KiB of a larger page."""
    # A kernel zeroes the rest of the loader's last page, which glibc 2.28 then uses as its heap.
    with (root / LOADER).open("r+b") as file:
        *_, last = ELFFile(file).iter_segments("PT_LOAD")
        file.truncate(last["p_offset"] + last["p_filesz"])
    # And it maps the whole of the page in which a file ends.
    sh("truncate", f"--size=%{PAGE}", *root.rglob("*.so*"))


def with_64_kib_pages(root, *command):
    """The emulator tells glibc of that page size, and maps memory in it."""
    emulator = parts.path("qemu-aarch64") / "bin/qemu-aarch64"
    return run(emulator, "-p", PAGE, "-L", root, *command, env={})


@pytest.mark.parts("qemu-aarch64", "arm64-compiler")
def test_glibc_2_28_loads_every_library_with_64_kib_pages(image_root, tmp_path):
    home = image_root / "usr/lib/gpuhook"
    loader = image_root / LOADER
    fill_last_pages(image_root)
    libraries = list(home.rglob("*.so*"))
    assert len(libraries) > 20
    for library in libraries:
        checked(with_64_kib_pages(image_root, loader, "--list", library))
    program = home / "bin/gpuhook"
    assert "explain" in checked(with_64_kib_pages(image_root, program, "--help")).stdout

    control = tmp_path / "small-pages.so"
    cross_compile(
        write(tmp_path / "a.c", "int a;\n"), control, "-shared", "-Wl,-z,max-page-size=4096"
    )
    assert "not page-aligned" in with_64_kib_pages(image_root, loader, "--list", control).stderr


@pytest.mark.parts("rpm")
def test_the_rpm_and_the_tarball_hold_the_arm64_bundle(tmp_path):
    program = (arm64.DIST / "gpuhook/bin/gpuhook").read_bytes()
    rpm = arm64.DIST / f"gpuhook-{__version__}-1.aarch64.rpm"
    query = (parts.path("rpm") / "bin/rpm", "--dbpath", tmp_path, "-qp", rpm, "--queryformat")
    assert sh(*query, "%{ARCH}") == "aarch64"
    assert hashlib.sha256(program).hexdigest() in sh(*query, "[%{FILEDIGESTS} ]")
    with tarfile.open(arm64.DIST / f"gpuhook-{__version__}-linux-aarch64.tar.gz") as archive:
        assert archive.extractfile("gpuhook/bin/gpuhook").read() == program


@pytest.mark.parts("containerd")
def test_one_image_name_gives_each_processor_its_own_bundle(host):
    programs, socket = parts.path("containerd") / "bin", host.scratch / "socket"
    places = ("--root", host.scratch / "root", "--state", host.scratch / "state")
    daemon = subprocess.Popen([programs / "containerd", *places, "-a", socket, "-l", "error"])
    host.cleanups.callback(daemon.wait)
    host.cleanups.callback(daemon.kill)
    ctr = (programs / "ctr", "--address", socket, "images")
    wait_for(lambda: run(*ctr, "list").returncode == 0, "containerd to start")
    sh(*ctr, "import", "--all-platforms", CHECKOUT / "dist/all/gpuhook-image.tar")
    for platform, dist in ("amd64", CHECKOUT / "dist"), ("arm64", arm64.DIST):
        root = host.scratch / platform
        root.mkdir()
        sh(*ctr, "mount", "--platform", f"linux/{platform}", NAME, root)
        program = (root / "usr/lib/gpuhook/bin/gpuhook").read_bytes()
        assert program == (dist / "gpuhook/bin/gpuhook").read_bytes()
