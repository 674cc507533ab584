"""Eviction against an API server in memory, for the moments that a real one cannot be caught in."""

import contextlib
import http.server
import json
import signal
import threading
import time

import httpx2
import pytest

from hook.config import Config
from hook.errors import UnavailableError
from hook.kube import api, cordon, credentials, eviction, identity
from hook.kube.api import Api, Call, KubeError
from hook.kube.cordon import ANNOTATION, PAUSED, Cordon, Mark
from hook.kube.eviction import Eviction
from hook.kube.pods import Consent
from hook.kube.stopping import Stopped
from hook.upgrade import prepare
from hook.upgrade.operator import operands

NODE = "node-a"
LABEL = "nvidia.com/gpu.deploy.dcgm"
PATIENCE = 60


def status(code, message="not now"):
    return httpx2.Response(code, json={"kind": "Status", "message": message})


def merge(target, patch):
    for key, value in patch.items():
        if isinstance(value, dict):
            merge(target.setdefault(key, {}), value)
        elif value is None:
            target.pop(key, None)
        else:
            target[key] = value


class Server:
    def __init__(self):
        metadata = {"resourceVersion": "1", "annotations": {}, "labels": {LABEL: "true"}}
        self.node = {"kind": "Node", "metadata": metadata, "spec": {}}
        self.pods, self.seen, self.lines = {}, [], []
        self.fault = lambda line: None
        self.is_protected = lambda name: False

    def add(self, name, ready=True, spec=(), **metadata):
        metadata.setdefault("ownerReferences", [{"kind": "ReplicaSet", "controller": True}])
        self.pods[name] = {
            "metadata": {"namespace": "ml", "name": name, "uid": name, **metadata},
            "spec": dict(spec),
            "status": {"conditions": [{"type": "Ready", "status": str(ready)}]},
        }

    def answer(self, request):
        self.seen.append(line := f"{request.method} {request.url}")
        if response := self.fault(line):
            return response
        if "/eviction" in line:
            name = json.loads(request.content)["metadata"]["name"]
            if self.is_protected(name):
                return status(429, "it would violate the pod's disruption budget")
            if "dryRun" not in line:
                del self.pods[name]
        elif request.method == "DELETE":
            del self.pods[request.url.path.rpartition("/")[2]]
        elif "/pods" in line:
            items = list(self.pods.values()) if NODE in line else []
            if selector := request.url.params.get("labelSelector"):
                items = [pod for pod in items if selector in pod["metadata"].get("labels", ())]
            return httpx2.Response(200, json={"kind": "PodList", "items": items})
        elif "/nodes" in line:
            if NODE not in line:
                return status(404)
            if request.method == "PATCH":
                merge(self.node, json.loads(request.content))
                self.node["metadata"]["resourceVersion"] += "1"
            return httpx2.Response(200, json=self.node)
        return status(201)

    def run(self, timeout=PATIENCE, force=False, **consent):
        return Eviction(timeout, force, self.lines.append, Consent(**consent))

    def evict(self, timeout=PATIENCE, force=False, **consent):
        with self.run(timeout, force, **consent) as run:
            return run.evict(lambda: set(self.pods))

    def crash(self, pause=False):
        hold, deadline = Cordon(Api(print), NODE, lambda _: None), time.monotonic() + PATIENCE
        hold.set(deadline)
        if pause:
            hold.pause([LABEL], deadline)

    def lift(self, timeout=PATIENCE):
        with self.run(timeout) as run:
            run.lift_stale_cordon()

    def is_clean(self):
        is_marked = ANNOTATION in self.node["metadata"]["annotations"] or cordon.remembered()
        return not is_marked and not self.node["spec"]


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = Server()
    client = httpx2.Client(
        base_url="http://127.0.0.1:1", transport=httpx2.MockTransport(server.answer)
    )
    monkeypatch.setattr(credentials, "connect", lambda: client)
    monkeypatch.setattr(identity, "own_pod_uid", lambda: "")
    monkeypatch.setattr(cordon, "MARKER", str(tmp_path / "lib/cordon.json"))
    monkeypatch.setattr(eviction, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(eviction, "BUDGET_POLL_SECONDS", 0)
    monkeypatch.setattr(api, "FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(api, "REQUEST_SECONDS", PATIENCE)
    monkeypatch.setattr(api, "SHORTEST_REQUEST_SECONDS", PATIENCE)
    monkeypatch.setenv("NODE_NAME", NODE)
    return server


def test_a_signal_during_an_event_stops_the_run(server, monkeypatch):
    def post(_api, _node, reason, *_, **__):
        if reason == "GPUDriverCordoned":
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(eviction.events, "post", post)
    server.add("holder")
    with pytest.raises(Stopped, match="SIGTERM"):
        server.evict()
    assert "holder" in server.pods
    assert server.is_clean()


def test_a_signal_during_the_look_for_an_old_cordon_stops_the_run(server, monkeypatch):
    server.crash()
    monkeypatch.setattr(Cordon, "lift", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Stopped):
        server.lift()
    assert f"kubectl uncordon {NODE}" in server.lines[-1]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_hang_up_under_nohup_stops_nothing(server, request):
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, earlier))
    server.add("holder")
    with server.run() as run:
        assert run.evict(lambda: signal.raise_signal(signal.SIGHUP) or set(server.pods))


