import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hook import jsonio, oci
from hook.config import Config
from hook.entry import runtime_args
from hook.errors import GpuhookError, InputError, printable
from hook.request import builder, environment
from hook.request.model import HOOK, Untouched
from tests import damage

KEYS = ("process", "env", "args", "mounts", "capabilities", "bounding", "pid", "bundle", "source")
documents = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
    | st.just("NVIDIA_VISIBLE_DEVICES=0"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=10,
)


@given(documents, st.sampled_from(["", "\ufeff", " \r\n"]))
def test_json_agrees_with_the_library(document, lead):
    assert (
        jsonio.loads((lead + json.dumps(document, ensure_ascii=False) + "\r\n").encode())
        == document
    )
    assert json.loads(jsonio.dumps(document)) == document


JSON = '{"a": [-10.5e1, true, null], "\\u00e9 b\\n": {"c": ""}}'


@given(damage.text(JSON, st.text('{}[]",:\\u01.e- \n', max_size=1) | st.just("NaN")))
def test_json_refuses_what_the_library_refuses(text):
    try:
        expected = json.loads(text, parse_constant=int)
    except ValueError:
        with pytest.raises(ValueError):
            jsonio.loads(text.encode())
    else:
        assert jsonio.loads(text.encode()) == expected


STATE = {"ociVersion": "1.0.2", "id": "web", "status": "creating", "pid": 5, "bundle": "/b"}


@given(damage.document(STATE, documents | st.sampled_from([0, 7, 2**31, True, "/c", "c"])))
def test_any_state_is_sound_or_an_input_error(document):
    try:
        state = oci.parse_state(json.dumps(document).encode())
    except InputError as error:
        assert "prestart or createRuntime hook" in str(error)
        assert not isinstance(document, dict) or (
            (repr(document.get("pid")), document.get("bundle")) != ("5", "/b")
        )
    else:
        assert (state.pid, state.bundle) == (document["pid"], document["bundle"])
        assert type(state.pid) is int and 0 < state.pid < 2**31
        assert state.bundle.startswith("/")


def test_an_old_runtimes_state():
    assert oci.parse_state(b'{"id": "a", "pid": 5, "bundlePath": "/b"}') == oci.State("a", 5, "/b")


BY_VARIABLE = "NVIDIA_VISIBLE_DEVICES=0"
BY_MOUNT = {"source": "/dev/null", "destination": "/var/run/nvidia-container-devices/1"}
PROCESS = {
    "args": ["sh"],
    "env": ["PATH=/bin", BY_VARIABLE],
    "capabilities": {"bounding": ["CAP_SYS_ADMIN"]},
}


@given(
    damage.document({"process": PROCESS, "mounts": [{"source": "proc"}]}, documents)
    | damage.document({"process": PROCESS, "mounts": [BY_MOUNT]}, documents)
)
def test_any_spec_gives_a_request_or_a_clear_error(document):
    try:
        spec = oci.Spec(json.dumps(document).encode(), "/b", "/b/config.json")
        asked = builder.build(environment.read(spec, HOOK), Config(accept_volume_mounts=True))
    except Untouched:
        asked = None
    except GpuhookError as error:
        assert "/b/config.json" in str(error)
        return
    if BY_MOUNT in (document.get("mounts") or []):
        assert asked.devices == ("1",)
    elif BY_VARIABLE in ((document.get("process") or {}).get("env") or []):
        assert asked.devices == ("0",)
    else:
        assert asked is None


@given(st.text())
def test_printable_text_is_one_inert_line(text):
    assert printable(text).isprintable()
    assert printable(printable(text)) == printable(text)


words = st.sampled_from(["create", "run", "update", "x", "/a b", "--bundle", "-b"])


def spellings(name, value):
    return st.sampled_from([[f"--{name}", value], [f"--{name}={value}"], [f"-{name}", value]])


@given(st.data(), words, words, words, st.sampled_from(runtime_args.CREATING_VERBS))
def test_values_are_never_taken_for_verbs_or_options(data, root, pid_file, bundle, verb):
    leading = data.draw(st.permutations([data.draw(spellings("root", root)), ["--debug"]]))
    options = [data.draw(spellings("pid-file", pid_file)), data.draw(spellings("bundle", bundle))]
    trailing = data.draw(st.permutations([*options, ["--no-pivot"], ["create"]]))
    args = [word for group in (*leading, [verb], *trailing) for word in group]
    call = runtime_args.parse(args)
    assert (call.verb, call.global_value("root"), call.value("bundle")) == (verb, root, bundle)
    assert call.operands == ["create"]
    where = call.options["bundle"]
    assert args[where.word][where.offset :] == bundle


@given(st.lists(st.text("-=brfcreatup", max_size=8) | words, max_size=6))
def test_any_arguments_parse(args):
    call = runtime_args.parse(args)
    assert call.verb == "".join(args[call.verb_at : call.verb_at + 1])


@pytest.mark.parametrize(
    ("line", "resources"),
    [
        ("-r - c", "-"),
        ("--resources=f c", "f"),
        ("-rf c", "f"),
        ("--memory -1 --res f c", "f"),
        ("--memory -r c", ""),
    ],
)
def test_the_resources_of_an_update(line, resources):
    call = runtime_args.parse(["update", *line.split()])
    assert (call.value("resources"), call.operands) == (resources, ["c"])
