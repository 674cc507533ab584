"""The libraries of a simulated Jetson and of a simulated WSL2 host."""

from tests.lab.base import SOURCES
from tests.lab.parts import part
from tests.lab.toolchain import compile_c

SOURCE = SOURCES / "c/platforms.c"


@part("platforms", sources=[SOURCE])
def platforms(directory):
    def library(name, kind, soname, *flags):
        linking = ["-shared", "-fPIC", f"-Wl,-soname,{soname}", "-Wl,--no-as-needed", "-ldl"]
        compile_c(SOURCE, directory / name, f"-D{kind}", *linking, *flags)

    library("libnvrm_gpu.so", "RESOURCE_MANAGER", "libnvrm_gpu.so")
    library("tegra-cuda", "CUDA", "libcuda.so.1", directory / "libnvrm_gpu.so")
    library("compat-cuda", "CUDA", "libcuda.so.1", "-DCOMPAT")
    library("wsl-cuda", "CUDA", "libcuda.so.1")
    library("nvml", "NVML", "libnvidia-ml.so.1")
    library("dxcore", "DXCORE", "libdxcore.so")
    library("loader", "LOADER", "libcuda.so.1")
