"""The bundle stands alone, and the wheel and a git install do the main job too."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from tests.lab import parts
from tests.lab.base import BUNDLE, CHECKOUT, checked, run, sh, write

pytestmark = pytest.mark.labs("v2")
GLIBC = {"libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1"}


def assert_main_job(containers, hook, shim):
    for options in ({"via": "hook", "program": hook}, {"via": "shim", "program": shim}):
        report = containers.report(gpus="1", **options)
        assert report.present_minors == report.allowed_minors == {4}
        assert report.cuda_version == 12040


def assert_needs_only_glibc_2_28(bundle):
    files = [path for path in bundle.rglob("*") if path.is_file()]
    programs = [path for path in files if path.read_bytes()[:4] == b"\x7fELF"]
    assert len(programs) > 20
    for path in programs:
        with path.open("rb") as file:
            elf = ELFFile(file)
            tags = list(elf.get_section_by_name(".dynamic").iter_tags())
            needs = elf.get_section_by_name(".gnu.version_r")
            versions = [
                one.name for _, more in (needs.iter_versions() if needs else ()) for one in more
            ]
        minors = [
            int(found[1]) for name in versions if (found := re.match(r"GLIBC_2\.(\d+)", name))
        ]
        assert max(minors, default=0) <= 28, path
        for tag in tags:
            if hasattr(tag, "needed") and not tag.needed.startswith("ld-linux"):
                assert tag.needed in GLIBC or (bundle / "_internal" / tag.needed).exists(), path
            search = getattr(tag, "rpath", None) or getattr(tag, "runpath", "$ORIGIN")
            assert all(entry.startswith("$ORIGIN") for entry in search.split(":")), path


def size(bundle):
    return sum(path.lstat().st_size for path in bundle.rglob("*") if not path.is_dir())


def test_it_needs_only_glibc_2_28():
    assert_needs_only_glibc_2_28(BUNDLE)


def test_it_is_under_55_mb():
    assert size(BUNDLE) < 55e6


@pytest.mark.parts("glibc-2.28")
def test_it_runs_on_glibc_2_28_with_no_python(host):
    root = host.scratch / "old"
    shutil.copytree(parts.path("glibc-2.28") / "lib64", root / "lib64", symlinks=True)
    shutil.copytree(BUNDLE, root / "opt/gpuhook", symlinks=True)
    (root / "proc").mkdir()
    sh("mount", "-t", "proc", "proc", root / "proc")
    assert "version 2.28" in sh("chroot", root, "/lib64/libc.so.6")
    # The help imports every command.
    assert "explain" in sh("chroot", root, "/opt/gpuhook/bin/gpuhook", "--help")
    assert (
        "there is no NVIDIA driver"
        in run("chroot", root, "/opt/gpuhook/bin/gpuhook", "info").stderr
    )


def test_it_works_when_moved_and_through_links(host, containers):
    moved = shutil.copytree(BUNDLE, host.scratch / "a place/é", symlinks=True)
    hook, shim = host.scratch / "some-hook", host.scratch / "some-runtime"
    (host.scratch / "step").symlink_to(moved / "compat/nvidia-container-runtime-hook")
    hook.symlink_to("step")
    shim.symlink_to(moved / "compat/nvidia-container-runtime")
    assert_main_job(containers, hook, shim)


def test_the_environment_and_directory_cannot_add_code(host, gpuhook):
    for name in ("click", "sitecustomize", "encodings", "hook"):
        write(host.scratch / f"{name}.py", "raise SystemExit('planted')")
    env = dict.fromkeys(("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE"), str(host.scratch))
    result = checked(gpuhook("info", "--json", env=env, cwd=host.scratch))
    assert len(json.loads(result.stdout)["gpus"]) == 8


@pytest.mark.parts("wheelhouse")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_installs(host, containers, source):
    project, venv = host.scratch / "project", host.scratch / "venv"
    products = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info", "__pycache__")
    shutil.copytree(CHECKOUT, project, ignore=products)
    identity = ("-c", "user.name=lab", "-c", "user.email=lab@localhost")
    for command in (("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "A copy")):
        sh("git", *command, cwd=project)

    compiler = Path(sys.executable).with_name("x86_64-conda-linux-gnu-gcc")
    env = {
        "PATH": os.environ["PATH"],
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(parts.path("wheelhouse")),
        "CC": str(compiler),
        "LDSHARED": f"{compiler} -shared",
    }
    sh(sys.executable, "-m", "venv", "--without-pip", venv)
    wanted = f"git+file://{project}"
    if source == "wheel":
        sh(sys.executable, "-m", "build", "--no-isolation", "-o", host.scratch, project, env=env)
        (wanted,) = host.scratch.glob("gpuhook-*.whl")
    sh(sys.executable, "-m", "pip", "--python", venv, "install", "--no-compile", wanted, env=env)
    shutil.rmtree(project)
    assert_main_job(containers, venv / "bin/gpuhook", venv / "bin/gpuhook-runtime")
    assert host.gpus[7].uuid in sh(venv / "bin/gpuhook", "info", cwd="/")


def test_the_demo_on_a_host_with_gpus_leaves_it_as_it_was(host):
    """From inside the lab, the simulated driver passes for a real one."""
    output = sh(sys.executable, "-m", "tests.demo", cwd=CHECKOUT)
    assert output.startswith("Using this host's NVIDIA driver")
    assert "It kept GPU 1 through an update,\nand was given GPU 0 while it ran" in output
    assert not any(map(os.path.exists, ("/run/gpuhook", "/var/lib/gpuhook")))
