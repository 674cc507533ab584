"""Editing JSON and TOML in place."""

import copy
import json
import tomllib

import pytest
import tomlkit
from hypothesis import given
from hypothesis import strategies as st

from hook.engines.edit import lookup
from hook.engines.edit.document import Document
from hook.errors import ConfigError
from tests import damage

names = st.sampled_from(["a", "b", "c.d", "e f", 'g"', "é"])
scalars = st.booleans() | st.integers(-9, 9) | st.text("x#=[]{}'\"\\\n,:", max_size=6)
values = scalars | st.lists(scalars, max_size=3)
tables = st.dictionaries(
    names, st.recursive(values, lambda inner: st.dictionaries(names, inner, min_size=1))
)
keys = st.lists(names, min_size=1, max_size=4).map(tuple)


@st.composite
def toml_texts(draw):
    """Any table, spelled with a mix of headers, dotted keys and inline tables."""

    def name(key):
        return ".".join(json.dumps(part, ensure_ascii=False) for part in key)

    def inline(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{name([k])} = {inline(v)}" for k, v in value.items()) + "}"
        if isinstance(value, list):
            return "[ # ] '\n" + "".join(f"  {inline(item)},\n" for item in value) + "]"
        return tomlkit.item(value).as_string()

    def dotted(key, value):
        if isinstance(value, dict) and draw(st.booleans()):
            return [line for k, v in value.items() for line in dotted((*key, k), v)]
        margin, tail = draw(st.sampled_from(["", "  ", "\t"])), draw(st.sampled_from(["", ' # "']))
        return [f"{margin}{name(key)} = {inline(value)}{tail}"]

    def section(path, table):
        apart = [k for k, v in table.items() if isinstance(v, dict) and draw(st.booleans())]
        own = [line for k in table if k not in apart for line in dotted((k,), table[k])]
        header = [f"[ {name(path)} ]"] if path and (own or draw(st.booleans())) else []
        lines = ["# [a]", *header, *own]
        return [lines, *(block for k in apart for block in section((*path, k), table[k]))]

    top, *rest = section((), draw(tables))
    lines = [line for block in (top, *draw(st.permutations(rest))) for line in block]
    return "\n".join(lines) + draw(st.sampled_from(["", "\n"]))


json_texts = st.builds(
    json.dumps,
    tables,
    indent=st.sampled_from([None, 0, 2, "\t"]),
    separators=st.sampled_from([None, (" ,  ", " : ")]),
    ensure_ascii=st.booleans(),
)


@st.composite
def documents(draw):
    syntax = draw(st.sampled_from(["json", "toml"]))
    text = draw(json_texts if syntax == "json" else toml_texts())
    text = draw(st.sampled_from(["", "\ufeff"])) + text
    return Document("f", text.replace("\n", draw(st.sampled_from(["\n", "\r\n"]))).encode(), syntax)


def reread(document):
    text = document.to_bytes().decode("utf-8-sig")
    return (json.loads if document.syntax == "json" else tomllib.loads)(text)


def leaves(table, path=()):
    if not isinstance(table, dict):
        return {path: table}
    return {k: v for name in table for k, v in leaves(table[name], (*path, name)).items()}


def is_blocked(table, key):
    return any(not isinstance(lookup(table, key[:n]), dict | None) for n in range(1, len(key)))


@given(documents(), keys, values)
def test_put_changes_that_value_alone(document, key, value):
    before, source = copy.deepcopy(document.table), document.to_bytes()
    if is_blocked(before, key):
        with pytest.raises(ConfigError, match=r"f:\d+: .* must be a table"):
            document.put(key, value)
        return
    document.put(key, value)
    others = {k: v for k, v in leaves(before).items() if k[: len(key)] != key}
    assert leaves(reread(document)) == {**others, key: value}
    result = document.to_bytes()
    assert result.startswith(b"\xef\xbb\xbf") == source.startswith(b"\xef\xbb\xbf")
    if b"\r\n" in source:
        assert result.count(b"\n") == result.count(b"\r\n")
    if lookup(before, key) is None:
        remaining = iter(result)
        assert all(byte in remaining for byte in source if byte not in b" \t\r\n")
    document.put(key, value)
    assert document.to_bytes() == result


