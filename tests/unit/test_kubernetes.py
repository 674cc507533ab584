import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hook import __version__
from hook.errors import ConfigError, InputError
from hook.kube import api, cordon, credentials, identity
from hook.kube.cordon import Mark
from tests import damage

CHART = Path(__file__).parents[2] / "packaging/helm/gpuhook"
KUBECONFIG = """\
apiVersion: v1
current-context: lab
clusters:
- name: lab
  cluster: {server: "https://127.0.0.1:1"}
contexts:
- name: lab
  context: {cluster: lab, user: lab}
users:
- name: lab
  user:
    token: secret-token
"""
junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "lab", "x:/", "\0"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["name", "user"]), inner),
    max_leaves=4,
)


def test_the_chart_has_the_products_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__


@given(st.booleans(), st.lists(st.text().map(cordon.OPERAND_PREFIX.__add__)), st.text())
def test_a_mark_is_read_back(cordoned, paused, since):
    mark = Mark(cordoned, tuple(paused), since)
    assert cordon.parse_mark(mark.encode()) == mark


OPERANDS = ("nvidia.com/gpu.deploy.dcgm", "nvidia.com/gpu.deploy.validator")
labels = st.sampled_from([OPERANDS[0], "nvidia.com/gpu.present", "kubernetes.io/os"])


@given(damage.document(json.loads(Mark(True, OPERANDS, "now").encode()), labels | junk))
def test_an_edited_mark_can_name_no_other_label(document):
    if mark := cordon.parse_mark(json.dumps(document)):
        assert mark.paused == tuple(document["paused"])
        assert {*mark.paused} <= {*OPERANDS}


@pytest.mark.parametrize("text", ["", "true", "[" * 100000, Mark().encode().replace("1", "2")])
def test_a_foreign_mark_is_not_ours(text):
    assert cordon.parse_mark(text) is None


@given(st.integers(0, 10**9 - 1), st.text() | st.integers().map(str))
def test_retry_after_is_a_pause(seconds, text):
    assert api.retry_after({"retry-after": str(seconds)}) == seconds
    assert 0 <= api.retry_after({"retry-after": text}) < 1e9


@given(st.uuids().map(str), st.uuids().map(str))
def test_the_own_pod_is_told_from_the_nodes_other_pods(own, other):
    mounts = (
        f"1 2 0:1 / /host/var/lib/kubelet/pods/{other}/volumes/x rw - tmpfs tmpfs rw\n"
        f"3 4 8:1 /var/lib/kubelet/pods/{own}/etc-hosts /etc/hosts rw - ext4 /dev/sda1 rw\n"
    )
    assert identity.pod_uid_in(mounts) == own
    assert identity.pod_uid_in(mounts.splitlines()[0]) == ""


@pytest.mark.parametrize("name", ["", "../pods", "a b", "a?watch=1", "x" * 254])
def test_a_bad_node_name_is_refused(monkeypatch, name):
    monkeypatch.setenv("NODE_NAME", name)
    with pytest.raises(InputError, match="NODE_NAME"):
        identity.node_name()


def connect(monkeypatch, *paths):
    monkeypatch.setenv("KUBECONFIG", ":".join(map(str, paths)))
    return credentials.connect()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_kubeconfig_as_editors_save_it(tmp_path, monkeypatch, encoding):
    (tmp_path / "config").write_bytes(KUBECONFIG.replace("\n", "  \r\n").encode(encoding))
    assert connect(monkeypatch, tmp_path / "config").base_url == "https://127.0.0.1:1"


def test_the_first_of_several_kubeconfigs_wins(tmp_path, monkeypatch):
    (tmp_path / "a").write_text("clusters: [{name: lab, cluster: {server: 'https://127.0.0.1:2'}}]")
    (tmp_path / "b").write_text(KUBECONFIG)
    client = connect(monkeypatch, tmp_path / "missing", tmp_path / "a", tmp_path / "b")
    assert client.base_url == "https://127.0.0.1:2"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (None, "No such file"),
        ("", "not a kubeconfig"),
        (KUBECONFIG.replace("token: secret-token", "token: [secret-token"), "not valid YAML"),
        (KUBECONFIG.replace("current-context: lab", "current-context: x"), "'x' not found"),
        (KUBECONFIG.replace("user: lab", "user: x"), "'x' is missing"),
        (KUBECONFIG.replace("https://", ""), "must begin with https://"),
        (KUBECONFIG.replace('server: "https://127.0.0.1:1"', ""), "must begin with https://"),
        ("#" * (credentials.SIZE_LIMIT + 1), "larger than the limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_kubeconfig_is_named_without_its_secrets(tmp_path, monkeypatch, text, reason):
    if text is not None:
        (tmp_path / "config").write_text(text)
    with pytest.raises(ConfigError, match=f"cannot use KUBECONFIG .*{reason}") as caught:
        connect(monkeypatch, tmp_path / "config")
    assert "secret-token" not in str(caught.value)


# Damage to these parts need not stop it from being used.
OPTIONAL = {"kind": "Config", "preferences": {"colors": True}, "extensions": [{"name": "x"}]}


@given(damage.document(yaml.safe_load(KUBECONFIG) | OPTIONAL, junk))
def test_any_kubeconfig_is_used_or_refused(tmp_path_factory, document):
    path = tmp_path_factory.mktemp("kube") / "config"
    path.write_text(json.dumps(document))
    with pytest.MonkeyPatch.context() as monkeypatch:
        try:
            assert connect(monkeypatch, path).base_url == "https://127.0.0.1:1"
        except ConfigError as error:
            assert str(path) in str(error) and "secret-token" not in str(error)


def test_the_users_own_kubeconfig_is_never_taken_unasked(tmp_path, monkeypatch):
    (tmp_path / ".kube").mkdir()
    (tmp_path / ".kube/config").write_text(KUBECONFIG)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(ConfigError, match="no Kubernetes credentials"):
        connect(monkeypatch)
