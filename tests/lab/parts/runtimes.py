"""OCI runtimes. Each part has its program in bin/."""

from tests.lab import debian
from tests.lab.parts import part
from tests.lab.toolchain import conda_env

RUNTIMES = ("runc-rc93", "runc-1.1.5", "runc", "crun-1.21", "crun")


@part("runc-rc93", "bullseye", "runc")
@part("runc-1.1.5", "bookworm", "runc")
@part("crun-1.21", "trixie", "crun")
@part("crun", "sid", "crun")
def from_debian(directory, suite, package):
    debian.unpack_programs(directory, suite, [package])


@part("runc", "runc")
@part("patchelf", "patchelf")
def from_conda(directory, package):
    conda_env(directory, package)
