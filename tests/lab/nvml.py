"""The controls of the stand-in NVML in c/nvml.c."""

import itertools
import os
import re
from typing import NamedTuple

from tests.lab import system
from tests.lab.base import STATE, write

DIRECTORY = STATE / "nvml"
NOT_LOADED, TIMEOUT, GPU_IS_LOST, VERSION_MISMATCH, UNKNOWN = 9, 10, 15, 18, 999
# NVML_GPU_INSTANCE_PROFILE_* of a one-slice instance, by the ending of its name.
_PROFILES = {"": 0, "+me": 7, "+gfx": 10, "-me": 13, "+me.all": 15}
_fault_numbers = itertools.count()


class Init(NamedTuple):
    pid: int
    library_version: str
    initstate: str


class Nvml:
    """Faults strike at `call`, a prefix of NVML's function names, in the order they were set.

    Each lasts for `times` calls over all processes, or for ever, and strikes with `probability`.
    """

    def __init__(self):
        system.remove(DIRECTORY)
        write(DIRECTORY / "inits", "", 0o666)
        self._faults = []

    @property
    def inits(self):
        """Every initialisation that was tried since the host was reset."""
        rows = map(str.split, (DIRECTORY / "inits").read_text().splitlines())
        return [Init(int(pid), version, state) for pid, version, state in rows]

    def fail(self, code=UNKNOWN, **when):
        self._add("fail", code, **when)

    def crawl(self, seconds, **when):
        self._add("crawl", int(seconds * 1000), **when)

    def hang(self, **when):
        self._add("hang", 0, **when)

    def crash(self, **when):
        self._add("crash", 0, **when)

    def heal(self):
        """End every fault. A call that hangs goes on."""
        self._faults = []
        for path in DIRECTORY.glob("fault*"):
            path.unlink()

    def _add(self, kind, value, times=None, call="nvmlInit", probability=1):
        name = f"{os.getpid()}.{next(_fault_numbers)}"
        write(DIRECTORY / f"fault-{name}", "", 0o666)
        times = -1 if times is None else times
        self._faults.append(f"{name} {call} {kind} {value} {times} {probability}\n")
        write(DIRECTORY / "faults", "".join(self._faults))

    def publish(self, gpus):
        lines = []
        for gpu in gpus:
            mode = int(gpu.mig_enabled) if gpu.mig_capable else -1
            major, minor = gpu.capability
            lines.append(
                f"gpu {gpu.uuid} {gpu.minor} {gpu.bus_id} {gpu.brand} {major} {minor}"
                f" {gpu.persistent:d} {gpu.lost:d} {mode} {gpu.recovery_action}"
                f" {gpu.ecc_errors} {gpu.name}\n"
            )
            lines += [
                f"mig {mig.uuid} {mig.index} {mig.gpu_instance} {mig.compute_instance}"
                f" {_PROFILES[mig.profile.removeprefix(size)]} {gpu.name} MIG {size}\n"
                for mig in gpu.migs
                for size in re.split("[+-]", mig.profile)[:1]
            ]
            lines += [f"link {peer}\n" * count for peer, count in gpu.nvlinks.items()]
        write(DIRECTORY / "gpus", "".join(lines))
