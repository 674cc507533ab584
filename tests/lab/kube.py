"""A real Kubernetes control plane on the lab's loopback. Needs the part `kubernetes`."""

import contextlib
import functools
import http.client
import json
import ssl
import subprocess
import time
from pathlib import Path

from tests.lab import parts, system
from tests.lab.base import (
    CHECKOUT,
    DEADLINE,
    STATE,
    SYSTEM_PATH,
    LabError,
    checked,
    current_lab,
    require_lab,
    run,
    sh,
    wait_for,
    write,
)

CHART = CHECKOUT / "packaging/helm/gpuhook"
NAMESPACE = "gpu"
NODE = "node-a"
# Pods are told to find the API server at the first address of the services' range, on port 443.
SERVICES, SERVER = "127.0.0.0/24", "https://127.0.0.1:443"
ADMIN_TOKEN = "lab-admin"
HOME = STATE / "kube"
# An emulated guest on a busy machine takes minutes over what takes seconds elsewhere.
PATIENCE = 900 if (current_lab() or "").startswith("vm-") else DEADLINE
# Where the guest sees it. See kube_guest.py.
BESIDE_THE_GUEST = Path("/var/tmp/lab-cluster-beside-the-guest")
# Of the guest's two CPUs one is reserved, and the static CPU manager needs all of the other.
GUEST_VALUES = {
    "eviction": {"enabled": True, "force": True},
    "readyFile": "/run/nvidia/gpuhook-ready",
    "resources": {"requests": {"cpu": "0"}},
}
CONTROLLERS = (
    "daemonset-controller,disruption-controller,garbage-collector-controller,job-controller,"
    "statefulset-controller,root-ca-certificate-publisher-controller"
)
_GROUPS = {
    "DaemonSet": "apps/v1",
    "StatefulSet": "apps/v1",
    "Job": "batch/v1",
    "PodDisruptionBudget": "policy/v1",
    "RuntimeClass": "node.k8s.io/v1",
    "ClusterRole": "rbac.authorization.k8s.io/v1",
    "ClusterRoleBinding": "rbac.authorization.k8s.io/v1",
    "SelfSubjectRulesReview": "authorization.k8s.io/v1",
    "ValidatingWebhookConfiguration": "admissionregistration.k8s.io/v1",
}
_GLOBAL = (
    "Node",
    "Namespace",
    "RuntimeClass",
    "ClusterRole",
    "ClusterRoleBinding",
    "SelfSubjectRulesReview",
    "ValidatingWebhookConfiguration",
)


def program(name):
    return parts.path("kubernetes") / "env/bin" / name


def certificate():
    return parts.path("kubernetes") / "certificate.pem"


def key():
    return parts.path("kubernetes") / "key.pem"


@functools.cache
def _trust():
    return ssl.create_default_context(cafile=certificate())


def connect():
    return http.client.HTTPSConnection("127.0.0.1", 443, context=_trust(), timeout=120)


def write_kubeconfig(path, token, server=SERVER):
    cluster = {"server": server, "certificate-authority": str(certificate())}
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
    }
    return write(path, json.dumps(document), 0o600)


def _path(kind, name="", namespace="default"):
    group = f"/apis/{_GROUPS[kind]}" if kind in _GROUPS else "/api/v1"
    scope = "" if kind in _GLOBAL or namespace is None else f"/namespaces/{namespace}"
    plural = kind.lower() + ("es" if kind.endswith("s") else "s")
    return f"{group}{scope}/{plural}/{name}".rstrip("/")


