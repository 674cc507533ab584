"""Images with other loaders than the plain image's, and the programs that ask those loaders."""

from tests.lab import debian
from tests.lab.base import SOURCES, sh
from tests.lab.parts import part
from tests.lab.parts.images import debian_image
from tests.lab.toolchain import compile_c

LOADERS = ("libegl1", "libgles2", "libglx0", "libvulkan1", "ocl-icd-libopencl1", "libxext6")


@part("image-loaders", needs=["probe"], sources=[SOURCES / "c/loaders.c"])
def loaders_image(directory):
    """glvnd, the Vulkan and OpenCL loaders, and the 32-bit glibc."""
    with debian_image(directory, LOADERS) as root:
        compile_c(SOURCES / "c/loaders.c", root / "usr/bin/loaders", "-ldl", "-rdynamic")
        debian.unpack(root, "bookworm", ["libc6"], "i386")


@part("image-musl")
def musl_image(directory):
    """As Alpine: musl in /lib, which is not /usr/lib, and no ld.so.cache."""
    tree, root = directory / "tree", directory / "rootfs"
    debian.unpack(tree, "bookworm", ["busybox-static", "musl"])
    for name in ("bin", "etc", "lib", "usr/bin", "usr/lib"):
        (root / name).mkdir(parents=True)
    (tree / "usr/lib/x86_64-linux-musl/libc.so").rename(root / "lib/ld-musl-x86_64.so.1")
    (tree / "usr/bin/busybox").rename(root / "bin/busybox")
    for applet in {*sh(root / "bin/busybox", "--list").split()} - {"busybox"}:
        (root / "bin" / applet).symlink_to("busybox")
    sh("tar", "-C", root, "--owner=0", "--group=0", "-cf", directory / "rootfs.tar", ".")
    sh("rm", "-r", tree, root)
