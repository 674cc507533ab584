"""What the tests of the bundle and the wheel need, and the benchmark."""

import shutil
import sys
import tomllib
from pathlib import Path

from tests.lab import debian
from tests.lab.base import CHECKOUT, sh
from tests.lab.parts import part


@part("glibc-2.28")
def old_glibc(directory):
    """RHEL 8's, from the compiler's sysroot."""
    (sysroot,) = Path(sys.base_prefix).glob("x86_64-*/sysroot")
    (directory / "lib64").mkdir()
    for name in ("ld-linux-x86-64", "libc", "libm", "libdl", "libpthread", "librt", "libutil"):
        for path in (sysroot / "lib64").glob(f"{name}.so.[0-9]"):
            shutil.copy(path, directory / "lib64")


@part("wheelhouse", sources=[CHECKOUT / "pyproject.toml"])
def wheelhouse(directory):
    """Every package that installing gpuhook with pip downloads."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    needs = project["project"]["dependencies"] + project["build-system"]["requires"]
    sh(sys.executable, "-m", "pip", "download", "--quiet", "--dest", directory, *needs)


@part("time")
def gnu_time(directory):
    """busybox's reports four times the real peak."""
    debian.unpack(directory, "bookworm", ["time"])
