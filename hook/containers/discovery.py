"""The running containers, from what runc and crun keep of them and from our notes on cgroups."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cgroups
from hook import files, jsonio, oci
from hook.apply import access, grant
from hook.containers import names
from hook.errors import GpuhookError, InputError, quote
from hook.linux.processes import start_time
from hook.oci import Spec

# Only these are believed. A container can write to other places under /run, through a volume.
RUNTIME_ROOTS = (
    "/run/runc",
    "/run/crun",
    "/run/containerd/runc/*",
    "/run/docker/runtime-*/*",
    "/run/snap.docker/runtime-*/*",
)


@dataclass(frozen=True)
class Container:
    id: str
    pid: int
    cgroup: cgroups.Cgroup
    # None for one that is known only by its cgroup.
    spec: Spec | None = None
    # The nodes and rules that it was created with, as a spec has them. The bundle may have been
    # used again since, so they come from the runtime's state.
    devices: Sequence[dict[str, Any]] = ()
    rules: Sequence[dict[str, Any]] = ()
    # Its root, as the runtime saw the path.
    rootfs: str = ""

    @cached_property
    def naming(self) -> names.Naming:
        return names.find(self.id, self.spec)

    @property
    def name(self) -> str:
        return self.naming.name

    @property
    def title(self) -> str:
        return f"{self.id} ({self.name})" if self.name else self.id

    def is_in_a_pod(self) -> bool:
        return bool(self.naming.pod) or "/kubepods" in self.cgroup.path

    def pids(self) -> list[int]:
        return [*_processes(self.cgroup.path)]

    def is_running(self) -> bool:
        return os.path.isdir(self.cgroup.path) and start_time(self.pid) is not None


def running(extra_roots: Sequence[str] = ()) -> list[Container]:
    top = cgroups.hierarchy()
    found: dict[str, Container] = {}
    for pattern in (*RUNTIME_ROOTS, *map(glob.escape, extra_roots)):
        for directory in sorted(glob.glob(f"{pattern}/*/")):
            if container := from_state(directory.rstrip("/"), top):
                found.setdefault(container.cgroup.path, container)
    for container in _noted(top):
        found.setdefault(container.cgroup.path, container)
    return list(found.values())


def matching(
    wanted: str, containers: Sequence[Container], kind: str = "", is_whole: bool = False
) -> list[Container]:
    """Those with this id, or else this name or pod, or else the one whose id begins so."""
    found = (
        [one for one in containers if one.id == wanted]
        or [one for one in containers if wanted and one.name == wanted]
        or [one for one in containers if wanted in one.naming.aliases]
    )
    begun = [one for one in containers if wanted and not is_whole and one.id.startswith(wanted)]
    if not found and len(begun) != 1:
        count = "several" if begun else "no"
        raise InputError(
            f"{quote(wanted)} matches {count} running {kind}containers",
            f"see `gpuhook ps{'' if kind else ' --all'}`",
        )
    return found or begun


def find(wanted: str, extra_roots: Sequence[str] = ()) -> Container:
    """The one running container that a name or an id stands for."""
    first, *others = matching(wanted, running(extra_roots))
    if others:
        titles = ", ".join(quote(one.title) for one in (first, *others[:2]))
        raise InputError(f"{quote(wanted)} matches several containers: {titles}", "give its id")
    return first


def from_state(directory: str, top: cgroups.Cgroup) -> Container | None:
    """None unless `directory` is the state of a running container."""
    try:
        read = _read_runc if os.path.exists(f"{directory}/state.json") else _read_crun
        container, started = read(directory, top)
        path = container.cgroup.path
        is_running = start_time(container.pid) == started and not os.path.samefile(path, top.mount)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, GpuhookError):
        return None  # Being created or deleted, or not a container.
    return container if is_running else None


def _read_runc(directory: str, top: cgroups.Cgroup) -> tuple[Container, int]:
    state = jsonio.loads(files.read(f"{directory}/state.json"))
    created = state["config"]
    # runc adds this label last. An earlier one would be an annotation, which a pod can set.
    bundle = [label for label in created["labels"] if label.startswith("bundle=")][-1]
    try:
        spec = Spec.load(bundle.removeprefix("bundle="))
    except GpuhookError:
        spec = None

    def as_in_spec(entries: Any) -> list[dict[str, Any]]:
        return [
            {**entry, "type": chr(entry["type"]), "access": entry["permissions"]}
            for entry in entries or ()
        ]

    # The cgroup is the runtime's word too: a container may move its processes below it.
    cgroup = top.at(state["cgroup_paths"]["devices" if top.version == 1 else ""], "")
    devices, rules = as_in_spec(created["devices"]), as_in_spec(created["cgroups"].get("devices"))
    name, pid = os.path.basename(directory), state["init_process_pid"]
    container = Container(name, pid, cgroup, spec, devices, rules, created["rootfs"])
    return container, state["init_process_start"]


def _read_crun(directory: str, top: cgroups.Cgroup) -> tuple[Container, int]:
    state = jsonio.loads(files.read(f"{directory}/status"))
    path = f"{directory}/config.json"
    spec = Spec(oci.read_spec(path), state["bundle"], path)
    cgroup = top.at(f"{top.mount}/{state['cgroup-path'].strip('/')}", access.subgroup(spec))
    devices, rules = spec.items("linux.devices", dict), spec.items("linux.resources.devices", dict)
    name = os.path.basename(directory)
    rootfs = os.path.join(state["bundle"], state["rootfs"])
    container = Container(name, state["pid"], cgroup, spec, devices, rules, rootfs)
    return container, state["process-start-time"]


def _noted(top: cgroups.Cgroup) -> Iterator[Container]:
    """Those of any other runtime or state directory, if the hook granted them something."""
    for path, _, _ in os.walk(top.mount):
        cgroup = top.at(path)
        if grant.read(path) and (pid := next(_processes(path), 0)):
            yield Container(cgroup.unit or os.path.basename(path), pid, cgroup)


def _processes(cgroup: str) -> Iterator[int]:
    for path, _, _ in os.walk(cgroup):
        yield from filter(None, map(int, files.read_text(f"{path}/cgroup.procs").split()))
