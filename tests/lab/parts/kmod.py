"""modprobe, modinfo and depmod, as a real host has them."""

from tests.lab import debian
from tests.lab.parts import part


@part("kmod", needs=["patchelf"])
def kmod(directory):
    debian.unpack_programs(directory, "bookworm", ["kmod"])