@pytest.mark.parametrize("is_own_node", [False, True])
@pytest.mark.parametrize("evicts", [False, True])
def test_a_pod_lifts_no_other_nodes_cordon(server, monkeypatch, tmp_path, evicts, is_own_node):
    server.crash()
    (tmp_path / "lib/cordon.json").unlink()
    monkeypatch.setattr(identity, "own_pod_uid", lambda: "driver")
    server.add("driver" if is_own_node else "stranger")
    try:
        with server.run() as run:
            run.evict(set) if evicts else run.lift_stale_cordon()
    except KubeError as error:
        server.lines.append(str(error))
    assert bool(server.node["spec"]) == ("set NODE_NAME" in server.lines[-1]) != is_own_node
    assert cordon.remembered() is None


@pytest.mark.parametrize("force", [False, True])
def test_an_outage_at_the_deadline_hides_no_reason_and_stops_no_force(server, force):
    server.add("kept")
    server.is_protected = lambda name: True
    outages = [httpx2.Response(503, headers={"Retry-After": "3600"})]
    server.fault = lambda line: "resourceVersion=0" in line and outages and outages.pop()
    if force:
        # In the first round, so that no slow machine misses it.
        server.fault = lambda line: "/eviction" in line and outages and outages.pop()
        started = time.monotonic()
        assert server.evict(1, force) == ["ml/kept"]
        assert time.monotonic() - started >= 1, "nothing is deleted before the deadline"
    else:
        reasons = r"ml/kept: a disruption budget.*answered 503.*--force"
        with pytest.raises(KubeError, match=reasons) as caught:
            server.evict()
        assert f"after {PATIENCE} s" not in str(caught.value), "it gave up early"
        assert str(caught.value).count("kubernetes error") == 1
        assert sum("/events" in line for line in server.seen) == 3
    assert not outages
    assert server.is_clean()


@pytest.mark.parametrize(
    ("verb", "left", "seconds"),
    [
        ("get", 300, 10),
        ("create", 300, 35),
        ("delete", eviction.DELETE_SECONDS, 15),
        ("patch", eviction.LIFT_SECONDS, 12),
        ("patch", 3, 3),
        ("patch", -1, 2),
    ],
)
def test_a_write_outlasts_a_webhook_and_leaves_time_for_a_retry(verb, left, seconds):
    assert api.attempt_seconds(Call(verb, "pods"), left) == seconds


