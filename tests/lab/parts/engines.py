"""Container engines, old and new, and rpm. Each part has its programs in bin/."""

from tests.lab import debian
from tests.lab.parts import part
from tests.lab.toolchain import conda_env


@part("containerd-1.6", "bookworm", ["containerd"], needs=["patchelf"])
@part("containerd", "sid", ["containerd"], needs=["patchelf"])
@part("docker-20.10", "bookworm", ["docker.io"], needs=["patchelf"])
@part("docker", "sid", ["docker.io", "docker-cli"], needs=["patchelf"])
@part(
    "podman-4.3",
    "bookworm",
    ["podman", "conmon", "golang-github-containers-common"],
    needs=["patchelf"],
)
def from_debian(directory, suite, packages):
    debian.unpack_programs(directory, suite, packages)


@part("podman")
def new_podman(directory):
    conda_env(directory, "podman")


@part("rpm")
def rpm(directory):
    conda_env(directory, "rpm-tools")
