"""What on this node may yet run a bundle of ours: its processes, and its containers' records."""

import glob
import itertools
import os
from collections.abc import Iterator

from hook import files
from hook.linux import processes

# A container's hooks, and the program that containerd's shim calls until the container is gone.
_RECORDS = ("config.json", "options.json", "runtime")


def programs() -> Iterator[str]:
    for pid in processes.pids():
        yield _link(f"/proc/{pid}/exe")


def container_records() -> Iterator[str]:
    """Found through the containers' monitors, and so wherever an engine keeps its state."""
    bundles: set[str] = set()
    for pid in processes.pids():
        name = files.read_text(f"/proc/{pid}/comm").strip()
        if name == "containerd-shim" and (sandbox := _link(f"/proc/{pid}/cwd")):
            # One shim serves a whole pod, from the directory of its sandbox.
            bundles.update(glob.glob(f"{glob.escape(os.path.dirname(sandbox))}/*"))
        elif name == "conmon":
            words = files.read_text(f"/proc/{pid}/cmdline").split("\0")
            yield "\n".join(words)
            pairs = itertools.pairwise(words)
            bundles.update(value for flag, value in pairs if flag in ("-b", "--bundle"))
    for bundle in bundles:
        for record in _RECORDS:
            yield files.read_text(f"{bundle}/{record}")


def _link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""
