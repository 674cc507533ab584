import ipaddress
import json
import math
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from hook.driver import state
from hook.errors import InputError
from hook.resident import outbox
from hook.resident.server import parse_address
from hook.watch import journal, outcome
from hook.watch.journal import Journal
from hook.watch.metrics import Metrics
from tests import damage

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


def line(number):
    return json.dumps({"format": 1, "kind": "refusal", "n": number}).encode() + b"\n"


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


def numbers(follower):
    return [event["n"] for event in follower.read()]


@given(st.lists(st.sampled_from(["write", "write", "rotate", "read"]), max_size=30))
def test_the_journal_gives_each_event_once_across_rotations(tmp_path_factory, steps):
    path = tmp_path_factory.mktemp("run") / "events.jsonl"
    follower, written, seen, rotated = Journal(str(path)), 0, [], False
    for step in [*steps, "read"]:
        if step == "write":
            append(path, line(written))
            written += 1
        elif step == "rotate" and path.exists() and not rotated:
            path.rename(f"{path}.1")
            rotated = True
        elif step == "read":
            seen += numbers(follower)
            rotated = False
    assert seen == list(range(written))


def test_the_journal_copes_with_late_partial_and_damaged_lines(tmp_path):
    path = tmp_path / "events.jsonl"
    follower = Journal(str(path))
    append(path, line(0)[:10])
    assert numbers(follower) == []
    append(path, line(0)[10:] + b"\xff junk\n" + b"x" * 3 * journal.LINE_LIMIT + b"\n" + line(1))
    assert numbers(follower) == [0, 1]
    path.rename(f"{path}.1")
    append(path, line(2) + line(3))
    assert numbers(follower) == [2, 3]
    append(f"{path}.1", line(4))
    assert numbers(follower) == [4]
    os.truncate(path, 0)
    append(path, line(5))
    assert numbers(follower) == [5]


EVENT = {"format": 1, "time": "now", "level": "info", "kind": "nvml", "msg": "it answered"}


@given(
    damage.document(EVENT, json_values).map(lambda event: json.dumps(event).encode())
    | damage.text(json.dumps(EVENT).encode(), st.binary(max_size=2))
)
def test_no_line_breaks_the_journal(data):
    try:
        document = json.loads(data.decode(errors="surrogateescape"), parse_constant=int)
        is_event = document["format"] == 1 and isinstance(document["kind"], str)
    except (ValueError, LookupError, TypeError):
        is_event = False
    assert journal.parse(data) == (document if is_event else None)


def samples(metrics):
    families = text_string_to_metric_families(metrics.render().decode())
    return {one.name: one.value for family in families for one in family.samples}


@given(
    seconds=st.floats(0, 200) | st.sampled_from([-1, 1e9, math.nan]) | json_values,
    level=json_values,
)
def test_no_field_breaks_the_metrics(seconds, level):
    metrics = Metrics()
    metrics.note_event({"kind": "nvml", "seconds": seconds, "level": level}, is_new=True)
    found = samples(metrics)
    counted = found["gpuhook_nvml_query_seconds_count"], found["gpuhook_nvml_query_seconds_sum"]
    is_a_duration = isinstance(seconds, int | float) and 0 <= seconds < 1e9
    assert counted == ((1, seconds) if is_a_duration else (0, 0))


def test_old_events_set_the_gauge_and_no_counter():
    metrics = Metrics()
    metrics.note_event({"kind": "nvml", "seconds": 2.5, "level": "warning"}, is_new=False)
    metrics.note_event({"kind": "refusal"}, is_new=False)
    found = samples(metrics)
    assert found["gpuhook_nvml_last_query_seconds"] == 2.5
    assert found["gpuhook_nvml_failures_total"] == found["gpuhook_refusals_total"] == 0


def test_the_states_are_the_drivers():
    named = (state.READY, state.DEGRADED, state.LOADING, state.UNLOADING, state.ABSENT)
    assert (*named, state.MISMATCHED, outcome.UNKNOWN) == outcome.STATES


def test_a_flood_of_one_reason_spares_the_others():
    throttle = outbox.Throttle()
    assert sum(throttle.admits("refused", now) for now in range(100)) == outbox.PER_REASON
    assert throttle.admits("repaired", 100)
    assert throttle.admits("refused", outbox.WINDOW_SECONDS)


@pytest.mark.parametrize("text", ["9412", ":9412", "localhost:9412", " 127.0.0.1:9412 "])
def test_an_address_is_loopback_unless_it_says_otherwise(text):
    assert parse_address(text) == ("127.0.0.1", 9412)


@pytest.mark.parametrize("text", ["", "a:1", "::1:80", "[1.2.3.4]:80", ":0", ":65536", ":²"])
def test_a_bad_address_is_refused(text):
    with pytest.raises(InputError, match="give an IP address and a port"):
        parse_address(text)


@given(st.ip_addresses(), st.integers(1, 65535))
def test_any_address_is_read_back(address, port):
    host = f"[{address}]" if address.version == 6 else address
    assert parse_address(f"{host}:{port}") == (str(address), port)


typos = st.text("[]:.019af% ", max_size=1)


@given(damage.text("10.1.2.3:9412", typos) | damage.text("[fe80::1:2]:9412", typos))
def test_any_text_is_an_address_or_an_input_error(text):
    try:
        host, port = parse_address(text)
    except InputError as error:
        assert "give an IP address and a port" in str(error)
    else:
        named, _, number = text.strip().rpartition(":")
        assert ipaddress.ip_address(host) == ipaddress.ip_address(named.strip("[]") or "127.0.0.1")
        assert 0 < port == int(number) < 65536
