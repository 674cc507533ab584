"""The GPU Operator's toolkit pod, and a stand-in for what NVIDIA's image does in it."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import tomlkit

from hook import __version__
from tests.lab import kube_node
from tests.lab.base import STATE, write
from tests.lab.nvidia_spec import nvidias_edits

ROOT = Path("/usr/local/nvidia")
TOOLKIT = ROOT / "toolkit"
SETTINGS = TOOLKIT / ".config/nvidia-container-runtime/config.toml"
PID_FILE = Path("/run/nvidia/toolkit/toolkit.pid")
DRIVER_ROOT = Path("/run/nvidia/driver")
DROP_IN = Path("/etc/containerd/conf.d/99-nvidia.toml")
MANAGEMENT_SPEC = Path("/var/run/cdi/management.nvidia.com-gpu.yaml")
PLUGIN_SPEC = Path("/var/run/cdi/k8s.device-plugin.nvidia.com-gpu.json")
PLUGIN_KIND = "k8s.device-plugin.nvidia.com/gpu"
HANDLERS = {
    name: str(TOOLKIT / f"nvidia-container-runtime{suffix}")
    for name, suffix in (("nvidia", ""), ("nvidia-cdi", ".cdi"), ("nvidia-legacy", ".legacy"))
}
ALWAYS = {
    "ROOT": str(ROOT),
    "NVIDIA_CONTAINER_RUNTIME_MODES_CDI_DEFAULT_KIND": "management.nvidia.com/gpu",
    "NVIDIA_VISIBLE_DEVICES": "void",
    "TOOLKIT_PID_FILE": str(PID_FILE),
}
WITH_CDI = {
    "CDI_ENABLED": "true",
    "NVIDIA_RUNTIME_SET_AS_DEFAULT": "false",
    "NVIDIA_CONTAINER_RUNTIME_MODE": "cdi",
    "CRIO_CONFIG_MODE": "config",
}
ON_CONTAINERD = {
    "RUNTIME": "containerd",
    "CONTAINERD_RUNTIME_CLASS": "nvidia",
    "RUNTIME_CONFIG": "/runtime/config-dir/config.toml",
    "RUNTIME_DROP_IN_CONFIG": f"/runtime/config-dir.d/{DROP_IN.name}",
    "RUNTIME_DROP_IN_CONFIG_HOST_PATH": str(DROP_IN),
    "RUNTIME_SOCKET": "/runtime/sock-dir/containerd.sock",
}
# It needs of the image what the operator's needs, and waits less.
ENTRY_SCRIPT = """\
#!/bin/sh
ready=/run/nvidia/validations/driver-ready
until [ -f $ready ]; do echo waiting; sleep 1; done
set -o allexport
cat $ready && . $ready && sleep 0.1 && exec nvidia-toolkit
"""
# By path in the pod, the node's directory.
_MOUNTS = {
    "/run/nvidia/toolkit": PID_FILE.parent,
    "/run/nvidia/validations": "/run/nvidia/validations",
    str(ROOT): ROOT,
    "/usr/share/containers/oci/hooks.d": "/run/containers/oci/hooks.d",
    "/driver-root": DRIVER_ROOT,
    "/host": "/",
    "/var/run/cdi": "/var/run/cdi",
    "/runtime/config-dir": kube_node.CONFIG.parent,
    "/runtime/config-dir.d": DROP_IN.parent,
    "/runtime/sock-dir": "/run/containerd",
}
# Gives a container the nodes of the plugin's device that it names, and notes that it was called.
_RUNTIME = """\
#!{python} -IS
import json, os, sys
if "create" in sys.argv:
    path = sys.argv[sys.argv.index("--bundle") + 1] + "/config.json"
    spec = json.load(open(path))
    for device in json.load(open("{plugin}"))["devices"]:
        if "/gpu/" + device["name"] in str(spec["mounts"]):
            [node] = device["containerEdits"]["deviceNodes"]
            number = os.stat(node["path"]).st_rdev
            ids = dict(type="c", major=os.major(number), minor=os.minor(number))
            spec["linux"].setdefault("devices", []).append(dict(node, **ids))
            spec["linux"]["resources"]["devices"].append(dict(ids, allow=True, access="rw"))
    json.dump(spec, open(path, "w"))