def test_a_policy_that_forbids_the_cordon_is_not_taken_for_a_missing_right(server):
    server.add("holder")
    said = "nodes \"node-a\" is forbidden: ValidatingAdmissionPolicy 'p' with binding 'b' denied"
    server.fault = lambda line: "PATCH" in line and status(403, said)
    with pytest.raises(KubeError, match="have that webhook or policy let this account through"):
        server.evict()


def test_force_does_not_pass_over_a_node_that_does_not_exist(server, monkeypatch):
    server.add("holder")
    monkeypatch.setenv("NODE_NAME", "typo")
    with pytest.raises(KubeError, match="no node typo; correct NODE_NAME"):
        server.evict(0, force=True)


def test_force_does_not_pass_over_a_node_that_is_not_our_pods(server, monkeypatch):
    server.add("holder")
    monkeypatch.setattr(identity, "own_pod_uid", lambda: "driver")
    with pytest.raises(KubeError, match=f"this pod is not on node {NODE}"):
        server.evict(0, force=True)
    assert all(line.startswith("GET") for line in server.seen)
    server.add("driver")
    with server.run() as run:
        assert run.evict(lambda: server.pods.keys() - {"driver"}) == ["ml/holder"]


@pytest.mark.parametrize("code", [403, 503, None])
def test_a_run_that_fails_early_lifts_an_old_cordon(server, code):
    server.crash(pause=True)
    server.add("static", annotations={"kubernetes.io/config.mirror": "static"})
    server.fault = lambda line: code and "/pods" in line and status(code)
    with pytest.raises(KubeError, match=str(code or "static pod")):
        server.evict(0)
    assert server.is_clean()
    assert server.node["metadata"]["labels"][LABEL] == "true"


def test_a_run_that_cannot_read_the_node_speaks_of_an_old_cordon(server):
    server.crash()
    server.fault = lambda line: status(503)
    with pytest.raises(KubeError):
        server.evict(0)
    assert f"kubectl uncordon {NODE}" in server.lines[-1]


@pytest.mark.parametrize("is_another_at_work", [False, True])
def test_with_no_verdict_only_a_dead_runs_cordon_is_lifted(
    server, monkeypatch, capfd, is_another_at_work
):
    def judge(*_):
        raise UnavailableError("still loading")

    monkeypatch.setattr(prepare, "judge", judge)
    monkeypatch.setattr(prepare.gate, "is_changing", lambda: is_another_at_work)
    server.crash()
    options = prepare.Options("1.2", PATIENCE, evict=True)
    with pytest.raises(UnavailableError):
        prepare.carry_out(Config(), options, pytest.fail)
    assert server.is_clean() != is_another_at_work
    assert ("may still be cordoned" in capfd.readouterr().err) == is_another_at_work


@pytest.mark.parametrize("has_crashed", [True, False])
def test_the_server_is_waited_for_only_if_a_cordon_is_known(server, has_crashed):
    if has_crashed:
        server.crash()
    faults = [status(503) for _ in range(3)]
    server.fault = lambda line: faults and faults.pop()
    server.lift()
    assert len(faults) == (0 if has_crashed else 2)
    assert server.is_clean()


def test_a_refused_cordon_is_not_remembered(server):
    server.add("holder")
    server.fault = lambda line: "PATCH" in line and status(403)
    with pytest.raises(KubeError, match="403"):
        server.evict()
    assert server.is_clean()


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', Mark(True).encode().replace("1", "2")])
def test_a_damaged_marker_is_no_marker(server, tmp_path, text):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/cordon.json").write_text(text)
    assert cordon.remembered() is None


@pytest.mark.parametrize("is_ours", [True, False])
@pytest.mark.parametrize("evicts", [True, False])
def test_the_advice_undoes_only_what_is_ours(server, monkeypatch, is_ours, evicts):
    monkeypatch.setattr(eviction, "LIFT_SECONDS", 0)
    server.node["spec"]["unschedulable"] = not is_ours
    server.crash(pause=True)
    server.fault = lambda line: "PATCH" in line and status(503)
    try:
        server.evict(0) if evicts else server.lift(0)
    except KubeError as error:
        server.lines.append(str(error))
    assert server.node["metadata"]["labels"][LABEL] == PAUSED
    assert f"kubectl label --overwrite node {NODE} {LABEL}=true" in server.lines[-1]
    assert ("uncordon" in server.lines[-1]) == is_ours


