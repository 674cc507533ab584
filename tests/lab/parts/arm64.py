"""An arm64 machine: its emulators, Debian's kernel and files, and the lab's own programs."""

import lzma
import re
import shutil

from hook.architecture import SUPPORTED
from tests.lab import debian, parts
from tests.lab.base import SOURCES, sh, write
from tests.lab.parts import driver, part
from tests.lab.toolchain import compile_c, conda_env

ARM64 = SUPPORTED["aarch64"]
ARCH = ARM64.package_name
SUITE = driver.SUITES["550"]
# Debian builds no kernel with larger pages.
KERNEL = "linux-image-arm64-16k"
MODULES = ("virtio_mmio", "9pnet_virtio", "9p", "overlay")
DRIVER = """
    libcuda1 libnvidia-allocator1 libnvidia-cfg1 libnvidia-ml1 libnvidia-nvvm4
    libnvidia-ptxjitcompiler1 nvidia-driver-bin nvidia-smi
"""


@part("qemu-aarch64")
def emulators(directory):
    """Only unpacked: installing the second would register it with the machine's kernel."""
    debian.unpack_programs(directory, "bookworm", ["qemu-system-arm", "qemu-user"])


@part("arm64-python")
def python(directory):
    conda_env(directory, "python=3.13", platform=ARM64.conda_platform)


@part("arm64-compiler")
def compiler(directory):
    conda_env(directory, f"gcc_{ARM64.conda_platform}=14", f"sysroot_{ARM64.conda_platform}=2.28")


def cross_compile(source, output, *flags):
    gcc = parts.path("arm64-compiler") / f"bin/{ARM64.name}-conda-linux-gnu-gcc"
    compile_c(source, output, *flags, compiler=gcc)


@part("arm64-kernel", sources=[SOURCES / "arm64-init.sh"])
def kernel(directory):
    files, tree = directory / "files", directory / "tree"
    [package] = debian.dependencies(SUITE, KERNEL, ARCH)
    debian.unpack(files, SUITE, [package, "busybox-static"], ARCH)
    [image] = files.glob("boot/vmlinuz-*")
    image.rename(directory / "kernel")
    for number, (name, code) in enumerate(_in_loading_order(files).items()):
        write(tree / f"modules/{number:02}-{name}.ko", code)
    sh("install", "-D", files / "usr/bin/busybox", tree / "bin/busybox")
    sh("install", SOURCES / "arm64-init.sh", tree / "init")
    debian.unpack(files, "bookworm", ["busybox-static"])
    pack = 'find . | "$0" cpio -o -H newc -R 0:0 >../initramfs'
    sh("sh", "-c", pack, files / "usr/bin/busybox", cwd=tree)
    shutil.rmtree(files)
    shutil.rmtree(tree)


def _in_loading_order(root):
    paths = {path.name.removesuffix(".ko.xz"): path for path in root.rglob("*.ko.xz")}
    ordered = {}

    def add(name):
        code = lzma.decompress(paths[name].read_bytes())
        for need in filter(None, re.search(rb"depends=([^\0]*)", code)[1].decode().split(",")):
            add(need)
        ordered.setdefault(name, code)

    for name in MODULES:
        add(name)
    return ordered


def _small_debian(root, packages):
    libraries = debian.needed_libraries(SUITE, packages, ARCH)
    debian.unpack(root, SUITE, sorted({"busybox-static", *packages, *libraries}), ARCH)
    shutil.rmtree(root / "usr/lib" / ARM64.triplet / "gconv")
    for name in ("bin", "sbin", "lib"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("dev", "proc", "run", "sys", "tmp", "var/lib"):
        (root / name).mkdir(parents=True, exist_ok=True)
    (root / "var/run").symlink_to("/run")
    write(root / "etc/passwd", "root:x:0:0::/root:/bin/sh\n")
    write(root / "etc/group", "root:x:0:\n")


@part("arm64-root")
def host_root(directory):
    """The guest's own files. Its first process links busybox's commands."""
    root = directory / "root"
    _small_debian(root, ["libc-bin", "dpkg", "tar", "runc"])
    # For gpuhook's deb, which depends on it.
    [libc] = debian.download(SUITE, ["libc6"], ARCH)
    fields = sh("dpkg-deb", "-f", libc, "Package", "Version", "Architecture", "Maintainer")
    write(root / "var/lib/dpkg/status", f"{fields}Description: C\nStatus: install ok installed\n")
    write(root / "var/lib/dpkg/info/libc6.list", "")


@part(
    "arm64-parts",
    sources=[SOURCES / "c/nvml.c", SOURCES / "c/probe.c", driver.__file__],
    needs=["arm64-compiler"],
)
def default_parts(directory):
    """The counterpart of each part that `Host` and `Containers` use, under that part's name."""
    flags = ["-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1"]
    cross_compile(SOURCES / "c/nvml.c", directory / "nvml/libnvidia-ml.so", *flags)
    (directory / "runc").symlink_to("/usr")
    debian.unpack(directory / "runc-rc93", "bullseye", ["runc"], ARCH)
    (directory / "runc-rc93/bin").symlink_to("usr/sbin")
    _driver(directory / "driver-550")

    root = directory / "image/rootfs"
    _small_debian(root, ["libc-bin"])
    cross_compile(SOURCES / "c/probe.c", root / "usr/bin/probe", "-ldl")
    sh("tar", "-C", root, "--owner=0", "--group=0", "-cf", root.with_suffix(".tar"), ".")
    shutil.rmtree(root)


def _driver(directory):
    root = directory / "root"
    debian.unpack(root, SUITE, DRIVER.split(), ARCH)
    [alternatives] = debian.download(SUITE, ["nvidia-alternative"], ARCH)
    for row in driver._alternatives(sh("dpkg-deb", "--info", alternatives, "postinst")):
        link, name, target = (text.replace(driver.TRIPLETS[0], ARM64.triplet) for text in row)
        if (root / target[1:]).is_symlink() or (root / target[1:]).is_file():
            driver._link(root, link, f"/etc/alternatives/{name}")
            driver._link(root, f"/etc/alternatives/{name}", target)
    (directory / "version").write_text(sh("dpkg-deb", "-f", alternatives, "Version").split("-")[0])
