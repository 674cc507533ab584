"""Container images. An image is any part that holds a rootfs.tar."""

import contextlib
import shutil

from tests.lab import debian, parts
from tests.lab.base import sh, write
from tests.lab.parts import part
from tests.lab.toolchain import compile_c


@contextlib.contextmanager
def debian_image(directory, packages=()):
    """Yield the root of a small Debian to add to, then run its ldconfig and pack it.

    `packages` come with the libraries that they need. The part must have `needs=["probe"]`.
    """
    root = directory / "rootfs"
    libraries = debian.needed_libraries("bookworm", packages) if packages else []
    base = {"base-files", "busybox-static", "libc-bin", "libc6", "libgcc-s1"}
    debian.unpack(root, "bookworm", sorted({*base, *packages, *libraries}))
    shutil.rmtree(root / debian.LIBRARIES / "gconv")
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for applet in sh(root / "usr/bin/busybox", "--list").split():
        if not (root / "usr/bin" / applet).exists(follow_symlinks=False):
            (root / "usr/bin" / applet).symlink_to("busybox")
    shutil.copy(parts.path("probe") / "probe", root / "usr/bin")
    write(root / "etc/passwd", "root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/tmp:/bin/sh\n")
    write(root / "etc/group", "root:x:0:\nvideo:x:44:\nuser:x:1000:\n")
    yield root
    sh(root / "usr/sbin/ldconfig", "-r", root)
    sh("tar", "-C", root, "--owner=0", "--group=0", "-cf", directory / "rootfs.tar", ".")
    shutil.rmtree(root)


@part("image", 0, needs=["probe"])
@part("image-400", 400, needs=["probe"])
@part("image-4000", 4000, needs=["probe"])
def image(directory, library_count):
    with debian_image(directory) as root:
        if library_count:
            _add_libraries(directory, root / debian.LIBRARIES, library_count)


def _add_libraries(scratch, libraries, count):
    source = write(scratch / "filler.c", "int filler(void) { return 1; }\n")
    flags = ["-shared", "-fPIC", "-nostdlib", "-s", "-Wl,-soname,libfiller0000.so.1"]
    compile_c(source, scratch / "filler.so", *flags)
    template = (scratch / "filler.so").read_bytes()
    for number in range(count):
        name = f"libfiller{number:04}.so.1"
        (libraries / f"{name}.0").write_bytes(
            template.replace(b"libfiller0000.so.1", name.encode())
        )
