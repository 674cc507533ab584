"""What a container's engine or pod calls it, from its spec and the engine's files on disk."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hook import files, jsonio
from hook.errors import GpuhookError
from hook.oci import Spec

# The keys of a namespace, a pod and a container: containerd's, then CRI-O's and cri-dockerd's.
_KUBERNETES_KEYS = (
    (
        "io.kubernetes.cri.sandbox-namespace",
        "io.kubernetes.cri.sandbox-name",
        "io.kubernetes.cri.container-name",
    ),
    ("io.kubernetes.pod.namespace", "io.kubernetes.pod.name", "io.kubernetes.container.name"),
)
_DOCKER_ROOT = "/var/lib/docker"
_NOT_AS_EXPECTED = (OSError, ValueError, LookupError, TypeError, AttributeError, GpuhookError)


@dataclass(frozen=True)
class Naming:
    # namespace/pod/container under Kubernetes, and "" where only the id is known.
    name: str = ""
    # namespace/pod
    pod: str = ""
    # What else a person may call it.
    aliases: Sequence[str] = ()


def find(container_id: str, spec: Spec | None) -> Naming:
    for source in (_from_annotations, _from_docker, _from_podman):
        with suppress(*_NOT_AS_EXPECTED):
            if spec and (naming := source(container_id, spec)):
                return naming
    return Naming()


def _of_pod(labels: Mapping[str, Any]) -> Naming | None:
    for keys in _KUBERNETES_KEYS:
        if all(key in labels for key in keys):
            namespace, pod, container = (str(labels[key]) for key in keys)
            aliases = (f"{namespace}/{pod}", f"{pod}/{container}", pod)
            return Naming(f"{namespace}/{pod}/{container}", aliases[0], aliases)
    return None


def _from_annotations(_: str, spec: Spec) -> Naming | None:
    annotations = spec.get("annotations", dict)
    name = annotations.get("nerdctl/name")
    return _of_pod(annotations) or (Naming(str(name)) if name else None)


def _from_docker(container_id: str, spec: Spec) -> Naming | None:
    """The container's /etc/hostname lies beside its settings, wherever Docker's data root is."""
    own = f"/containers/{container_id}"
    parents = [os.path.dirname(source) for source, _ in spec.mounts()]
    for directory in (*(one for one in parents if one.endswith(own)), _DOCKER_ROOT + own):
        if os.path.exists(path := f"{directory}/config.v2.json"):
            settings = jsonio.loads(files.read(path))
            labels = settings.get("Config", {}).get("Labels") or {}
            return _of_pod(labels) or Naming(settings["Name"].removeprefix("/"))
    return None


def _from_podman(container_id: str, spec: Spec) -> Naming | None:
    """The bundle is in containers/storage, which has a second list for those run with --rm."""
    own = f"/{container_id}/userdata"
    places = [spec.bundle, *(os.path.dirname(source) for source, _ in spec.mounts())]
    for store in dict.fromkeys(one.removesuffix(own) for one in places if one.endswith(own)):
        for path in filter(
            os.path.exists, (f"{store}/containers.json", f"{store}/volatile-containers.json")
        ):
            for entry in jsonio.loads(files.read(path)):
                if entry["id"] == container_id:
                    return Naming(str(entry["names"][0]))
    return None
