"""Eviction against the real API server and controllers, with the chart's account alone.

There is no kubelet here: a pod "holds the driver" for as long as the test says.
"""

import errno
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hook.errors import GpuhookError
from hook.kube import api, cordon, eviction
from hook.kube.cordon import ANNOTATION, PAUSED
from hook.kube.eviction import Eviction
from tests.lab import kube
from tests.lab.base import CHECKOUT, DEADLINE, sh
from tests.lab.containers import product_program
from tests.lab.kube import NODE
from tests.lab.kube_faults import FaultyApi, refusing_evictions
from tests.lab.kube_node import pod_spec
from tests.system.driver_tools import unable_to_unload

pytestmark = [pytest.mark.labs("v2"), pytest.mark.parts("kubernetes", "no-unloading")]

PLUGIN_LABEL = "nvidia.com/gpu.deploy.device-plugin"
# The garbage collector leaves a pod alone if it does not know its owner's kind.
CONTROLLER = {"apiVersion": "example.com/v1", "kind": "Trainer", "name": "a", "uid": "a"}
CONTROLLER["controller"] = True
READ_SECONDS = api.REQUEST_SECONDS
STUCK_FOREVER = """
import sys
from hook.kube.eviction import Eviction
with Eviction(600, False, lambda line: print(line, flush=True)) as eviction:
    eviction.evict(lambda: {sys.argv[1]})
"""


@pytest.fixture(scope="module")
def cluster():
    with kube.Cluster(controllers=True) as cluster:
        cluster.install_chart(eviction={"enabled": True}, nodeSelector={"nowhere": "true"})
        # A second release, whose account may also delete.
        options = "eviction.enabled=true,eviction.force=true,nodeSelector.nowhere=true"
        cluster.helm("install", "forceful", kube.CHART, "--set", options)
        yield cluster


class Scene:
    def __init__(self, cluster, directory, proxy):
        self.cluster, self.proxy = cluster, proxy
        self.kubeconfig = directory / "kubeconfig"
        self.lines, self.holders, self.stuck = [], set(), set()
        self.on_line = lambda line: None
        self.act_as("gpuhook-driver")

    def act_as(self, account, server=kube.SERVER):
        kube.write_kubeconfig(self.kubeconfig, self.cluster.token(account), server)

    def through_proxy(self):
        self.act_as("gpuhook-driver", self.proxy.url)
        return self.proxy

    def pod(self, name, holds=False, stuck=False, node=NODE, spec=(), **metadata):
        spec = {**pod_spec(grace=3600), "nodeName": node, **dict(spec)}
        metadata = {"labels": {"app": name}, "ownerReferences": [CONTROLLER], **metadata}
        uid = self.cluster.create("Pod", name, metadata=metadata, spec=spec)["metadata"]["uid"]
        ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        self.cluster.patch("Pod", f"{name}/status", {"status": ready})
        if holds or stuck:
            (self.stuck if stuck else self.holders).add(uid)
        return uid

    def daemon_pod(self, name, selector, **options):
        """With an owner that the garbage collector finds, and that makes no pod of its own."""
        labels = {"app": name}
        template = {
            "metadata": {"labels": labels},
            "spec": {**pod_spec(), "nodeSelector": {"a": "b"}},
        }
        spec = {"selector": {"matchLabels": labels}, "template": template}
        uid = self.cluster.create("DaemonSet", name, spec=spec)["metadata"]["uid"]
        owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": name, "uid": uid}
        # As the controller, the DaemonSet would disown a pod that its selector does not match.
        owners = [owner, CONTROLLER]
        options.update(labels={}, ownerReferences=owners, spec={"nodeSelector": selector})
        return self.pod(name, **options)

    def protect(self, name):
        spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": name}}}
        self.cluster.create("PodDisruptionBudget", name, spec=spec)

        def is_counted():
            return self.cluster.get("PodDisruptionBudget", name)["status"]["currentHealthy"]

        self.cluster.wait_for(is_counted, "the budget's status")

    def holding(self):
        pods = {pod["metadata"]["uid"]: pod["metadata"] for pod in self.cluster.list("Pod")}
        return {
            uid
            for uid, metadata in pods.items()
            if uid in self.stuck or (uid in self.holders and "deletionTimestamp" not in metadata)
        }

    def report(self, line):
        self.lines.append(line)
        self.on_line(line)

    def evict(self, timeout=DEADLINE, force=False, holding=None):
        with Eviction(timeout, force, self.report) as run:
            return run.evict(holding or self.holding)

    def fails(self, timeout=DEADLINE, **options):
        with pytest.raises(GpuhookError) as caught:
            self.evict(timeout, **options)
        return str(caught.value)

    def lift(self):
        with Eviction(DEADLINE, False, self.report) as run:
            run.lift_stale_cordon()

    def start_stuck_run(self):
        command = [sys.executable, "-c", STUCK_FOREVER, self.pod("stuck", stuck=True)]
        process = subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True)
        assert any("waiting for pod default/stuck" in line for line in process.stdout)
        assert self.cluster.is_cordoned()
        return process

    def untouched(self):
        pods = (pod["metadata"] for pod in self.cluster.list("Pod"))
        return {pod["name"] for pod in pods if "deletionTimestamp" not in pod}

    def node(self):
        return self.cluster.get("Node", NODE)

    def is_clean(self):
        marked = ANNOTATION in self.node()["metadata"].get("annotations", {})
        return not marked and not self.cluster.is_cordoned()

    def said(self, pattern):
        return any(re.search(pattern, line) for line in self.lines)


