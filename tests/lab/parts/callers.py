"""Programs that call nvidia-container-cli themselves."""

from tests.lab import debian
from tests.lab.parts import part
from tests.lab.toolchain import conda_env


@part("lxc", needs=["patchelf"])
def lxc(directory):
    # Apart, so that only the library's dependencies come, and not those of LXC's networking.
    debian.unpack(directory, "bookworm", ["lxc", "liblxc-common"])
    debian.unpack_programs(directory, "bookworm", ["liblxc1"])


@part("apptainer")
def apptainer(directory):
    conda_env(directory, "apptainer")
