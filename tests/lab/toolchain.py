"""conda-forge's programs, and the C compiler for the stand-ins."""

import shutil
import sys
from pathlib import Path

from tests.lab.base import CHECKOUT, LabError, sh


def conda_env(prefix, *specs, platform=None):
    """Make `prefix` a conda-forge environment; its programs are in prefix/bin."""
    flags = ["--platform", platform] if platform else []
    sh(CHECKOUT / "packaging/conda-env.sh", *flags, prefix, *specs, timeout=1800)


def compile_c(source, output, *flags, compiler=None):
    """Prefer the compiler beside Python: what it builds needs only glibc 2.28."""
    beside_python = [
        Path(prefix, "bin/x86_64-conda-linux-gnu-gcc") for prefix in (sys.prefix, sys.base_prefix)
    ]
    compiler = compiler or next(filter(None, map(shutil.which, [*beside_python, "cc"])), None)
    if not compiler:
        raise LabError("no C compiler: run the lab with the project's Python, or install gcc")
    output.parent.mkdir(parents=True, exist_ok=True)
    sh(compiler, "-O2", "-Wall", "-Wextra", "-D_GNU_SOURCE", "-o", output, source, *flags)
