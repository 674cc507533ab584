"""What `explain` says of a bundle is what its container gets."""

import json
import os
from pathlib import Path

import pytest

from tests.lab.base import checked
from tests.lab.spec import bind
from tests.lab.ways import (
    LIB,
    every_way,
    gpu_fixture,  # noqa: F401
    make_read_only,
    put,
    ways,
)

pytestmark = pytest.mark.labs("v2")


def shown_in_procfs(container):
    """The lab's driver has no files in a container's procfs, but for those that gpuhook mounts."""
    driver = Path(f"/proc/{container.pid}/root/proc/driver/nvidia")
    return [str(path.relative_to(driver)) for path in driver.glob("gpus/*")]


def explained(gpuhook, container, *flags):
    return json.loads(checked(gpuhook("explain", "--json", *flags, container.write_spec())).stdout)


@pytest.mark.parametrize("flags", [[], ["--shim"]])
def test_it_changes_nothing(host, containers, gpuhook, flags):
    container = containers.make(gpus="2")
    host.write_config("[gpuhook]\nwait-seconds = 5")
    host.remove_nodes()
    assert "c 195:5 rw" in checked(gpuhook("explain", *flags, container.write_spec())).stdout
    assert not any(map(os.path.exists, ["/var/lib/gpuhook", "/run/gpuhook", "/dev/nvidiactl"]))
    assert not list(container.upper.iterdir())


@every_way
def test_it_tells_the_truth(host, gpu, gpuhook):
    container = gpu.make("3")
    put(container, f"{LIB}/libnvidia-ml.so.1", "the image's own")
    plan = explained(gpuhook, container, *["--shim"] * (gpu.via == "shim"))["plan"]
    assert (plan["way"], [one["index"] for one in plan["gpus"]]) == (gpu.via, [3])
    assert plan["driver"] == {"version": host.version, "cuda": "12.4"}

    container.start()
    inside = Path(f"/proc/{container.pid}/root")
    assert {node["path"] for node in plan["nodes"]} == set(container.report()["nodes"])
    for link in plan["links"]:
        assert container.exec("readlink", link["path"]).stdout.strip() == link["target"]
    assert len(plan["mounts"]) == (2 if gpu.via == "hook" else 3)
    for mount in plan["mounts"]:
        assert Path(f"{inside}{mount['target']}").samefile(mount["source"])
    assert shown_in_procfs(container) == plan["procfs"]


@pytest.mark.labs("v2", "v1-systemd")
@ways("shim")
@pytest.mark.parametrize("root", ["plain", "read-only", "volume"])
def test_it_has_the_shims_hooks_and_groups(host, gpu, gpuhook, root):
    os.chown(host.gpus[0].node, 0, 44)
    os.chmod(host.gpus[0].node, 0o660)
    volumes = [bind(host.scratch, "/etc/ld.so.conf.d")] * (root == "volume")
    container = gpu.make(user=(1000, 1000), mounts=volumes)
    if root == "read-only":
        make_read_only(container)
    plan = explained(gpuhook, container, "--shim")["plan"]

    container.start()
    spec = json.loads((container.bundle / "config.json").read_text())
    hooks = [
        {"stage": stage, "args": one["args"]} for stage, of in spec["hooks"].items() for one in of
    ]
    assert sorted(plan["hooks"], key=str) == sorted(hooks, key=str) != []
    assert plan["groups"] == spec["process"]["user"]["additionalGids"] == [44]
    assert plan["procfs_mode"] == ("params" if root == "plain" else "own-gpus")
    assert shown_in_procfs(container) == plan["procfs"]


def test_a_container_with_no_request(containers, gpuhook):
    document = explained(gpuhook, containers.make())
    assert document == {
        "format": 1,
        "plan": None,
        "reason": "it asks for no GPU",
        "cdi_devices": [],
    }