class Cluster:
    """etcd and the API server, and on request the controllers and the scheduler."""

    def __init__(self, controllers=False, scheduler=False):
        require_lab()
        system.remove(HOME)
        self.kubeconfig = write_kubeconfig(HOME / "admin.json", ADMIN_TOKEN)
        self.processes = {}
        self.is_beside_guest = BESIDE_THE_GUEST.exists()
        try:
            self._reach_out() if self.is_beside_guest else self._start(controllers, scheduler)
        except BaseException:
            self.stop()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        for process in self.processes.values():
            process.kill()
            process.wait()

    def _reach_out(self):
        """Relay the guest's 127.0.0.1:443 to the one outside, which QEMU calls 10.0.2.2."""
        sh("modprobe", "virtio_net")
        sh("ip", "address", "replace", "10.0.2.15/24", "dev", "eth0")
        sh("ip", "link", "set", "eth0", "up")
        relay = ["/lib/systemd/systemd-socket-proxyd", "10.0.2.2:443"]
        command = ["systemd-socket-activate", "--listen=127.0.0.1:443", *relay]
        self.processes["relay"] = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        self.processes["relay"].restarts = 0
        self.wait_for(self._is_ready, "the API server beside the guest")

    def _start(self, controllers, scheduler):
        etcd = "http://127.0.0.1:2379"
        self._spawn(
            "etcd",
            f"--data-dir={HOME}/etcd --listen-client-urls={etcd} --advertise-client-urls={etcd}",
            "--listen-peer-urls=http://127.0.0.1:2380",
        )
        tokens = write(HOME / "tokens.csv", f"{ADMIN_TOKEN},admin,admin,system:masters\n")
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1",
            f"--secure-port=443 --service-cluster-ip-range={SERVICES}",
            f"--tls-cert-file={certificate()} --tls-private-key-file={key()}",
            f"--service-account-issuer={SERVER} --service-account-key-file={certificate()}",
            f"--service-account-signing-key-file={key()} --token-auth-file={tokens}",
            "--authorization-mode=RBAC --allow-privileged --endpoint-reconciler-type=none",
            "--kubelet-preferred-address-types=InternalIP --enable-priority-and-fairness=false",
            "--disable-admission-plugins=TaintNodesByCondition",
            # The cache waits for progress reports, which conda-forge's etcd is too old to send.
            "--watch-cache=false",
            # Its start-up hooks give up after 30 s, which an emulated guest can overrun.
            restart=True,
        )
        self.wait_for(self._is_ready, "the API server")
        self.create("Namespace", NAMESPACE)
        self.wait_for(lambda: self.get("Namespace", "default"), "the default namespace")
        self.create("ServiceAccount", "default")
        client = f"--kubeconfig={self.kubeconfig} --leader-elect=false --secure-port=0"
        if controllers:
            options = f"--controllers={CONTROLLERS} --root-ca-file={certificate()}"
            self._spawn("kube-controller-manager", client, options, restart=True)
        if scheduler:
            self._spawn("kube-scheduler", client)

    def _spawn(self, name, *options, restart=False):
        with (HOME / f"{name}.log").open("a") as log:
            process = subprocess.Popen(
                [program(name), *" ".join(options).split()],
                env={"PATH": SYSTEM_PATH, "GOGC": "200"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        process.restarts = getattr(self.processes.get(name), "restarts", 4 * restart + 1) - 1
        self.processes[name] = process

    def _is_ready(self):
        with contextlib.suppress(OSError, http.client.HTTPException):
            return self.request("GET", "/readyz")[0] == 200
        return False

    def wait_for(self, condition, what, timeout=PATIENCE):
        def check():
            for name, process in list(self.processes.items()):
                if process.poll() is None:
                    continue
                if not process.restarts:
                    raise LabError(f"{name} ended:\n{(HOME / f'{name}.log').read_text()[-3000:]}")
                self._spawn(name, *process.args[1:])
            return condition() or _nap()

        # With pytest's -s, this shows where a slow scene is.
        print(f"{time.strftime('%T')} waiting for {what}", flush=True)
        return wait_for(check, what, timeout)

    # The API, as the administrator unless a token is given.

    def request(self, method, path, body=None, token=ADMIN_TOKEN):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {token}", "Content-Type": kind, "User-Agent": "lab"}
        with contextlib.closing(connect()) as connection:
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        is_json = "json" in response.getheader("Content-Type", "")
        return response.status, json.loads(text) if is_json else text

    def _must(self, method, path, body=None, absent_ok=False, **options):
        status, answer = self.request(method, path, body, **options)
        if status == 404 and absent_ok:
            return None
        if status >= 300:
            raise LabError(f"{method} {path}: {status} {answer}")
        return answer

    def create(self, kind, name, namespace="default", metadata=(), token=ADMIN_TOKEN, **fields):
        body = {"metadata": {"name": name, **dict(metadata)}, **fields}
        return self._must("POST", _path(kind, "", namespace), body, token=token)

    def get(self, kind, name, namespace="default"):
        return self._must("GET", _path(kind, name, namespace), absent_ok=True)

    def list(self, kind, namespace="default", labels=""):
        return self._must("GET", f"{_path(kind, '', namespace)}?labelSelector={labels}")["items"]

    def patch(self, kind, name, body, namespace="default"):
        return self._must("PATCH", _path(kind, name, namespace), body)

    def delete(self, kind, name="", namespace="default", grace=None):
        """With no name, every object of the kind."""
        body = {"propagationPolicy": "Background", "gracePeriodSeconds": grace}
        self._must("DELETE", _path(kind, name, namespace), body, absent_ok=True)

    def token(self, account, namespace=NAMESPACE):
        path = f"{_path('ServiceAccount', account, namespace)}/token"
        return self._must("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]

    def rights(self, account, namespace="default"):
        """What a service account may do with objects there, as (verb, resource) pairs."""
        review = self.create(
            "SelfSubjectRulesReview", "", token=self.token(account), spec={"namespace": namespace}
        )
        return {
            (verb, resource)
            for rule in review["status"]["resourceRules"]
            for verb in rule["verbs"]
            for resource in rule["resources"]
            if not resource.startswith("selfsubject")
        }

    def is_cordoned(self, node=NODE):
        return self.get("Node", node)["spec"].get("unschedulable", False)

    def events(self, reason=None):
        """gpuhook's Events, oldest first."""
        ours = [each for each in self.list("Event") if each["source"].get("component") == "gpuhook"]
        return [each for each in ours if reason in (None, each["reason"])]

    # The clients.

    def client(self, name, *args):
        env = {"PATH": SYSTEM_PATH, "HOME": str(HOME), "KUBECONFIG": str(self.kubeconfig)}
        return run(program(name), *args, env=env, timeout=2 * PATIENCE)

    def kubectl(self, *args):
        return checked(self.client("kubectl", *args)).stdout

    def helm(self, *args):
        return checked(self.client("helm", "--namespace", NAMESPACE, *args)).stdout

    def install_chart(self, **values):
        """Install or upgrade the release `gpuhook`."""
        chosen = write(HOME / "values.json", json.dumps(values))
        return self.helm("upgrade", "--install", "gpuhook", CHART, "--reset-values", "-f", chosen)


def _nap():
    """Each look at the API costs a TLS handshake, which is dear under emulation."""
    time.sleep(2 if require_lab().startswith("vm-") else 0.1)