@pytest.fixture
def scene(cluster, tmp_path, monkeypatch):
    for kind in ("DaemonSet", "PodDisruptionBudget", "Pod", "Event", "Node"):
        cluster.delete(kind, grace=0)
    cluster.create("Node", NODE, metadata={"labels": {PLUGIN_LABEL: "true"}})
    monkeypatch.setenv("NODE_NAME", NODE)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.setattr(cordon, "MARKER", str(tmp_path / "cordon.json"))
    monkeypatch.setattr(eviction, "POLL_SECONDS", 0.1)
    monkeypatch.setattr(eviction, "BUDGET_POLL_SECONDS", 0.1)
    # A busy machine must not pass for a slow server.
    monkeypatch.setattr(eviction, "GLANCE_SECONDS", DEADLINE)
    monkeypatch.setattr(api, "REQUEST_SECONDS", DEADLINE)
    monkeypatch.setattr(api, "SHORTEST_REQUEST_SECONDS", DEADLINE)
    with FaultyApi() as proxy:
        yield Scene(cluster, tmp_path, proxy)


def test_only_holders_on_this_node_are_evicted(scene):
    scene.pod("holder", holds=True)
    scene.pod("bystander")
    scene.pod("elsewhere", node="node-b")
    with Eviction(DEADLINE, False, scene.report) as run:
        assert run.evict(scene.holding) == ["default/holder"]
        assert scene.cluster.is_cordoned()
    assert scene.is_clean()
    assert scene.untouched() == {"bystander", "elsewhere"}
    described = scene.cluster.kubectl("describe", "node", NODE)
    assert re.search(r"GPUDriverCordoned.*default/holder\n.*GPUDriverUncordoned", described)


def test_with_no_holder_the_node_is_not_written_to(scene):
    scene.pod("bystander")
    before = scene.node()
    assert scene.evict() == []
    assert scene.node() == before
    assert scene.lines == []


def test_a_budget_is_waited_for(scene):
    scene.pod("holder", holds=True)
    scene.protect("holder")

    def add_a_replica(line):
        if "disruption budget" in line and "replica" not in scene.untouched():
            assert "holder" in scene.untouched()
            scene.pod("replica", node="node-b", labels={"app": "holder"})

    scene.on_line = add_a_replica
    assert scene.evict() == ["default/holder"]
    assert scene.said("waiting for pod default/holder: a disruption budget .* needs 1 healthy")


