"""Turning the simulated host into a Jetson or a WSL2 host. Their libraries are in c/platforms.c."""

import itertools
import os
from pathlib import Path
from typing import NamedTuple

from tests.lab import gpus, parts, spec, system
from tests.lab.base import STATE, sh, stamp, write
from tests.lab.ways import output

DIRECTORY = STATE / "platform"
LISTS = Path("/etc/nvidia-container-runtime/host-files-for-container.d")
ARM_LIB = "/usr/lib/aarch64-linux-gnu"
VIDEO = 44
SMI = '#!/bin/sh\necho "a stand-in"\n'


class Gpu(NamedTuple):
    uuid: str
    bus_id: str
    minor: int
    architecture: str
    name: str


ORIN = Gpu(gpus.make_uuid("GPU", "orin").removeprefix("GPU-"), "-", -1, "8.7", "Orin (nvgpu)")
THOR = Gpu(gpus.make_uuid("GPU", "thor"), "0000:01:00.0", 0, "11.0", "NVIDIA Thor")
CARD = Gpu(gpus.make_uuid("GPU", "card"), "0004:01:00.0", 1, "8.9", "NVIDIA RTX 6000 Ada")
GEFORCES = [
    Gpu(gpus.make_uuid("GPU", f"{bus}"), f"0000:0{bus}:00.0", -1, "8.9", "NVIDIA GeForce RTX 4090")
    for bus in (1, 2)
]


class Platform:
    """What it makes goes at the host's next reset."""

    def __init__(self, host):
        self.host = host
        self._minors = itertools.count()
        host.unload()
        host.uninstall()
        host.remove_nodes()
        host.cleanups.callback(sh, "/sbin/ldconfig")
        write(self._own(DIRECTORY / "inits"), "", 0o666)
        # On a real host the libraries learn these things through the nodes.
        self.volume = spec.bind(DIRECTORY, DIRECTORY, "ro")

    def _own(self, path):
        new = [one for one in (Path(path), *Path(path).parents) if not os.path.lexists(one)]
        self.host.cleanups.callback(system.remove, *new[-1:])
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        return Path(path)

    def file(self, path, content="data\n", mode=0o644):
        return write(self._own(path), content, mode)

    def library(self, path, name, text=""):
        return self.file(path, stamp(parts.path("platforms") / name, text))

    def link(self, path, target):
        self._own(path).unlink(missing_ok=True)
        Path(path).symlink_to(target)

    def node(self, path, numbers=None, mode=0o666, gid=0):
        numbers = numbers or (self.host.majors["unrelated"], next(self._minors))
        system.make_node(self._own(path), *numbers, mode)
        os.chown(path, 0, gid)

    def search(self, *directories):
        self.file("/etc/ld.so.conf.d/platform.conf", "".join(f"{one}\n" for one in directories))
        sh("/sbin/ldconfig")

    def publish(self, family, fitted):
        rows = (" ".join(map(str, gpu)) for gpu in fitted)
        self.file(DIRECTORY / "gpus", "\n".join([family, *rows, ""]))

    def set(self, sign):
        """Such as nvml-fails, cuda-hangs or dxcore-is-old."""
        return self.file(DIRECTORY / sign, "")

    @property
    def inits(self):
        return (DIRECTORY / "inits").read_text().split()


def may_open(container, path):
    """Whether a started container's cgroup allows the host's node, with or without such a node."""
    number = os.stat(path).st_rdev
    made = f"rm -f /dev/try; mknod /dev/try c {os.major(number)} {os.minor(number)}"
    return "not permitted" not in output(container, f"{made}; (: <>/dev/try) 2>&1 || true")


