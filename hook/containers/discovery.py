"""The running containers, from what runc and crun keep of them and from our notes on cgroups."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cgroups
from hook import files, jsonio, oci
from hook.apply import access
from hook.errors import GpuhookError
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
_KUBERNETES_NAMES = (
    (
        "io.kubernetes.cri.sandbox-namespace",
        "io.kubernetes.cri.sandbox-name",
        "io.kubernetes.cri.container-name",
    ),
    ("io.kubernetes.pod.namespace", "io.kubernetes.pod.name", "io.kubernetes.container.name"),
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

    @property
    def name(self) -> str:
        """namespace/pod/container under Kubernetes, and otherwise ""."""
        annotations = self.spec.document.get("annotations") if self.spec else None
        for keys in _KUBERNETES_NAMES if isinstance(annotations, dict) else ():
            if annotations and all(key in annotations for key in keys):
                return "/".join(str(annotations[key]) for key in keys)
        return ""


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
    return Container(name, pid, cgroup, spec, devices, rules), state["init_process_start"]


def _read_crun(directory: str, top: cgroups.Cgroup) -> tuple[Container, int]:
    state = jsonio.loads(files.read(f"{directory}/status"))
    path = f"{directory}/config.json"
    spec = Spec(oci.read_spec(path), state["bundle"], path)
    cgroup = top.at(f"{top.mount}/{state['cgroup-path'].strip('/')}", access.subgroup(spec))
    devices, rules = spec.items("linux.devices", dict), spec.items("linux.resources.devices", dict)
    name = os.path.basename(directory)
    return Container(name, state["pid"], cgroup, spec, devices, rules), state["process-start-time"]


def _noted(top: cgroups.Cgroup) -> Iterator[Container]:
    """Those of any other runtime or state directory, if the hook granted them something."""
    for path, _, _ in os.walk(top.mount):
        cgroup = top.at(path)
        if access.noted(cgroup) and (pid := _first_process(path)):
            yield Container(cgroup.unit or os.path.basename(path), pid, cgroup)


def _first_process(cgroup: str) -> int:
    for path, _, _ in os.walk(cgroup):
        for pid in map(int, files.read_text(f"{path}/cgroup.procs").split()):
            return pid
    return 0
