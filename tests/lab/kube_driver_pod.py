"""The GPU Operator's driver pod and operands, with gpuhook's image as the driver manager.

The account, mounts and variables are those of operator 26.7. The driver container is a stand-in
that decides as NVIDIA's does. It builds no module: it asks for one, and the lab loads that.
"""

import hashlib
import json
import os
from pathlib import Path

from hook import __version__
from tests.lab import system, userspace
from tests.lab.base import STATE, write
from tests.lab.kube import NAMESPACE, NODE
from tests.lab.kube_node import pod_spec

ACCOUNT = "nvidia-driver"
DEPLOY = "nvidia.com/gpu.deploy."
UPGRADE_CONTROLLER = "nvidia.com/gpu-driver-upgrade-enabled"
RUN = Path("/run/nvidia")
ROOT, PID_FILE, STATE_FILE = RUN / "driver", RUN / "nvidia-driver.pid", RUN / "nvidia-driver.state"
# What the driver container has come to, as a word.
PROGRESS = STATE / "driver-container/progress"
USERSPACE = userspace.DEPOT / "driver-image"
RULES = [
    ("", "nodes", "get list patch update watch"),
    ("", "pods", "get list watch"),
    ("", "pods/eviction", "create"),
    ("resource.k8s.io", "resourceclaims", "get list"),
    ("apps", "daemonsets", "get"),
]
VARIABLES = {
    "NVIDIA_VISIBLE_DEVICES": "void",
    "ENABLE_GPU_POD_EVICTION": "true",
    "ENABLE_AUTO_DRAIN": "false",
    "DRAIN_USE_FORCE": "false",
    "DRAIN_POD_SELECTOR_LABEL": "",
    "DRAIN_TIMEOUT_SECONDS": "0s",
    "DRAIN_DELETE_EMPTYDIR_DATA": "false",
    "OPERATOR_NAMESPACE": NAMESPACE,
}
DRIVER_CONTAINER = f"""
modules=/host-sys/module
tell() {{ echo "$1" >/lab/draft; mv /lab/draft /lab/progress; }}
unload() {{
  [ -f $modules/nvidia/refcnt ] || return 0
  [ "$(cat $modules/nvidia/refcnt)" -le "$(ls $modules/nvidia/holders | wc -l)" ] || return 1
  [ -n "$MODULE_IS_REAL" ] && rmmod nvidia_modeset nvidia_uvm nvidia
}}
unmount() {{ ! grep -q ' {ROOT} ' /proc/self/mountinfo || umount -l {ROOT}; }}
echo 1 >{PID_FILE}
trap 'unload && unmount && rm {PID_FILE}; exit' TERM
if [ -f $modules/nvidia/refcnt ] && [ -n "$DRIVER_CONFIG_DIGEST" ] &&
  [ "$DRIVER_CONFIG_DIGEST" = "$(cat {STATE_FILE})" ]; then
  how=skipped
else
  unload || {{ tell in-use; exit 1; }}
  [ ! -d $modules/nouveau ] || {{ tell nouveau; exit 1; }}
  tell loading
  until [ -f /lab/loaded ]; do sleep 1; done
  rm /lab/loaded
  how=installed
fi
unmount
mkdir -p {ROOT} && mount --rbind /userspace {ROOT} || exit 1
echo "$DRIVER_CONFIG_DIGEST" >{STATE_FILE}
tell $how
sleep 864000 & wait
"""


def digest(**settings):
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:10]


def _env(variables):
    return [{"name": name, "value": value} for name, value in variables.items()]


def _mount(name, path, propagation="None", **more):
    return {"name": name, "mountPath": path, "mountPropagation": propagation, **more}