class Jetson(Platform):
    """JetPack 5 or 6 on an Orin, or 7 on a Thor. The libraries are x86-64's, at arm64's paths."""

    def __init__(self, host, jetpack=6, with_card=False, newline="\n"):
        super().__init__(host)
        self.release, self.cuda = {
            5: ("35.4.1", 11040),
            6: ("36.4.3", 12060),
            7: ("39.1.0", 13020),
        }[jetpack]
        self.lib = f"{ARM_LIB}/{'tegra' if jetpack == 5 else 'nvidia'}"
        self.set_release(self.release)
        self.publish(
            "openrm" if jetpack == 7 else "nvgpu",
            [THOR if jetpack == 7 else ORIN, *[CARD] * with_card],
        )
        nodes, files = self._make_nodes(jetpack, with_card), self._install(jetpack)
        lists = {"l4t": nodes + files} if jetpack == 5 else {"devices": nodes, "drivers": files}
        for name, lines in lists.items():
            self.file(LISTS / f"{name}.csv", newline.join([*lines, ""]))

    def set_release(self, release):
        major, _, revision = release.partition(".")
        line = f"# R{major} (release), REVISION: {revision}, GCID: 1, BOARD: generic, EABI: aarch64"
        self.file("/etc/nv_tegra_release", f"{line}\n# KERNEL_VARIANT: oot\n")

    def _make_nodes(self, jetpack, with_card):
        of_nvgpu = [f"nvgpu/igpu0/{name}" for name in ("power", "ctrl", "as", "channel", "tsg")]
        of_nvgpu += ["nvhost-ctrl-gpu", "nvhost-gpu", "nvhost-as-gpu"]
        shared = ["nvmap", "host1x-fence", "nvsciipc", "nvhost-ctrl-pva0", "fb0"]
        for name in (*of_nvgpu * (jetpack < 7), *shared, "dri/card0", "dri/renderD128"):
            self.node(f"/dev/{name}", mode=0o660, gid=VIDEO)
        self.node("/dev/v4l2-nvdec", (1, 3))
        self.node("/dev/nvhost-unlisted")
        self.link("/dev/dri/by-path/platform-13800000.display-card", "../card0")
        if jetpack > 5:
            # This module drives Thor's GPU, and only the display of Orin.
            self.host.gpus = gpus.make_gpus(1)
            self.host.load(dependents=["nvidia_modeset", *["nvidia_uvm"] * with_card])
            self.host.remove_nodes()
            for name, minor in ("ctl", gpus.CONTROL_MINOR), ("-modeset", gpus.MODESET_MINOR):
                self.node(f"/dev/nvidia{name}", (gpus.NVIDIA_MAJOR, minor))
            for minor in range(3 if with_card else 2 if jetpack == 7 else 1):
                self.node(f"/dev/nvidia{minor}", (gpus.NVIDIA_MAJOR, minor))
        named = [*of_nvgpu, *shared, "fb1", "v4l2-nvdec", "v4l2-nvenc", "nvidiactl"]
        named += ["nvidia-modeset", "nvidia0", *["nvidia1"] * (jetpack == 7), "dri/card*"]
        return [
            *(f"dev, /dev/{name}" for name in (*named, "dri/renderD*")),
            "dir, /dev/dri/by-path",
        ]

    def _install(self, jetpack):
        lib, cuda = self.lib, self.cuda
        files = [self.library(f"{lib}/libnvrm_gpu.so", "libnvrm_gpu.so")]
        if jetpack == 7:
            for family in ("openrm", "nvgpu"):
                home = f"/opt/nvidia/l4t-gpu-libs/{family}"
                own = cuda if family == "openrm" else cuda - 10
                files += [self.library(f"{home}/libcuda.so.1.1", "tegra-cuda", f"- {own} {family}")]
            self.link(f"{lib}/libcuda.so.1", "/opt/nvidia/l4t-gpu-libs/openrm/libcuda.so.1.1")
        else:
            files += [self.library(f"{lib}/libcuda.so.1.1", "tegra-cuda", f"- {cuda} nvgpu")]
            self.link(f"{lib}/libcuda.so.1", "libcuda.so.1.1")
        links = {
            f"{lib}/libcuda.so": "libcuda.so.1",
            f"{ARM_LIB}/libcuda.so": f"{os.path.basename(lib)}/libcuda.so",
            "/etc/vulkan/icd.d/nvidia_icd.json": f"{lib}/nvidia_icd.json",
            f"{lib}/libdangling.so": "libgone.so.1",
            f"{lib}/libloop.so": "libloop.so",
        }
        if jetpack > 5:
            family = "openrm" if jetpack == 7 else "nvgpu"
            files += [self.library(f"{lib}/libnvidia-ml.so.1", "nvml", f"540.4.0 {cuda} {family}")]
            files += [self.file("/usr/sbin/nvidia-smi", SMI, 0o755)]
            links[f"{ARM_LIB}/tegra"] = "nvidia"
        for path, target in links.items():
            self.link(path, target)
        self.file(f"{lib}/nvidia_icd.json", "{}\n")
        self.file(f"{lib}/unlisted.txt")
        self.file("/lib/firmware/tegra23x/nvdec.fw")
        self.file(f"{ARM_LIB}/tegra-egl/nvidia.json")
        for sensor in ("imx219", "imx477"):
            self.file(f"/var/nvidia/nvcam/settings/{sensor}.nito")
        self.search(lib)
        return [
            *(f"lib, {path}" for path in files),
            *(f"sym, {path}" for path in links),
            "lib, //lib/firmware/tegra23x/nvdec.fw",
            "lib, /var/nvidia/nvcam/settings/*.nito",
            f"lib, {lib}/libnotinstalled.so",
            f"dir, {ARM_LIB}/tegra-egl",
            "dir, /usr/src/tensorrt",
        ]


class Wsl(Platform):
    STORES = "/usr/lib/wsl/drivers"

    def __init__(self, host, count=1):
        super().__init__(host)
        self.node("/dev/dxg")
        self.publish("windows", GEFORCES[:count])
        self.library("/usr/lib/wsl/lib/libdxcore.so", "dxcore")
        self.library("/usr/lib/wsl/lib/libcuda.so.1", "loader")
        self.file(f"{self.STORES}/iigd_dch.inf_amd64_11aa/libigd12umd64.so")
        self.search("/usr/lib/wsl/lib")
        # Stores of earlier drivers remain, and sort before and after the present one.
        self.install("551.23", 12040, "0ld")
        self.install("552.44", 12040, "fff")
        self.install("560.94", 12060, "7c3")

    def install(self, version, cuda, digest, compute_only=False):
        """Windows takes up this driver. Nothing in Linux is told."""
        self.store, self.cuda = f"{self.STORES}/nv_dispi.inf_amd64_{digest}", cuda
        self.library(f"{self.store}/libcuda.so.1.1", "wsl-cuda", f"{version} {cuda} windows")
        self.library(f"{self.store}/libcuda_loader.so", "loader")
        self.library(f"{self.store}/libnvidia-ml.so.1", "nvml", f"{version} {cuda} windows")
        self.file(f"{self.store}/nvidia-smi", SMI, 0o755)
        for name in ("nvcubins.bin", "nvoptix.dll", "nvlddmkm.sys"):
            self.file(f"{self.store}/{name}")
        self.set_adapters(
            f"2600 0 {self.STORES}/nv_dispi.inf_amd64_0ld",
            f"3100 0 {self.STORES}/iigd_dch.inf_amd64_11aa",
            f"3100 {compute_only:d} {self.store}",
        )

    def set_adapters(self, *rows):
        """Each has its WDDM version, whether it only computes, and its store."""
        self.file(DIRECTORY / "adapters", "\n".join(rows))
