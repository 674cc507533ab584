"""Reading CDI specs, and the command lines of nvidia-ctk and nvidia-cdi-hook."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hook.cdi import generate, specs
from hook.cli.nvidia_ctk import config, nvidia_ctk, respell
from hook.config import Config, cdi_parse, parse
from hook.config.schema import KEYS
from hook.entry import cdi_hook
from hook.errors import InputError
from tests import damage

names = st.lists(
    st.from_regex(r"[0-9]:?[0-9]?[0-9]|no|1e3", fullmatch=True), min_size=1, unique=True
)
anything = st.recursive(
    st.none() | st.integers() | st.sampled_from(["a/b", "/x", ""]),
    lambda inner: (
        st.lists(inner)
        | st.dictionaries(st.sampled_from(["kind", "cdiVersion", "devices", "name"]), inner)
    ),
)


def spec_of(device_names):
    devices = [{"name": name, "containerEdits": {"env": ["A=1"]}} for name in device_names]
    return {"cdiVersion": "0.5.0", "kind": "a.com/b", "devices": devices}


@given(names, st.sampled_from(["yaml", "json"]), st.sampled_from([b"", b"\xef\xbb\xbf"]))
def test_names_stay_text(device_names, syntax, mark):
    data = generate.render(spec_of(device_names), syntax)
    assert yaml.safe_load(data) == spec_of(device_names)
    saved = mark + data.replace(b"\n", b"\r\n")
    assert [*cdi_parse.parse(saved, "f").devices] == device_names


EDITS = {
    "mounts": [{"hostPath": "/lib/a", "containerPath": "/a"}],
    "hooks": [{"hookName": "prestart", "path": "/bin/b", "timeout": 5}],
    "deviceNodes": [{"path": "/dev/c", "major": 195, "fileMode": 0o666}],
}
SPEC = {**spec_of(["0", "all"]), "containerEdits": EDITS}


@given(damage.document(SPEC, anything))
def test_any_document_is_a_spec_or_has_a_reason(document):
    spec = cdi_parse.parse(json.dumps(document).encode(), "f")
    if spec.problem:
        assert document != SPEC and not spec.devices
    else:
        assert [*spec.devices] == [one["name"] for one in document["devices"]] != []
        for node in spec.common.get("deviceNodes", ()):
            assert type(node["path"]) is str and type(node.get("major", 0)) is int


@given(damage.text(yaml.safe_dump(SPEC).encode(), st.binary(max_size=1)))
def test_any_file_is_a_spec_or_has_a_reason(data):
    spec = cdi_parse.parse(data, "f")
    assert spec.problem.isprintable() and bool(spec.problem) != bool(spec.devices)
    assert all(name.encode() in data for name in spec.devices)


@pytest.mark.parametrize("mode", ["438", "0666", "0o666", "0x1b6"])
def test_numbers_are_read_as_yaml_has_them(mode):
    data = yaml.safe_dump(SPEC).replace("438", mode).encode()
    assert cdi_parse.parse(data, "f").common == EDITS


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("fileMode", "permisions", "unknown field 'permisions'"),
        ("0.5.0", "9.0.0", "needs a cdiVersion"),
        ("prestart", "precreate", "a hook needs"),
        ("195", "big", "major cannot be 'big'"),
        ("A=1", "A", "NAME=VALUE"),
    ],
)
def test_a_spec_that_engines_ignore_still_claims_our_kind(old, new, problem):
    text = yaml.safe_dump(SPEC).replace(old, new)
    assert cdi_parse.parse(text.encode(), "f").kind == ""
    spec = cdi_parse.parse(text.replace("a.com/b", "nvidia.com/gpu").encode(), "f")
    assert spec.kind == "nvidia.com/gpu" and problem in spec.problem


def test_a_later_directory_wins_and_a_conflict_hides(tmp_path):
    layout = {"etc/a.json": "012", "etc/b.yaml": "2", "run/a.json": "12", "run/c.yml": "9"}
    for name, device_names in layout.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(spec_of(device_names)))
    (tmp_path / "run/bad.yaml").write_text("a: 1\n b: [")
    listing = specs.survey([f"{tmp_path}/etc", f"{tmp_path}/run"])
    assert listing.devices == {
        "a.com/b=0": f"{tmp_path}/etc/a.json",
        "a.com/b=1": f"{tmp_path}/run/a.json",
    }
    assert "ignored: line 2" in listing.problems[0] and "same devices" in listing.problems[1]


@given(st.lists(st.tuples(st.sampled_from(["-", "--"]), st.booleans(), st.text())))
def test_hook_flags_in_every_spelling(flags):
    args = [
        word
        for dashes, joined, value in flags
        for word in ([f"{dashes}link={value}"] if joined else [f"{dashes}link", value])
    ]
    assert cdi_hook.parse_flags("create-symlinks", args)["link"] == [flag[2] for flag in flags]


@given(st.sampled_from(["-", "--"]), st.text(), st.sampled_from(["", "=true", "=F", "=0", "=1"]))
def test_go_flags_keep_their_values(dashes, value, truth):
    args = ["runtime", "configure", f"{dashes}config={value}", f"{dashes}dry-run{truth}"]
    switch = ["--dry-run"] * (truth not in ("=F", "=0"))
    assert [*respell(nvidia_ctk, args)] == ["runtime", "configure", "--config", value, *switch]


@given(st.sampled_from([*KEYS]), st.text("/ab:,1. ") | st.sampled_from(["true", "cpu", "all"]))
def test_an_assignment_is_refused_or_can_be_read_back(key, text):
    try:
        name, value = config.parse_assignment(f"{key}={text}")
    except InputError as error:
        assert key in str(error)
        return
    document = config.defaults("f")
    document.put(tuple(name.split(".")), value)
    assert parse.parse(document.to_bytes(), "f")["warnings"] == []


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("disable-require", True),
        ("nvidia-container-runtime.runtimes=crun:runc", ["crun", "runc"]),
        ("nvidia-container-runtime.runtimes=crun,runc", ["crun", "runc"]),
        ("nvidia-container-cli.user=root:video", "root:video"),
        ("gpuhook.wait-seconds=1.5", 1.5),
    ],
)
def test_assignments(assignment, value):
    assert config.parse_assignment(assignment)[1] == value


def test_the_default_file_means_the_defaults():
    settings = parse.parse(config.defaults("f").to_bytes(), "f")
    assert Config(**settings | {"origins": Config().origins}) == Config()
