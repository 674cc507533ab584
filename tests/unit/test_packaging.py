"""The build's check of ELF files, and its choice of processor."""

import os
import re
import runpy
import struct
import sys

import pytest

from hook.architecture import NATIVE, SUPPORTED
from tests.lab.base import CHECKOUT, run, write
from tests.lab.toolchain import compile_c

binaries = runpy.run_path(str(CHECKOUT / "packaging/binaries.py"))
ARM64, AMD64 = SUPPORTED["aarch64"], SUPPORTED["x86_64"]
[FOREIGN] = (one for one in SUPPORTED.values() if one != NATIVE)
PAGE = 0x10000


def faults(content, architecture):
    return list(binaries["faults"](content, architecture))


def elf_file(machine, *loads):
    """Each of `loads` is a segment's offset, address, size and alignment."""
    sizes = (64, 56, len(loads), 64, 0, 0)
    header = b"\x7fELF\2\1\1" + struct.pack("<9xHHIQQQI6H", 3, machine, 1, 0, 64, 0, 0, *sizes)
    return header + b"".join(
        struct.pack("<II6Q", 1, 4, offset, address, address, size, size, alignment)
        for offset, address, size, alignment in loads
    )


@pytest.mark.parametrize(
    ("second", "loads"),
    [
        pytest.param((0xFDE8, 0x1FDE8, 0x300, PAGE), True, id="as ld links it"),
        pytest.param((PAGE, PAGE, 0x300, 2 * PAGE), True, id="aligned further"),
        pytest.param((0xFDE8, 0x1FDE8, 0x300, 0x1000), False, id="aligned to 4 KiB"),
        pytest.param((0x2000, 0x20000, 0x300, PAGE), False, id="moved in the file"),
        pytest.param((0x1000, 0x1000, 0x300, PAGE), False, id="in the first one's page"),
    ],
)
def test_segments_must_suit_the_largest_pages(second, loads):
    segments = (0, 0, 0x800, PAGE), second
    expected = [] if loads else ["cannot load with 64 KiB pages"]
    assert faults(elf_file(ARM64.elf_machine, *segments), ARM64) == expected
    assert faults(elf_file(AMD64.elf_machine, *segments), AMD64) == []


@pytest.mark.parametrize(
    ("version", "loads"),
    [
        ("GLIBC_2.3.4", True),
        ("GLIBC_2.28", True),
        ("GLIBC_2.29", False),
        ("GLIBC_3.0", False),
        ("GLIBC_ABI_DT_RELR", False),
        ("OPENSSL_3.0.0", True),
    ],
)
def test_no_newer_glibc_may_be_needed(tmp_path, version, loads):
    library, user = tmp_path / "library.so", tmp_path / "user.so"
    script = write(tmp_path / "versions", f"{version} {{ f; }};")
    flags = ("-shared", "-fPIC", "-nostdlib")
    source = write(tmp_path / "f.c", "void f(void) {}")
    compile_c(source, library, *flags, f"-Wl,--version-script={script}")
    source = write(tmp_path / "g.c", "void f(void); void g(void) { f(); }")
    compile_c(source, user, *flags, library)
    expected = [] if loads else [f"needs {version}, which glibc 2.28 lacks"]
    assert faults(user.read_bytes(), NATIVE) == expected


def test_a_fault_ends_the_build_and_names_only_its_file():
    good, bad = (elf_file(one.elf_machine, (0, 0, 0x800, PAGE)) for one in (ARM64, AMD64))
    files = [("good.so", good), ("text", b"no program")]
    binaries["require_loadable"](files, ARM64)
    with pytest.raises(SystemExit) as raised:
        binaries["require_loadable"]([*files, ("left-over.so", bad)], ARM64)
    [_, line] = str(raised.value).splitlines()
    assert line == "  left-over.so is for another processor (EM_X86_64, 64 bits)"


@pytest.fixture
def make(tmp_path):
    """Runs the project's Makefile in an empty directory, so that the checkout stays as it is."""
    for name in ("Makefile", "make", "hook", "cgroups", "ctypes_nvml", "packaging"):
        (tmp_path / name).symlink_to(CHECKOUT / name)
    write(tmp_path / "build/venv/.done", "")
    env = {"PATH": os.environ["PATH"], "GPUHOOK_CACHE": str(tmp_path / "cache")}
    command = ("make", "--dry-run", "--old-file=build/venv/.done", f"PYTHON={sys.executable}")
    return lambda *args: run(*command, *args, cwd=tmp_path, env=env)


@pytest.mark.parametrize("machine", SUPPORTED)
def test_make_knows_each_hosts_toolchain_as_the_table_does(make, machine):
    shown = make(f"MACHINE={machine}", "--eval=show: ; $(TOOLCHAIN_SPECS)", "show").stdout
    assert f" gcc_{SUPPORTED[machine].conda_platform}=" in shown


@pytest.mark.parametrize(
    ("arch", "directory", "built"),
    [
        (NATIVE.name, "dist", [NATIVE]),
        (NATIVE.package_name, "dist", [NATIVE]),
        (FOREIGN.name, f"dist/{FOREIGN.package_name}", [FOREIGN]),
        (FOREIGN.package_name, f"dist/{FOREIGN.package_name}", [FOREIGN]),
        ("all", "dist/all", SUPPORTED.values()),
    ],
)
def test_make_builds_for_the_processor_that_is_named(make, arch, directory, built):
    plan = make("image", f"ARCH={arch}").stdout
    assert f"image/build.py {directory}/gpuhook-image.tar" in plan
    expected = {one.name if one == NATIVE else one.package_name for one in built}
    assert set(re.findall(r"bundle/build.py (\S+)", plan)) == expected


def test_make_refuses_an_unknown_processor(make):
    result = make("bundle", "ARCH=sparc")
    assert result.returncode != 0
    [line] = result.stderr.splitlines()
    assert "no processor is named 'sparc'; ARCH is one of: amd64 x86_64 arm64 aarch64 all" in line