def test_a_budget_outlasts_the_deadline(scene):
    scene.pod("holder", holds=True)
    scene.protect("holder")
    message = scene.fails(timeout=1)
    assert re.search("after 1 s. pod default/holder: a disruption budget.*--force", message)
    assert scene.untouched() == {"holder"}
    assert scene.is_clean()
    assert scene.cluster.events("GPUDriverEvictionFailed")[0]["type"] == "Warning"


def test_nobody_goes_while_a_budget_keeps_one_holder(scene):
    scene.pod("free", holds=True)
    scene.pod("kept", holds=True)
    scene.protect("kept")
    assert "default/free: it is left running until pod default/kept" in scene.fails(timeout=1)
    assert scene.untouched() == {"free", "kept"}
    scene.cluster.delete("PodDisruptionBudget", "kept")
    assert scene.evict() == ["default/free", "default/kept"]


@pytest.mark.parametrize("code", [429, 403, None])
def test_a_webhooks_refusal_is_waited_for_and_overridden_by_force(scene, code):
    scene.pod("a-machine", holds=True)
    scene.pod("free", holds=True)
    scene.act_as("forceful-driver")
    with refusing_evictions(scene.cluster, "a-machine", code):
        assert re.search("a-machine: its eviction was not admitted.*it is moving", scene.fails(0))
        assert scene.untouched() == {"a-machine"}
        assert scene.evict(0, force=True) == ["default/a-machine"]
    assert scene.is_clean()


@pytest.mark.parametrize("policy", ["Ignore", "Fail"])
def test_a_webhook_that_hangs_is_outwaited(scene, monkeypatch, policy):
    """The API server gives it 10 s by default, which is all that a read gets from us."""
    monkeypatch.setattr(api, "REQUEST_SECONDS", READ_SECONDS)
    scene.pod("slow", holds=True)
    scene.on_line = lambda line: "not admitted" in line and scene.holders.clear()
    with refusing_evictions(scene.cluster, "slow", 403, policy) as hanging:
        hanging.set()
        assert scene.evict() == ["default/slow"] * (policy == "Ignore")
    assert scene.said("failed calling webhook") == (policy == "Fail")
    assert not scene.said("eviction.*gave no answer")


def test_the_chart_grants_eviction_only_when_asked(cluster):
    assert "ClusterRole" not in cluster.helm("template", kube.CHART)
    assert "ClusterRole" in cluster.helm("template", kube.CHART, "--set=eviction.enabled=true")
    assert "team: ml" in cluster.helm("template", kube.CHART, "--set=podLabels.team=ml")


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        ("eviction.force=true", "set eviction.enabled too"),
        (r"podLabels.app\.kubernetes\.io/name=mine", "remove it from podLabels"),
    ],
)
def test_the_chart_refuses_values_that_would_not_apply(cluster, value, advice):
    assert advice in cluster.client("helm", "template", kube.CHART, "--set", value).stderr


def test_force_deletes_what_is_stuck_and_nothing_else(scene):
    scene.pod("terminating", stuck=True)
    scene.pod("protected", holds=True)
    scene.protect("protected")
    scene.pod("bystander")
    scene.cluster.delete("Pod", "terminating")
    assert "default/terminating: it is terminating, with a grace period of 3600 s" in scene.fails(0)

    scene.act_as("forceful-driver")
    assert scene.evict(0, force=True) == ["default/protected", "default/terminating"]
    assert [pod["metadata"]["name"] for pod in scene.cluster.list("Pod")] == ["bystander"]
    assert scene.is_clean()


def test_force_spares_a_successor_of_the_same_name(scene):
    uid = scene.pod("web-0", stuck=True)
    scene.act_as("forceful-driver", scene.proxy.url)

    def replace_first(request):
        scene.cluster.delete("Pod", "web-0", grace=0)
        scene.pod("web-0")
        request.relay()

    scene.proxy.add("DELETE", replace_first)
    scene.evict(0, force=True)
    assert scene.cluster.get("Pod", "web-0")["metadata"]["uid"] != uid


