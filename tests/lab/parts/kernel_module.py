"""The stand-in kernel modules, built for the guest's kernel with the host's gcc and make."""

import shutil

from tests.lab import debian, parts
from tests.lab.base import SOURCES, SYSTEM_PATH, sh
from tests.lab.parts import part


@part("kernel-module", sources=sorted((SOURCES / "module").iterdir()), needs=["guest"])
def kernel_module(directory):
    package = f"linux-headers-{(parts.path('guest') / 'release').read_text()}"
    companions = [
        name
        for name in debian.dependencies("bookworm", package)
        if name.startswith(("linux-headers", "linux-kbuild"))
    ]
    tools = directory / "tools"
    debian.unpack(tools, "bookworm", [package, *companions])
    headers = tools / "usr/src" / package
    makefile = headers / "Makefile"
    makefile.write_text(makefile.read_text().replace(" /usr/src/", f" {tools}/usr/src/"))
    build = shutil.copytree(SOURCES / "module", directory / "build")
    # A clean environment, since the flags of an outer make would reach this one.
    make = ("make", "-C", headers, f"M={build}", "CC=gcc", "modules")
    sh(*make, env={"PATH": SYSTEM_PATH}, timeout=900)
    for module in build.glob("*.ko"):
        module.rename(directory / module.name)
    shutil.rmtree(build)
    shutil.rmtree(tools)
