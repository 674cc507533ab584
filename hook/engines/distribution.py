"""What every engine that is a containerd shares, and which containerd belongs to whom."""

import os
import re

from hook import programs
from hook.engines import cri, daemons
from hook.engines.base import NO_ANSWER, Engine, Roster
from hook.engines.daemons import EngineError, Process
from hook.engines.edit import lookup

# Each of these starts a containerd of its own, and writes that one's file anew each time.
_OWNERS = {
    "docker": r"/docker/containerd/",
    "k3s": r"/rancher/k3s/",
    "rke2": r"/rancher/rke2/",
    "k0s": r"/k0s/",
    "microk8s": r"/snap/microk8s/",
}
_PARENTS = {"dockerd": "docker", "k3s-server": "k3s", "k3s-agent": "k3s"}
_TOOL_VERBS = {"config", "oci-hook", "publish"}


def containerds() -> list[Process]:
    return [one for one in daemons.processes("containerd") if not _TOOL_VERBS & {*one.args}]


def owner_of_path(path: str) -> str:
    real = f"{path} {os.path.realpath(path)}"
    return next((name for name, pattern in _OWNERS.items() if re.search(pattern, real)), "")


def owner_of(process: Process) -> str:
    """k3s blanks its containerd's arguments, and any of them may be in another directory."""
    parent = process.parent()
    name = _PARENTS.get(parent.name, parent.name) if parent else ""
    paths = [process.program, *process.flags("--config", "-config", "-c")]
    return name if name in _OWNERS else next(filter(None, map(owner_of_path, paths)), "")


def roster(process: Process, address: str) -> Roster | None:
    settings = cri.config(process, address)
    if not isinstance(runtimes := lookup(settings, ("containerd", "runtimes")), dict):
        return None
    return Roster(
        {name: binary_name(entry) for name, entry in runtimes.items()},
        str(lookup(settings, ("containerd", "defaultRuntimeName"))),
    )


def binary_name(entry: object) -> str:
    options = lookup(entry, ("options",)) or {}
    return next((str(options[key]) for key in options if key.lower() == "binaryname"), "")


class Distribution(Engine):
    """A Kubernetes distribution. Its process is its containerd, and its unit is its own."""

    supervisors: tuple[str, ...] = ()
    default_socket = ""
    runtime_request = "runtime handler"
    cdi_request = "CDI device"

    def process(self) -> Process | None:
        return next((one for one in containerds() if owner_of(one) == self.name), None)

    def is_found(self) -> bool:
        return self.process() is not None or (
            any(map(programs.find, self.programs)) and not self._runs_without_containerd()
        )

    def require_its_containerd(self) -> None:
        if self._runs_without_containerd():
            raise EngineError(
                f"{self.name} runs no containerd of its own",
                "wait until it has started, or name the engine that it uses with --engine",
            )

    def unit(self, process: Process) -> str:
        parent = process.parent()
        return parent.unit() if parent and parent.name in self.supervisors else process.unit()

    def in_force(self, process: Process) -> Roster | None:
        return roster(process, process.path_flag("--address", "-a", default=self.default_socket))

    def faults(self, process: Process) -> set[str]:
        return set() if self.in_force(process) else {NO_ANSWER}

    def _runs_without_containerd(self) -> bool:
        """As a controller does, or a node that uses Docker."""
        return not self.process() and any(
            one.unit() for one in daemons.processes(*self.supervisors)
        )
