"""Each way of giving a container a GPU, behind one fixture. See `ways` and `gpu`."""

import errno
import functools
import json
from pathlib import Path

import pytest
import yaml

from tests.lab import parts, spec, system
from tests.lab.base import checked, write
from tests.lab.containers import Containers, gpuhook

DRIVER_DIR = "/usr/lib/gpuhook-driver"
LIB = "/usr/lib/x86_64-linux-gnu"
EVERY_CAPABILITY = {"NVIDIA_DRIVER_CAPABILITIES": "all"}
PUBLISHED = Path("/var/run/cdi/nvidia.yaml")
_MS_REMOUNT = 32


def ways(*names, slow_on_old_kernel=True):
    """Run a test by the hook and the shim, or by `names`: here, and as on Linux 4.18."""
    names = names or ("hook", "shim")
    old = [pytest.mark.parts("old-kernel"), *[pytest.mark.slow] * slow_on_old_kernel]
    cases = [*names, *(pytest.param(f"{name}-4.18", marks=old) for name in names)]
    return pytest.mark.parametrize("gpu", cases, indirect=True)


both_ways = ways()
every_way = ways("hook", "shim", "cdi")


class GpuContainers(Containers):
    """Containers that ask for GPU 0, unless told otherwise, in one way."""

    def __init__(self, host, way):
        super().__init__(host)
        self.via, _, self.old_kernel = way.partition("-")

    def make(self, gpus="0", **options):
        if self.via == "cdi":
            container = super().make(via="none", **options)
            cdi = checked(gpuhook("cdi", "generate", "--format=json")).stdout
            add_cdi_devices(container.spec, json.loads(cdi), gpus.split(","))
        else:
            container = super().make(gpus=gpus, via=self.via, **options)
        if self.old_kernel:
            wrapper = parts.path("old-kernel") / "old-kernel"
            container.command = [wrapper, errno.ENOSYS, *container.command]
        return container


@pytest.fixture(name="gpu")
def gpu_fixture(host, request):
    return GpuContainers(host, request.param)


def add_cdi_devices(document, cdi, names):
    """What an engine does with a CDI spec."""
    devices = {device["name"]: device["containerEdits"] for device in cdi["devices"]}
    user = document["process"]["user"]
    for edits in (cdi["containerEdits"], *(devices[name] for name in names)):
        document["process"]["env"] += edits.get("env", [])
        for node in edits["deviceNodes"]:
            owner = {"uid": user["uid"], "gid": node.get("gid", user["gid"])}
            document["linux"]["devices"].append(spec.device(node["path"]) | owner)
            document["linux"]["resources"]["devices"].append(spec.allow(node["path"]))
        for hook in edits.get("hooks", []):
            entry = {key: hook[key] for key in ("path", "args", "env")}
            document.setdefault("hooks", {}).setdefault(hook["hookName"], []).append(entry)


def inside(container, path):
    return container.rootfs / str(path).lstrip("/")


def put(container, path, content, mode=0o644):
    return write(inside(container, path), content, mode)


def link(container, path, target):
    place = inside(container, path)
    place.parent.mkdir(parents=True, exist_ok=True)
    system.remove(place)
    place.symlink_to(target)


def make_read_only(container):
    system.mount("", container.rootfs, flags=_MS_REMOUNT | system.MS_RDONLY)


def output(container, script):
    """What a shell script prints in a container, started or not. It must succeed."""
    launch = container.exec if container._created else container.run
    return checked(launch("sh", "-ec", script)).stdout


def loaded(container, name):
    """The file that a started container's loader opens for `name`, or None."""
    return json.loads(container.exec("probe", "dlopen", name).stdout).get("file")


def refusal(container):
    """The error of a start that must fail."""
    result = container.run("true")
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    assert "internal error" not in result.stderr
    return result.stderr


def warnings():
    path = Path("/run/gpuhook/events.jsonl")
    events = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return [event["msg"] for event in events if event["level"] == "warning"]


@functools.cache
def _parsed(text):
    return yaml.safe_load(text)


def make_by(containers, via, gpus=None, **options):
    """A container for any way in. CDI goes by the spec that `gpuhook refresh` has published."""
    if via != "cdi":
        return containers.make(via=via, gpus=gpus, **options)
    container = containers.make(via="none", **options)
    add_cdi_devices(container.spec, _parsed(PUBLISHED.read_text()), gpus.split(","))
    return container