@pytest.mark.parametrize("force", [False, True])
def test_a_protected_holder_spares_the_others_unless_forced(server, monkeypatch, force):
    monkeypatch.setattr(eviction, "FORCE_SECONDS", 0)
    server.add("free")
    server.add("kept")
    server.is_protected = "kept".__eq__
    with contextlib.nullcontext() if force else pytest.raises(KubeError, match="left running"):
        server.evict(0, force)
    assert ("free" in server.pods) != force


def test_an_unready_holder_goes_first_since_a_budget_may_wait_for_its_replacement(server):
    server.add("healthy")
    server.add("sick", ready=False)
    server.is_protected = lambda name: name == "healthy" and "sick" in server.pods
    assert server.evict() == ["ml/healthy", "ml/sick"]


def test_a_webhook_that_takes_no_dry_run_stops_nothing(server):
    said = 'admission webhook "w.example.com" does not support dry run'
    server.add("a")
    server.add("b")
    server.fault = lambda line: "dryRun" in line and status(400, said)
    assert server.evict() == ["ml/a", "ml/b"]


@pytest.mark.parametrize("owner", ["ReplicaSet", "DaemonSet"])
def test_a_cached_list_serves_only_for_waiting(server, owner):
    server.add("holder", ownerReferences=[{"kind": owner, "controller": True}])
    refusals = [True]
    server.is_protected = lambda name: refusals and refusals.pop()
    server.evict()
    cached = ["resourceVersion=0" in line for line in server.seen if "/pods?" in line]
    assert cached == [False, owner != "DaemonSet"]