def test_force_needs_its_own_right(scene):
    scene.pod("holder", stuck=True)
    assert 'grant the verb "delete" on the resource "pods"' in scene.fails(0, force=True)
    assert scene.is_clean()


def test_an_operand_goes_last_and_is_kept_away(scene):
    scene.daemon_pod("a-plugin", {PLUGIN_LABEL: "true"}, holds=True)
    scene.pod("workload", holds=True)
    proxy = scene.through_proxy()
    with Eviction(DEADLINE, False, scene.report) as run:
        assert run.evict(scene.holding) == ["default/a-plugin", "default/workload"]
        assert scene.node()["metadata"]["labels"][PLUGIN_LABEL] == PAUSED
    assert scene.said("a-plugin: it belongs to a DaemonSet, and is evicted after the others")
    assert proxy.requests("workload/eviction$") < proxy.requests("a-plugin/eviction$")
    assert scene.node()["metadata"]["labels"][PLUGIN_LABEL] == "true"
    assert scene.is_clean()


def test_a_label_that_a_bystander_needs_is_not_paused(scene):
    scene.daemon_pod("holder", {PLUGIN_LABEL: "true"}, holds=True)
    scene.daemon_pod("bystander", {PLUGIN_LABEL: "true"})
    with Eviction(DEADLINE, False, scene.report) as run:
        assert run.evict(scene.holding) == ["default/holder"]
        assert scene.node()["metadata"]["labels"][PLUGIN_LABEL] == "true"


def test_nothing_is_evicted_in_vain(scene, monkeypatch):
    other = scene.pod("other", holds=True)
    static = "0123456789abcdef" * 2
    account = {"serviceAccountName": ""}
    scene.pod("static", spec=account, annotations={"kubernetes.io/config.mirror": static})
    before = scene.node()
    assert "the static pod default/static" in scene.fails(holding=lambda: {other, static})
    monkeypatch.setenv("POD_UID", scene.pod("driver", holds=True))
    assert "this very pod, default/driver" in scene.fails(force=True)
    assert scene.untouched() == {"other", "static", "driver"}
    assert scene.node() == before


def test_a_holder_that_is_not_this_nodes_is_only_named(scene):
    uid = scene.pod("elsewhere", stuck=True, node="node-b")
    assert f"with UID {uid}: node {NODE} has no such pod" in scene.fails(0)
    assert scene.untouched() == {"elsewhere"}


def test_another_cordon_stays(scene):
    scene.pod("holder", holds=True)
    scene.cluster.kubectl("cordon", NODE)
    assert scene.evict() == ["default/holder"]
    scene.lift()
    assert scene.cluster.is_cordoned()


def test_a_cordon_set_just_before_ours_stays(scene):
    scene.pod("holder", holds=True)

    def overtake(request):
        scene.cluster.kubectl("cordon", NODE)
        request.relay()

    scene.through_proxy().add("PATCH", overtake, times=1)
    scene.evict()
    assert scene.cluster.is_cordoned()
    assert scene.said("cordoned by someone else")


def test_sigterm_lifts_the_cordon(scene):
    with scene.start_stuck_run() as process:
        process.send_signal(signal.SIGTERM)
        assert f"uncordoned node {NODE}" in process.stdout.read()
    assert process.returncode == 1
    assert scene.is_clean()


@pytest.mark.parametrize("since_then", ["nothing", "uncordon", "uncordon cordon"])
def test_after_a_crash_only_our_cordon_is_lifted(scene, since_then):
    with scene.start_stuck_run() as process:
        process.kill()
    for verb in since_then.replace("nothing", "").split():
        scene.cluster.kubectl(verb, NODE)
    scene.lift()
    assert scene.cluster.is_cordoned() == (since_then == "uncordon cordon")
    assert scene.said("uncordoned") == (since_then == "nothing")
    assert ANNOTATION not in scene.node()["metadata"].get("annotations", {})


# A server in trouble.

