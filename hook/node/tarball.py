"""An unpacked tarball runs from a copy, as on a node, so that the next can be unpacked over it."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

from hook import programs
from hook.engines import disk, own
from hook.errors import InputError
from hook.node import usage
from hook.node.bundles import PARTS, Bundles, digest

# Set for a program that runs from the copy that it is meant to.
SETTLED_VARIABLE = "GPUHOOK_SETTLED"


def continue_from_a_copy() -> None:
    """Make what is unpacked the current bundle, and run this command again from there."""
    home = own.tarball_directory()
    if os.environ.pop(SETTLED_VARIABLE, "") or not home or not disk.is_writable(home):
        return
    if Path(sys.prefix).parent != Path(home):
        if is_pending():
            os.execv(f"{home}/bin/gpuhook", ["gpuhook", *sys.argv[1:]])
        return
    program = _switch(home) / "bin/gpuhook"
    os.execve(program, ["gpuhook", *sys.argv[1:]], {**os.environ, SETTLED_VARIABLE: "1"})


def ensure_a_copy() -> None:
    """For a command that writes the shim's path, and is no upgrade."""
    home = own.tarball_directory()
    if home and own.program() != programs.own() and not os.path.islink(f"{home}/current"):
        _switch(home)


def is_pending() -> bool:
    """Whether what is unpacked differs from the bundle in use."""
    home = own.tarball_directory()
    if not home or not os.path.islink(f"{home}/current"):
        return False
    return digest(Path(home), PARTS) != digest(Path(home, "current"))


def prune() -> list[str]:
    home = own.tarball_directory()
    if not home or not os.path.islink(f"{home}/current"):
        return []
    bundles = Bundles(home)
    with bundles.lock():
        return bundles.prune(itertools.chain(usage.programs(), usage.container_records()))


def _switch(home: str) -> Path:
    bundles = Bundles(home)
    try:
        with bundles.lock():
            copy = bundles.add(Path(home), PARTS)
            # tar may have been stopped half way, or may still be at work.
            trial = [copy / "bin" / own.SHIM, copy / "compat" / own.NVIDIAS_SHIM]
            ran = subprocess.run([copy / "bin/gpuhook", "--help"], capture_output=True, check=False)
            if ran.returncode or not all(map(Path.exists, trial)):
                raise InputError(f"the files in {home} are incomplete", "unpack the tarball again")
            bundles.switch_to(copy)
    except OSError as error:
        raise InputError(
            f"cannot copy gpuhook to {bundles.shelf} ({error.strerror})",
            "make room there, or unpack the tarball somewhere else",
        ) from None
    return copy
