import struct

import jeepney
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jeepney.low_level import Endianness, parse_signature

import cgroups
from cgroups import Rule, dbus, ebpf, location
from tests import rule_model


@given(rule_model.policies, rule_model.grants)
def test_ebpf_agrees_with_the_model(policy, grant):
    program = ebpf.Program(ebpf.prepend(grant, ebpf.from_policy(policy)))
    for request in rule_model.REQUESTS:
        assert program.allows(request) == rule_model.allows([*policy, *grant], request)


def test_the_listing_for_one_gpu():
    code = ebpf.from_policy([Rule("c", 195, 3, "rw")])
    assert code[48:].hex(" ", 8).split() == [
        "5502050002000000",  # if kind != char, skip the rule
        "55040400c3000000",  # if major != 195
        "5505030003000000",  # if minor != 3
        "4503020001000000",  # if access & mknod
        "b700000001000000",  # allow
        "9500000000000000",
        "b700000000000000",  # deny
        "9500000000000000",
    ]


# Mostly registers that exist and jumps that land, or no program would get as far as running.
instructions = st.builds(
    struct.Struct("<BBhi").pack,
    st.sampled_from(sorted(ebpf._KNOWN_CODES)),
    st.sampled_from([source << 4 | target for source in range(10) for target in range(11)]),
    st.sampled_from([*range(4)] * 5 + [-1, 100]),
    st.integers(-(2**31), 2**31 - 1),
)


@given(st.lists(instructions, min_size=1, max_size=6), st.booleans())
def test_any_program_ends_or_is_unreadable(body, verdict):
    # Wherever a short jump lands, the verdict follows.
    ending = [struct.pack("<BBhi", 0xB7, 0, 0, verdict)] * 4 + [b"\x95" + bytes(7)]
    try:
        allowed = ebpf.Program(b"".join(body + ending)).allows(Rule("c", 1, 1))
    except ebpf.UnreadableError:
        assert any(one[1] & 0xF == 10 or one[2] > 3 for one in body)
    else:
        assert allowed == verdict or any(one[0] == 0x95 for one in body)


@pytest.mark.parametrize(
    "instruction",
    ["8500000001000000", "b70b000001000000", "0500ffff00000000"],
    ids=["a call", "the blinding register", "a loop"],
)
def test_what_cannot_be_copied_is_unreadable(instruction):
    with pytest.raises(ebpf.UnreadableError):
        ebpf.Program(bytes.fromhex(instruction) + ebpf.from_policy([]))


@pytest.mark.parametrize(
    "fields", [("x", 1, 1), ("c", -1, 1), ("c", 1, 2**31), ("c", 1, 1, "r\na")]
)
def test_a_malformed_rule(fields):
    with pytest.raises(ValueError, match="not a device rule"):
        Rule(*fields)


def test_allow_takes_no_wildcard():
    with pytest.raises(ValueError, match="one device"):
        cgroups.allow(cgroups.Cgroup(1, "/none", "/none"), [Rule("c", 195, None)])


names = st.text("ab .:\\\té", min_size=1).filter(lambda name: name not in (".", ".."))
paths = st.lists(names, max_size=3).map(lambda parts: "".join(f"/{part}" for part in parts))


def escaped(path):
    return "".join(f"\\{ord(char):03o}" if char in " \t\\" else char for char in path)


@given(paths, paths)
def test_membership(v1, v2):
    text = f"7:cpu,cpuacct:/x\n5:freezer,devices:{v1}\n1:name=devices:/y\n0::{v2}\n"
    assert location.parse_membership(text) == {1: v1, 2: v2}


@given(paths, paths.filter(bool), paths)
def test_a_mount_of_part_of_the_hierarchy(root, mount, below):
    table = (
        "30 1 0:26 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
        f"31 1 0:27 {escaped(root) or '/'} {escaped(mount)} rw shared:9 - cgroup none rw,devices\n"
    )
    assert location.find_mount(table, 1, root + below or "/") == (mount, mount + below)
    assert location.find_mount(table, 2, "/") is None
    assert location.find_mount(table, 1, f"{root}/../other") is None


texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=9)
entries = st.lists(st.tuples(texts, texts), max_size=3)


@given(texts, st.booleans(), st.lists(st.tuples(texts, entries), max_size=3))
def test_dbus_agrees_with_jeepney(unit, runtime, properties):
    values = (unit, runtime, [(name, ("a(ss)", value)) for name, value in properties])
    theirs = parse_signature(list("(sba(sv))")).serialise(values, 0, Endianness.little)
    assert dbus.pack("sba(sv)", values) == theirs
    assert dbus.Reader(theirs).unpack("sba(sv)") == [unit, runtime, properties]


@given(entries, st.integers(0, 200))
def test_a_truncated_dbus_message_is_an_error(value, cut):
    address = jeepney.DBusAddress("/a", "b.c", "d.e")
    message = jeepney.new_method_call(address, "M", "a(ss)", (value,)).serialise(serial=7)
    assert dbus.Reader(message).unpack("yyyyuua(yv)")[5] == 7
    header_size = 16 + int.from_bytes(message[12:16], "little")
    with pytest.raises(ValueError, match="truncated"):
        dbus.Reader(message[: cut % header_size]).unpack("yyyyuua(yv)")


@given(rule_model.policies)
def test_a_list_is_judged_as_its_filter_would(policy):
    expected = [one for one in rule_model.REQUESTS if rule_model.allows(policy, one)]
    assert cgroups.permitted(policy, rule_model.REQUESTS) == expected
