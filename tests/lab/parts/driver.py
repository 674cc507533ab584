"""NVIDIA's userspace, as Debian installs it: a tree in root/, and the version in a file."""

import re

from tests.lab import debian
from tests.lab.base import sh
from tests.lab.parts import part

SUITES = {"535": "bookworm", "550": "trixie"}
TRIPLETS = ("x86_64-linux-gnu", "i386-linux-gnu")

BASE = """
    libcuda1 libcudadebugger1 libnvidia-allocator1 libnvidia-cfg1 libnvidia-ml1 libnvidia-nvvm4
    libnvidia-pkcs11-openssl3 libnvidia-ptxjitcompiler1 nvidia-cuda-mps nvidia-driver-bin
    nvidia-smi firmware-nvidia-gsp
"""
GRAPHICS = """
    libegl-nvidia0 libgles-nvidia1 libgles-nvidia2 libglx-nvidia0 libnvcuvid1 libnvidia-api1
    libnvidia-eglcore libnvidia-encode1 libnvidia-fbc1 libnvidia-glcore libnvidia-glvkspirv
    libnvidia-ngx1 libnvidia-opticalflow1 libnvidia-rtcore nvidia-egl-common nvidia-egl-icd
    nvidia-opencl-common nvidia-opencl-icd nvidia-vdpau-driver nvidia-vulkan-common
    nvidia-vulkan-icd xserver-xorg-video-nvidia
"""


@part("driver-535", "535", BASE)
@part("driver-550", "550", BASE)
@part("driver-535-graphics", "535", GRAPHICS)
@part("driver-550-graphics", "550", GRAPHICS + "libnvidia-gpucomp")
@part("driver-535-optix", "535", "libnvoptix1")
@part("driver-550-optix", "550", "libnvoptix1")
@part("driver-535-compat32", "535", "libcuda1", "i386")
@part("driver-550-compat32", "550", "libcuda1", "i386")
def driver(directory, branch, packages, arch="amd64"):
    root = directory / "root"
    debian.unpack(root, SUITES[branch], packages.split(), arch)
    [alternatives] = debian.download(SUITES[branch], ["nvidia-alternative"])
    for link, name, target in _alternatives(sh("dpkg-deb", "--info", alternatives, "postinst")):
        if (root / target[1:]).is_symlink() or (root / target[1:]).is_file():
            _link(root, link, f"/etc/alternatives/{name}")
            _link(root, f"/etc/alternatives/{name}", target)
    (directory / "version").write_text(sh("dpkg-deb", "-f", alternatives, "Version").split("-")[0])


def _alternatives(postinst):
    """Each link that installing would make: its path, its name and its target."""
    for link, name, target in re.findall(r"\$\(add_slave (\S+) (\S+) (\S+)\)", postinst):
        if "/man/" not in link:
            yield link, f"nvidia--{name}", target
    multiarch = re.findall(r'\$\(add_multiarch_slave /usr/lib (?:""|(\S+)) (\S+) ', postinst)
    for triplet in TRIPLETS:
        libraries = f"/usr/lib/{triplet}"
        for folder, file in multiarch:
            # That one is linked only where the CUDA headers are installed.
            if file != "libnvidia-ml.so":
                target = f"{libraries}/nvidia/current/{file}"
                yield f"{libraries}/{folder}{file}", f"nvidia--{file}-{triplet}", target
        # From here on, the second layer, which glx-alternative-nvidia adds.
        file = "libnvidia-cfg.so.1"
        yield f"{libraries}/{file}", f"glx--{file}-{triplet}", f"{libraries}/nvidia/{file}"
    for folder, file, source in (
        ("/usr/lib/xorg/modules/drivers", "nvidia_drv.so", "/usr/lib/nvidia"),
        ("/usr/lib/xorg/modules/extensions", "libglxserver_nvidia.so", "/usr/lib/nvidia"),
        ("/usr/share/X11/xorg.conf.d", "nvidia-drm-outputclass.conf", "/etc/nvidia"),
    ):
        yield f"{folder}/{file}", f"glx--{file}", f"{source}/{file}"


def _link(root, path, target):
    link = root / path[1:]
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(target)
