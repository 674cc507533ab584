"""The lab's own C programs."""

from tests.lab.base import SOURCES
from tests.lab.parts import part
from tests.lab.toolchain import compile_c


@part("nvml", sources=[SOURCES / "c/nvml.c"])
def nvml(directory):
    flags = ["-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1"]
    compile_c(SOURCES / "c/nvml.c", directory / "libnvidia-ml.so", *flags)


@part("probe", sources=[SOURCES / "c/probe.c"])
def probe(directory):
    compile_c(SOURCES / "c/probe.c", directory / "probe", "-ldl")