EMPTYDIR = {"volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}]}


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(
    ("traits", "consent", "words"),
    [
        ({"ownerReferences": []}, "unmanaged", "no controller.*--evict-unmanaged"),
        ({"ownerReferences": [{"kind": "ConfigMap"}]}, "unmanaged", "no controller"),
        ({"spec": EMPTYDIR}, "emptydir_data", "emptyDir data.*--delete-emptydir-data"),
    ],
)
def test_a_pod_that_would_lose_something_keeps_every_holder(server, traits, consent, words, force):
    server.add("a-plain-one")
    server.add("precious", **traits)
    with pytest.raises(KubeError, match=f"pod ml/precious .*{words}"):
        server.evict(0, force, **{"unmanaged": True, "emptydir_data": True, consent: False})
    assert all(line.startswith("GET") for line in server.seen)
    assert server.evict(**{consent: True}) == ["ml/a-plain-one", "ml/precious"]


def test_a_pod_that_is_going_anyway_is_waited_for(server):
    server.add("going", spec=EMPTYDIR, ownerReferences=[], deletionTimestamp="now")
    with pytest.raises(KubeError, match="it is terminating"):
        server.evict(0)


def test_a_holder_outside_the_selector_keeps_every_holder(server):
    server.add("chosen", labels={"batch": ""})
    server.add("other")
    with pytest.raises(KubeError, match="'batch' does not select: ml/other;"):
        server.evict(selector="batch")
    del server.pods["other"]
    assert server.evict(selector="batch") == ["ml/chosen"]


def test_nobody_goes_while_a_holder_has_no_pod_to_evict(server):
    server.add("holder")
    with pytest.raises(KubeError, match="ml/holder: it is left running"), server.run(0) as run:
        run.evict(lambda: {"holder", "orphan"})
    assert "holder" in server.pods


def test_any_label_comes_back_as_it_was_after_a_kill(server):
    labels = server.node["metadata"]["labels"]
    labels |= {"example.com/own": "v2", f"{LABEL}-exporter": "false", "example.com/empty": ""}
    before = dict(labels)
    hold = Cordon(Api(print), NODE, lambda _: None)
    hold.pause([*labels, "example.com/absent"], time.monotonic() + PATIENCE)
    assert labels == {**before, LABEL: PAUSED, "example.com/own": f"v2_{PAUSED}"}
    assert json.loads(server.node["metadata"]["annotations"][ANNOTATION])["paused"] == [LABEL]
    server.lift()
    assert labels == before and server.is_clean()


def test_the_dra_plugin_outlasts_the_claims_of_evicted_pods(server, monkeypatch):
    labels = server.node["metadata"]["labels"]
    labels[operands.DRA_PLUGIN_LABEL] = "true"
    server.add("claimant")
    seen = []

    def sleep(_):
        seen.append(labels[operands.DRA_PLUGIN_LABEL])
        server.pods["claimant"]["status"]["phase"] = "Failed"

    with server.run() as run:
        run.evict(lambda: set(server.pods))
        server.add("claimant", spec={"resourceClaims": [{"name": "gpu"}]}, deletionTimestamp="now")
        monkeypatch.setattr(time, "sleep", sleep)
        operands.Operands(run, "").stop_dra_plugin()
        assert (seen, labels[operands.DRA_PLUGIN_LABEL]) == (["true"], PAUSED)


def test_an_operand_that_is_stuck_costs_the_node_no_driver(server, monkeypatch):
    warnings = []
    monkeypatch.setattr(operands, "STOP_SECONDS", 0)
    monkeypatch.setattr(operands.log, "warning", lambda _, message: warnings.append(message))
    server.add(
        "dcgm", spec={"nodeSelector": {LABEL: "true"}}, ownerReferences=[{"kind": "DaemonSet"}]
    )
    with server.run() as run:
        operands.Operands(run, "").stop_clients()
    assert warnings == ["going on, though ml/dcgm did not stop in 0 s"]
    assert server.is_clean()


class EchoToken(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps({"kind": "Echo", "sent": self.headers["Authorization"]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def sent_as(tmp_path, monkeypatch):
    """Over a socket, since it is the HTTP library that refuses a header."""
    monkeypatch.setattr(api, "REQUEST_SECONDS", PATIENCE)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    monkeypatch.setenv("no_proxy", "*")

    def send(user):
        cluster = {"server": f"http://127.0.0.1:{echo.server_port}"}
        document = {
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": user}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        }
        (tmp_path / "config").write_text(json.dumps(document))
        return Api(print).send(Call("get", "nodes"), time.monotonic() + PATIENCE, False)["sent"]

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), EchoToken) as echo:
        threading.Thread(target=echo.serve_forever, args=(0.02,), daemon=True).start()
        yield send
        echo.shutdown()


def plugin(output, version="v1beta1", check="true"):
    arguments = ["-c", f'{check} && printf %s "$0"', output]
    api_version = f"client.authentication.k8s.io/{version}"
    return {"exec": {"apiVersion": api_version, "command": "/bin/sh", "args": arguments}}


def test_a_token_is_sent_without_its_newline(sent_as):
    assert sent_as({"token": " made-up\r\n"}) == "Bearer made-up"


def test_a_v1_plugin_is_told_its_version(sent_as):
    check = """echo "$KUBERNETES_EXEC_INFO" | grep -q 'k8s.io/v1"'"""
    assert sent_as(plugin('{"status": {"token": "made-up"}}', "v1", check)) == "Bearer made-up"


@pytest.mark.parametrize(
    "user",
    [
        {"token": "SECRET\nmade-up"},
        *map(plugin, ["[]", "null", "{}", "SECRET", r'{"status": {"token": "SECRET\n"}}']),
    ],
)
def test_an_unusable_token_is_named_and_not_shown(sent_as, user):
    with pytest.raises(KubeError, match="gives no token") as caught:
        sent_as(user)
    assert "SECRET" not in str(caught.value)