@given(documents(), keys)
def test_remove_takes_that_key_alone(document, key):
    before, comments = leaves(document.table), document.text.count("# [a]")
    document.remove(key)
    assert leaves(reread(document)) == {k: v for k, v in before.items() if k[: len(key)] != key}
    assert document.text.count("# [a]") == comments


@pytest.mark.parametrize(
    ("syntax", "sound"),
    [("json", '{"one": "text", "two": [10]}'), ("toml", "# c\n[one]\ntwo = 'text'")],
)
@given(st.data())
def test_a_damaged_file_parses_or_gets_one_error(syntax, sound, data):
    source = data.draw(damage.text(sound, st.text('{["a=:,1 \n', max_size=1))).encode()
    try:
        document = Document("f", source, syntax)
    except ConfigError as error:
        assert str(error).startswith("config error: f") and "\n" not in str(error)
    else:
        assert (document.to_bytes(), document.table) == (source, reread(document))


@pytest.mark.parametrize(
    ("syntax", "text", "line"),
    [
        ("json", '{\n "a": 1,\n}', 2),
        ("json", '{\r\n // note\r\n "a": 1\r\n}', 2),
        ("json", '{\n\n "a": NaN}', 3),
        ("json", "\n[]", 2),
        ("json", '{"a": {},\n "a": {}}', 2),
        ("toml", "x = 1\n[b\n", 2),
        ("toml", "[b]\n\n[b]\n", 3),
        ("toml", "x = 1\na = 'text'\n", 2),
    ],
)
def test_an_error_names_its_line(syntax, text, line):
    with pytest.raises(ConfigError, match=f"f:{line}: "):
        Document("f", text.encode(), syntax).put(("a", "b"), 1)


def test_json_follows_the_indentation_it_finds():
    document = Document("f", b'{\n\t"debug": true\n}\n', "json")
    document.put(("r", "p"), "x")
    assert document.text == '{\n\t"debug": true,\n\t"r": {\n\t\t"p": "x"\n\t}\n}\n'


def test_toml_keeps_the_comment_of_a_changed_line_and_odd_bytes():
    source = b"# caf\xe9\nt = '''\n[x]\n'''\n[x]\n  k   =  'old'  # why\n"
    document = Document("f", source, "toml")
    document.put(("x", "k"), "new")
    assert document.to_bytes() == source.replace(b"'old'", b"'new'")


def test_utf16_stays_utf16():
    document = Document("f", '{"a": 1}'.encode("utf-16"), "json")
    document.put(("b",), 2)
    assert document.to_bytes().decode("utf-16") == '{"a": 1, "b": 2}'


@pytest.mark.parametrize(
    "text",
    [
        '[a.b]\nruntimes.runc.type = "x"\nruntimes.runc.options.y = true\nsnapshotter = "z"\n',
        '[a]\nb.runtimes.runc.type = "x"\nimage = "z"\n',
        'a.image = "z"\nversion = 2\n',
        '[a.b]\r\nruntimes.runc.type = "x"\nsnapshotter = "z"\r\n',
    ],
)
def test_dotted_keys_take_a_new_table(text):
    document = Document("f", text.encode(), "toml")
    document.put(("a", "b", "runtimes", "nvidia"), {"type": "n", "options": {"path": "/p"}})
    document.put(("a", "b", "default"), "nvidia")
    table = tomllib.loads(document.to_bytes().decode())["a"]["b"]
    assert (table["default"], table["runtimes"]["nvidia"]["options"]) == ("nvidia", {"path": "/p"})
    assert {*text.splitlines(keepends=True)} <= {*document.text.splitlines(keepends=True)}


def test_json_may_repeat_a_plain_value_but_not_a_table():
    document = Document("f", b'{"debug": false, "debug": true}', "json")
    document.put(("a",), 1)
    assert json.loads(document.text) == {"debug": True, "a": 1}
    with pytest.raises(ConfigError, match='A second "runtimes"'):
        Document("f", b'{"runtimes": {"a": {}}, "runtimes": {}}', "json").put(("a",), 1)