os.execvp("runc", ["runc", *sys.argv[1:]])
"""


def validate_driver():
    """As the pod's init container leaves it, for a driver container with a /dev of its own."""
    (DRIVER_ROOT / "dev").mkdir(exist_ok=True)
    lines = ["IS_HOST_DRIVER=false"]
    for name in "DRIVER", "DEV":
        lines += [f"NVIDIA_{name}_ROOT={DRIVER_ROOT}", f"{name}_ROOT_CTR_PATH=/driver-root"]
    write("/run/nvidia/validations/driver-ready", "\n".join([*lines, ""]))


def pod_spec(variables, tag=__version__):
    """With gpuhook's image. It has no credentials, since the operator's may do next to nothing."""
    script = write(STATE / "entrypoint.sh", ENTRY_SCRIPT, 0o700)
    mounts = {**_MOUNTS, "/bin/entrypoint.sh": script}
    for directory in _MOUNTS.values():
        os.makedirs(directory, exist_ok=True)
    spec = kube_node.pod_spec(
        *("/bin/sh", "-c", "/bin/entrypoint.sh"),
        grace=30,
        image=f"localhost/gpuhook:{tag}",
        env=[{"name": name, "value": value} for name, value in {**ALWAYS, **variables}.items()],
        securityContext={"privileged": True},
        volumeMounts=[
            {"name": f"v{at}", "mountPath": path, "readOnly": path == "/host"}
            for at, path in enumerate(mounts)
        ],
    )
    volumes = [
        {"name": f"v{at}", "hostPath": {"path": str(path)}}
        for at, path in enumerate(mounts.values())
    ]
    return {**spec, "hostPID": True, "volumes": volumes}


def write_plugins_spec(host, driver):
    mounts, hooks = nvidias_edits(host, ["nvidia-cdi-hook"], driver)
    program = {"hookName": "createContainer", "path": str(TOOLKIT / "nvidia-cdi-hook")}
    spec = {
        "cdiVersion": "0.5.0",
        "kind": PLUGIN_KIND,
        "devices": [
            {"name": gpu.uuid, "containerEdits": {"deviceNodes": [{"path": str(gpu.node)}]}}
            for gpu in host.gpus
        ],
        "containerEdits": {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "deviceNodes": [{"path": "/dev/nvidiactl"}],
            "mounts": [
                {"hostPath": source, "containerPath": target, "options": ["ro", "bind"]}
                for source, target in mounts
            ],
            "hooks": [{**hook, **program} for hook in hooks if "update-ldcache" in hook["args"]],
        },
    }
    write(PLUGIN_SPEC, json.dumps(spec))


class NvidiasToolkit:
    """NVIDIA's installer on containerd. It empties its directory, and restarts the engine twice."""

    def __init__(self, node):
        self._node = node

    def start(self):
        # It needs the lock, and then lets it slip.
        with write(PID_FILE, "").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        program = write(STATE / "nvidia-toolkit", "#!/bin/sh\nread line\n", 0o755)
        self._process = subprocess.Popen([program], stdin=subprocess.PIPE)
        PID_FILE.write_text(f"{self._process.pid}\n")
        shutil.rmtree(TOOLKIT, ignore_errors=True)
        for path in HANDLERS.values():
            write(f"{path}.real", _RUNTIME.format(python=sys.executable, plugin=PLUGIN_SPEC), 0o755)
            write(path, f'#!/bin/sh\n{path}.real "$@"\n', 0o755)
        write(SETTINGS, '[nvidia-container-runtime]\nmode = "cdi"\nruntimes = ["runc", "crun"]\n')
        write(MANAGEMENT_SPEC, PLUGIN_SPEC.read_text().replace("k8s.device-plugin", "management"))
        main = tomllib.loads(kube_node.CONFIG.read_text())
        write(kube_node.CONFIG, tomlkit.dumps({**main, "imports": [f"{DROP_IN.parent}/*.toml"]}))
        runtimes = runtimes_in(main)
        for name, path in HANDLERS.items():
            options = {**runtimes["runc"]["options"], "BinaryName": path}
            runtimes[name] = {**runtimes["runc"], "options": options}
        write(DROP_IN, tomlkit.dumps({key: main[key] for key in ("version", "plugins")}))
        self._node.systemctl("restart", "containerd")

    def stop(self):
        DROP_IN.unlink()
        main = tomllib.loads(kube_node.CONFIG.read_text())
        for name in HANDLERS:
            runtimes_in(main).pop(name, None)
        write(kube_node.CONFIG, tomlkit.dumps(main))
        self._node.systemctl("restart", "containerd")
        PID_FILE.unlink()
        self._process.communicate()


def runtimes_in(config):
    return config["plugins"]["io.containerd.cri.v1.runtime"]["containerd"]["runtimes"]