def driver_pod_spec(config_digest, module_is_real, **variables):
    common = {"DRIVER_CONFIG_DIGEST": config_digest}
    node_name = {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    run = _mount("run-nvidia", str(RUN), "Bidirectional")
    manager = {
        "name": "k8s-driver-manager",
        "image": f"localhost/gpuhook:{__version__}",
        "command": ["driver-manager"],
        "args": ["uninstall_driver"],
        "env": [node_name, *_env({**VARIABLES, **common, **variables})],
        "securityContext": {"privileged": True},
        "volumeMounts": [
            run,
            _mount("host-root", "/host", "HostToContainer", readOnly=True),
            _mount("host-sys", "/sys"),
            _mount("mellanox", "/run/mellanox/drivers", "HostToContainer"),
        ],
    }
    spec = pod_spec(
        # The kubelet would expand $(NAME).
        *("sh", "-c", DRIVER_CONTAINER.replace("$", "$$")),
        grace=120,
        env=_env({**common, "MODULE_IS_REAL": "1" * module_is_real}),
        securityContext={"privileged": True},
        volumeMounts=[
            *(run, _mount("host-sys", "/host-sys")),
            *(_mount("lab", "/lab"), _mount("userspace", "/userspace")),
        ],
    )
    paths = {"run-nvidia": RUN, "host-root": "/", "host-sys": "/sys", "lab": PROGRESS.parent}
    paths |= {"mellanox": "/run/mellanox/drivers", "userspace": USERSPACE}
    return {
        **spec,
        "serviceAccountName": ACCOUNT,
        "automountServiceAccountToken": True,
        "hostPID": True,
        "nodeSelector": {f"{DEPLOY}driver": "true"},
        "initContainers": [manager],
        "volumes": [
            {"name": name, "hostPath": {"path": str(path), "type": "DirectoryOrCreate"}}
            for name, path in paths.items()
        ],
    }


class Operator:
    """What the operator would create. Needs the controllers and the scheduler."""

    def __init__(self, host, node):
        self.host, self.node, self.cluster = host, node, node.cluster
        cluster = self.cluster
        self._old_pods = []
        host.install(root=USERSPACE)
        host.cleanups.callback(system.remove, PROGRESS.parent)
        if cluster.get("ServiceAccount", ACCOUNT, NAMESPACE):
            return
        cluster.create("ServiceAccount", ACCOUNT, NAMESPACE)
        rules = [
            {"apiGroups": [group], "resources": [resource], "verbs": verbs.split()}
            for group, resource, verbs in RULES
        ]
        cluster.create("ClusterRole", ACCOUNT, rules=rules)
        cluster.create(
            "ClusterRoleBinding",
            ACCOUNT,
            roleRef={"kind": "ClusterRole", "name": ACCOUNT},
            subjects=[{"kind": "ServiceAccount", "name": ACCOUNT, "namespace": NAMESPACE}],
        )
        node.wait_for(lambda: ("patch", "nodes") in cluster.rights(ACCOUNT), "the driver's rights")

    def label(self, labels):
        self.cluster.patch("Node", NODE, {"metadata": {"labels": labels}})

    def labels(self):
        return self.cluster.get("Node", NODE)["metadata"]["labels"]

    def use_upgrade_controller(self, is_on):
        annotations = {UPGRADE_CONTROLLER: "true" if is_on else None}
        self.cluster.patch("Node", NODE, {"metadata": {"annotations": annotations}})

    def _apply(self, name, spec):
        labels = {"app": name}
        daemonset = {
            "selector": {"matchLabels": labels},
            "updateStrategy": {"type": "OnDelete"},
            "template": {"metadata": {"labels": labels}, "spec": spec},
        }
        if self.cluster.get("DaemonSet", name, NAMESPACE):
            wanted = self.cluster.patch("DaemonSet", name, {"spec": daemonset}, NAMESPACE)

            def is_seen():
                status = self.cluster.get("DaemonSet", name, NAMESPACE)["status"]
                return status["observedGeneration"] == wanted["metadata"]["generation"]

            self.node.wait_for(is_seen, f"the new template of {name}")
        else:
            self.cluster.create("DaemonSet", name, NAMESPACE, spec=daemonset)

    def deploy_operand(self, name, spec):
        self.label({DEPLOY + name: "true"})
        placing = {"serviceAccountName": ACCOUNT, "nodeSelector": {DEPLOY + name: "true"}}
        self._apply(name, {**spec, **placing})

    def operand(self, name, other_than=None):
        return self.node.daemon(f"app={name}", other_than=other_than)

    def deploy_driver(self, config_digest, **variables):
        """Or restart its pod, with these settings."""
        PROGRESS.unlink(missing_ok=True)
        self._old_pods = [pod["metadata"] for pod in self.driver_pods()]
        self._apply("driver", driver_pod_spec(config_digest, self.node.in_guest, **variables))
        self.label({f"{DEPLOY}driver": "true"})
        for pod in self._old_pods:
            self.cluster.delete("Pod", pod["name"], NAMESPACE)

    def driver_pods(self):
        return self.cluster.list("Pod", NAMESPACE, "app=driver")

    def await_driver(self):
        """How the driver container ended its start, and what the manager said before it."""

        def progress():
            word = PROGRESS.read_text().strip() if PROGRESS.exists() else ""
            if word == "loading":
                PROGRESS.unlink()
                self.host.load()
                write(PROGRESS.with_name("loaded"), "")
            return word != "loading" and word

        how = self.node.wait_for(progress, "the driver container")
        said = self.manager_log()
        print(said)
        return how, said

    def manager_log(self):
        """Of its latest run in the pod that was deployed last, or ""."""
        old = tuple(pod["uid"] for pod in self._old_pods)
        logs = Path("/var/log/pods").glob(f"{NAMESPACE}_driver-*/k8s-driver-manager/*.log")
        try:
            ours = [log for log in logs if not log.parents[1].name.endswith(old)]
            lines = max(ours, key=os.path.getmtime).read_text().splitlines(True) if ours else []
        except FileNotFoundError:
            return ""
        return "".join(line.split(" ", 3)[-1] for line in lines)

    def remove(self):
        names = [each["metadata"]["name"] for each in self.cluster.list("DaemonSet", NAMESPACE)]
        ours = [name for name in names if DEPLOY + name in self.labels()]
        for name in ours:
            self.cluster.delete("DaemonSet", name, NAMESPACE)
        self.label({label: None for label in self.labels() if label.startswith(DEPLOY)})
        self.use_upgrade_controller(False)
        selector = f"app%20in%20({','.join(ours)})"
        self.node.wait_for(
            lambda: not (ours and self.cluster.list("Pod", NAMESPACE, selector)),
            "the operator's pods to go",
        )
        system.remove(ROOT, PID_FILE, STATE_FILE)
