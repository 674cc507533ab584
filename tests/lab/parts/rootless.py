"""What an engine needs to run without root."""

from tests.lab import debian
from tests.lab.parts import part


@part("rootless", needs=["patchelf"])
def rootless(directory):
    debian.unpack(directory, "bookworm", ["libsubid4"])
    debian.unpack_programs(directory, "bookworm", ["rootlesskit", "uidmap"])
