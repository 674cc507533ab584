"""The running containers, from what runc and crun keep of them and from our notes on cgroups."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cgroups
from hook import files, jsonio
from hook.apply import access
from hook.errors import GpuhookError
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
            try:
                container = _from_runtime(directory.rstrip("/"), top)
            except (OSError, ValueError, LookupError, TypeError, AttributeError):
                continue  # Being created or deleted, or not a container.
            if container:
                found.setdefault(container.cgroup.path, container)
    for container in _noted(top):
        found.setdefault(container.cgroup.path, container)
    return list(found.values())


def start_time(pid: int) -> int | None:
    """With the pid, it tells one process from all others. None for one that has ended."""
    fields = files.read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return int(fields[19]) if len(fields) > 19 and fields[0] not in "ZX" else None


def _from_runtime(directory: str, top: cgroups.Cgroup) -> Container | None:
    """The cgroup is the runtime's word too: a container may move its processes below it."""
    state: Any
    if os.path.exists(f"{directory}/state.json"):
        state = jsonio.loads(files.read(f"{directory}/state.json"))
        pid, started = state["init_process_pid"], state["init_process_start"]
        # runc adds this label last. An earlier one would be an annotation, which a pod can set.
        bundles = [label for label in state["config"]["labels"] if label.startswith("bundle=")]
        bundle = bundles[-1].removeprefix("bundle=")
        path = state["cgroup_paths"]["devices" if top.version == 1 else ""]
    else:
        state = jsonio.loads(files.read(f"{directory}/status"))
        pid, started, bundle = state["pid"], state["process-start-time"], state["bundle"]
        path = f"{top.mount}/{state['cgroup-path'].strip('/')}"
    if start_time(pid) != started or not os.path.isdir(path) or os.path.samefile(path, top.mount):
        return None
    try:
        spec = Spec.load(bundle)
        subgroup = access.subgroup(spec)
    except GpuhookError:
        spec, subgroup = None, access.subgroup(None)
    return Container(os.path.basename(directory), pid, top.at(path, subgroup), spec)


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
