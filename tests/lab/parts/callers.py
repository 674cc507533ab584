"""Programs that call nvidia-container-cli themselves."""

from tests.lab import debian
from tests.lab.parts import part
from tests.lab.toolchain import conda_env


@part("lxc", needs=["patchelf"])
def lxc(directory):
    debian.unpack_programs(directory, "bookworm", ["lxc", "liblxc1", "liblxc-common"])


@part("apptainer")
def apptainer(directory):
    conda_env(directory, "apptainer")
