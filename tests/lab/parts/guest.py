"""The virtual machine's kernel and initramfs."""

import re
import shutil

from tests.lab import debian
from tests.lab.base import SOURCES, sh
from tests.lab.parts import part

# Those that vm-init.sh loads.
EARLY_MODULES = r"/(virtio_pci|9pnet_virtio|9p|overlay|veth)\.ko:"


@part("guest", sources=[SOURCES / "vm-init.sh"])
def guest(directory):
    [package] = debian.dependencies("bookworm", "linux-image-amd64")
    release = package.removeprefix("linux-image-")
    kernel, tree = directory / "kernel", directory / "tree"
    debian.unpack(kernel, "bookworm", [package, "busybox-static"])
    (kernel / "lib").symlink_to("usr/lib")
    busybox = shutil.copy(kernel / "usr/bin/busybox", directory)
    sh(busybox, "depmod", "-b", kernel, release)

    modules = f"lib/modules/{release}"
    files = {"modules.dep"}
    for line in (kernel / modules / "modules.dep").read_text().splitlines():
        if re.search(EARLY_MODULES, line):
            files.update(line.replace(":", "").split())
    for file in files:
        sh("install", "-D", kernel / modules / file, tree / modules / file)
    sh("install", "-D", busybox, tree / "bin/busybox")
    sh("install", SOURCES / "vm-init.sh", tree / "init")
    pack = 'find . | "$0" cpio -o -H newc -R 0:0 >../initramfs'
    sh("sh", "-c", pack, busybox, cwd=tree)
    shutil.rmtree(tree)
    (directory / "release").write_text(release)
