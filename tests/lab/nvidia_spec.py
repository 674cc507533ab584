"""A CDI spec as NVIDIA's toolkit writes one: each file a mount, and its own hooks."""

import yaml

from tests.lab.base import BUNDLE, write

LIB = "/usr/lib/x86_64-linux-gnu"


def nvidias_edits(host, program, driver=None):
    """The mounts and hooks of a spec from NVIDIA's generator: each file by itself."""
    driver = driver or host.driver
    mounts = [
        (str(driver.find(f"{stem}.so.{host.version}")), f"{LIB}/nv/{stem}.so.{host.version}")
        for stem in ("libcuda", "libnvidia-ml")
    ]
    verbs = [
        ["create-symlinks", "--link", f"libcuda.so.1::{LIB}/nv/libcuda.so"],
        ["create-symlinks", "--link=../card0::/dev/dri/by-path/pci-card"],
        ["chmod", "--mode", "750", "--path", "/dev/dri", "--path", "/dev/absent"],
        ["enable-cuda-compat", f"--host-driver-version={host.version}"],
        ["update-ldcache", "--folder", f"{LIB}/nv"],
        ["disable-device-node-modification"],
        ["update-application-profile"],
        ["a-verb-of-the-future", "--x"],
    ]
    path = str(BUNDLE / "compat" / program[0])
    return mounts, [{"path": path, "args": [*program, *verb]} for verb in verbs]


def write_nvidias_spec(host, path, gpus, with_hooks=True):
    def device(name, its_gpus):
        nodes = [{"path": str(gpu.node)} for gpu in its_gpus]
        return {"name": name, "containerEdits": {"deviceNodes": nodes}}

    mounts, hooks = nvidias_edits(host, ["nvidia-cdi-hook"])
    named = [device(name, [gpu]) for gpu in gpus for name in (str(gpu.index), gpu.uuid)]
    spec = {
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "devices": [*named, device("all", gpus)],
        "containerEdits": {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "deviceNodes": [{"path": "/dev/nvidiactl"}],
            "mounts": [
                {"hostPath": source, "containerPath": target, "options": ["ro", "bind"]}
                for source, target in mounts
            ],
            "hooks": [{"hookName": "createContainer", **hook} for hook in hooks if with_hooks],
        },
    }
    write(path, yaml.safe_dump(spec))