FAULTS = {
    "503": (lambda request: request.refuse(503), "answered 503"),
    "429": (lambda request: request.refuse(429), "answered 429"),
    "dropped": (lambda request: request.drop(), "cannot be reached"),
    "lost answer": (lambda request: request.forward(), "cannot be reached"),
    "portal": (lambda request: request.reply(200, b"<html>"), "not Kubernetes'"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_of_each_request_is_retried(scene, monkeypatch, fault):
    monkeypatch.setattr(api, "FIRST_PAUSE_SECONDS", 0.01)
    act, words = FAULTS[fault]
    scene.pod("holder", holds=True)
    proxy = scene.through_proxy()
    for pattern in ("GET .*/pods", "GET .*/nodes", "PATCH", "/eviction"):
        proxy.add(pattern, act, times=2)
    with Eviction(DEADLINE, False, scene.report) as run:
        assert run.evict(scene.holding) == ["default/holder"]
        assert scene.cluster.is_cordoned()
        proxy.add("PATCH", act, times=2)
    assert scene.said(f"{words}.*retrying")
    assert scene.said("^uncordoned")
    assert scene.is_clean()


def test_retry_after_is_obeyed(scene):
    scene.pod("holder", holds=True)
    proxy = scene.through_proxy()
    proxy.add("/eviction", lambda request: request.refuse(429, {"Retry-After": 2}), times=1)
    scene.evict()
    first, second = proxy.requests("/eviction")
    assert second - first >= 2


@pytest.mark.parametrize("how", ["hang", "trickle"])
def test_a_slow_server_ends_at_the_deadline(scene, monkeypatch, how):
    monkeypatch.setattr(api, "SHORTEST_REQUEST_SECONDS", 1)
    scene.pod("holder", holds=True)
    scene.through_proxy().add("", lambda request: getattr(request, how)())
    assert f"{NODE}: the API server at {scene.proxy.url} gave no answer" in scene.fails(1)
    assert scene.is_clean()


def test_a_server_that_is_down_is_named_and_fails_no_other_verdict(scene):
    scene.pod("holder", holds=True)
    scene.through_proxy().go_down()
    assert re.search(f"{scene.proxy.url} cannot be reached.*refused", scene.fails(1))
    scene.lines.clear()
    scene.lift()
    [line] = scene.lines
    assert re.search("could not look for a cordon.*refused.*kubectl uncordon", line)


@pytest.mark.parametrize("evicted", [True, False])
def test_a_cordon_that_cannot_be_lifted_is_spoken_of(scene, monkeypatch, evicted):
    monkeypatch.setattr(eviction, "LIFT_SECONDS", 0.5)
    scene.pod("holder", holds=True)
    proxy = scene.through_proxy()

    def last_answer(request):
        proxy.add("", lambda request: request.refuse(503))
        request.relay() if evicted else request.refuse(403)

    proxy.add("/eviction", last_answer, times=1)
    everything = "\n".join([scene.fails(), *scene.lines])
    assert re.search(f"{NODE} may still be cordoned.*503.*kubectl uncordon {NODE}", everything)
    assert scene.cluster.is_cordoned()
    proxy.faults.clear()
    scene.lift()
    assert scene.is_clean()


def test_a_cordon_that_arrives_after_the_end_is_void(scene):
    scene.pod("holder", holds=True)
    proxy, delayed = scene.through_proxy(), []
    proxy.add("PATCH", delayed.append, times=1)
    assert "cannot patch nodes" in scene.fails(0)
    assert delayed[0].forward()[0] == 409
    assert scene.is_clean()


def test_a_real_denial_names_the_rule(scene):
    scene.pod("holder", holds=True)
    scene.act_as("gpuhook")
    started = time.monotonic()
    assert 'grant the verb "get" on the resource "nodes"' in scene.fails()
    assert time.monotonic() - started < DEADLINE / 2, "a denial is not retried"


def test_every_right_in_the_chart_is_needed(scene):
    rules = scene.cluster.get("ClusterRole", "gpuhook-driver")["rules"]
    rights = [(verb, *rule["resources"]) for rule in rules for verb in rule["verbs"]]
    assert len(rights) == 4
    scene.pod("holder", holds=True)
    for number, missing in enumerate(rights):
        account = f"short-of-{number}"
        others = [right for right in rights if right != missing]
        grant(scene.cluster, account, others)
        scene.act_as(account)
        message = scene.fails()
        assert 'grant the verb "{}" on the resource "{}"'.format(*missing) in message
        assert "may still be cordoned" not in json.dumps([message, scene.lines])
        assert scene.is_clean()


def grant(cluster, account, rights):
    cluster.create("ServiceAccount", account, kube.NAMESPACE)
    rules = [{"apiGroups": [""], "verbs": [verb], "resources": [name]} for verb, name in rights]
    cluster.create("ClusterRole", account, rules=rules)
    cluster.create(
        "ClusterRoleBinding",
        account,
        roleRef={"kind": "ClusterRole", "name": account},
        subjects=[{"kind": "ServiceAccount", "name": account, "namespace": kube.NAMESPACE}],
    )
    cluster.wait_for(lambda: set(rights) <= cluster.rights(account), "the rights to apply")


def test_bad_credentials_and_names(scene, monkeypatch):
    scene.pod("holder", holds=True)
    monkeypatch.setenv("NODE_NAME", "node-z")
    scene.lift()
    assert scene.said("has no node node-z; correct NODE_NAME")
    monkeypatch.setenv("NODE_NAME", NODE)
    kube.write_kubeconfig(scene.kubeconfig, "expired")
    assert "rejects the credentials (401)" in scene.fails()
    document = json.loads(scene.kubeconfig.read_text())
    del document["clusters"][0]["cluster"]["certificate-authority"]
    scene.kubeconfig.write_text(json.dumps(document))
    assert "cannot trust the API server" in scene.fails()


# The same through the bundle. No scene lets go of the simulated module, which cannot be unloaded.

OTHER_VERSION = "570.1.2"


@pytest.fixture
def prepare(host, scene):
    """Makes the driver a driver container's, and returns a function that starts the command."""
    host.uninstall()
    host.install(root="/run/nvidia/driver")

    def start(version, *options, unload_error=errno.ENOENT):
        command = ["driver", "prepare", "--evict", "--json", f"--version={version}", *options]
        return subprocess.Popen(
            [*unable_to_unload(unload_error), *command],
            env={"NODE_NAME": NODE, "KUBECONFIG": scene.kubeconfig},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start


def finish(process):
    output, complaints = process.communicate(timeout=DEADLINE)
    return process.returncode, json.loads(output), complaints


def hold_the_driver(host, scene):
    """A process with a device of the driver's open, in the cgroup of the pod default/holder."""
    # The simulated driver's nodes cannot be opened, so it is lent the major of /dev/ptmx.
    devices = Path("/proc/devices")
    devices.write_text(devices.read_text().replace("\n", "\n  5 nvidia-nvswitch0\n", 1))
    uid = scene.pod("holder")
    cgroup = Path(f"/sys/fs/cgroup/kubepods/pod{uid}")
    cgroup.mkdir(parents=True)
    host.cleanups.callback(cgroup.rmdir)
    node = os.open("/dev/ptmx", os.O_RDONLY | os.O_NOCTTY)
    process = host.cleanups.enter_context(subprocess.Popen(["sleep", "86400"], pass_fds=[node]))
    host.cleanups.callback(process.kill)
    os.close(node)
    (cgroup / "cgroup.procs").write_text(str(process.pid))
    holders = json.loads(sh(product_program("gpuhook"), "driver", "holders", "--json"))
    assert [holder["pod"] for holder in holders["processes"]] == [uid]
    return process


@pytest.mark.parametrize("is_up", [True, False], ids=["up", "down"])
@pytest.mark.parametrize(("verdict", "status"), [("reuse", 0), ("install", 0), ("host-managed", 3)])
def test_a_verdict_that_needs_no_eviction(host, scene, prepare, verdict, status, is_up):
    hold_the_driver(host, scene)
    version = host.version if verdict == "reuse" else OTHER_VERSION
    if verdict == "install":
        host.unload()
    elif verdict == "host-managed":
        host.install()
    proxy = scene.through_proxy()
    if not is_up:
        proxy.go_down()
    found, result, complaints = finish(prepare(version, "--force"))
    assert (found, result["verdict"]) == (status, verdict)
    assert [line for _, line in proxy.seen if not line.startswith("GET /api/v1/nodes/")] == []
    assert is_up or "could not look for a cordon" in complaints
    assert scene.untouched() == {"holder"}


@pytest.mark.parametrize(
    ("code", "words"), [(403, 'grant the verb "create"'), (429, "answered 429"), (503, "503")]
)
def test_the_command_says_why_the_server_stopped_it(host, scene, prepare, code, words):
    hold_the_driver(host, scene)
    # Longer than the timeout, which then need not be waited out.
    refusal = (code, {"Retry-After": 10 * DEADLINE})
    scene.through_proxy().add("/eviction", lambda request: request.refuse(*refusal))
    status, result, complaints = finish(prepare(OTHER_VERSION, f"--timeout={DEADLINE}"))
    assert (status, result["verdict"]) == (4, "busy")
    assert words in result["message"]
    assert f"uncordoned node {NODE}" in complaints
    assert scene.is_clean()


def test_the_command_keeps_a_pod_with_no_controller_until_told(host, scene, prepare):
    hold_the_driver(host, scene)
    scene.cluster.patch("Pod", "holder", {"metadata": {"ownerReferences": None}})
    status, result, _ = finish(prepare(OTHER_VERSION, "--force", "--delete-emptydir-data"))
    assert status == 4 and "pod default/holder has no controller" in result["message"]
    assert scene.untouched() == {"holder"} and scene.is_clean()
    result = finish(prepare(OTHER_VERSION, "--evict-unmanaged", "--timeout=0"))[1]
    assert result["evicted"] == ["default/holder"]


def test_nothing_is_evicted_for_an_unload_that_would_be_refused(host, scene, prepare):
    hold_the_driver(host, scene)
    proxy = scene.through_proxy()
    process = prepare(OTHER_VERSION, "--force", unload_error=errno.EPERM)
    assert "CAP_SYS_MODULE" in process.communicate(timeout=DEADLINE)[1]
    assert process.returncode == 1
    assert [line.split()[0] for _, line in proxy.seen] == ["GET"]
    assert scene.untouched() == {"holder"}


def test_the_command_reports_all_that_happened_before_it_failed(host, scene, prepare):
    hold_the_driver(host, scene)
    proxy = scene.through_proxy()

    def evict_and_lose_rights(request):
        proxy.add("nodes|pods", lambda request: request.refuse(403))
        request.relay()

    proxy.add("/eviction", evict_and_lose_rights, times=1)
    host.cleanups.callback(os.remove, "/var/lib/gpuhook/cordon.json")
    status, result, complaints = finish(prepare(OTHER_VERSION))
    assert (status, result["evicted"]) == (4, ["default/holder"])
    assert "not allowed to list pods" in result["message"]
    assert f"kubectl uncordon {NODE}" in complaints


def test_an_error_after_the_eviction_still_tells_what_was_evicted(host, scene, prepare):
    holder = hold_the_driver(host, scene)
    process = prepare(OTHER_VERSION, unload_error=errno.EIO)
    assert any("waiting for pod default/holder" in line for line in process.stderr)
    holder.kill()
    status, result, complaints = finish(process)
    assert (status, result["verdict"], result["evicted"]) == (1, "busy", ["default/holder"])
    assert "cannot unload" in result["message"] and result["message"] in complaints
    assert scene.is_clean()


def test_the_command_lifts_its_cordon_on_sigterm(host, scene, prepare):
    hold_the_driver(host, scene)
    process = prepare(OTHER_VERSION)
    assert any("waiting for pod default/holder" in line for line in process.stderr)
    assert scene.cluster.is_cordoned()
    process.terminate()
    status, result, _ = finish(process)
    assert status == 4 and "stopped by SIGTERM" in result["message"]
    assert scene.is_clean()
