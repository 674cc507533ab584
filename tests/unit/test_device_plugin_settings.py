"""The config file of NVIDIA's device plugin, as gpuhook's reads it."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hook.device_plugin import settings
from hook.device_plugin.settings import Settings
from hook.errors import ConfigError
from tests import damage

TEXT = """\
version: v1
flags:
  migStrategy: "mixed"
  failOnInitError: true
  gdsEnabled: true
  plugin:
    passDeviceSpecs: false
    deviceListStrategy: envvar
    deviceIDStrategy: uuid
    sharedDevicesAllocationPolicy: packed
  gfd: {oneshot: false}
sharing:
  timeSlicing:
    renameByDefault: true
    failRequestsGreaterThanOne: true
    resources:
    - name: nvidia.com/gpu
      replicas: 4
    - {name: mig-1g.10gb, replicas: 2, devices: all}
"""
REPLICAS = {"nvidia.com/gpu": 4, "nvidia.com/mig-1g.10gb": 2}
EXPECTED = Settings("mixed", ["envvar"], REPLICAS, True, True, "packed", ["gds"])


def parse(text):
    return settings.parse(text.encode(), "f")


def sliced(entry):
    return f"sharing: {{timeSlicing: {{resources: [{entry}]}}}}"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("  ", "\u00a0 ").encode(),
        b"---\n" + TEXT.encode(),
        json.dumps(yaml.safe_load(TEXT)).encode(),
    ],
)
def test_a_file_is_read_however_it_was_saved(data):
    assert settings.parse(data, "f") == EXPECTED


@pytest.mark.parametrize("text", ["", "# nothing\n", "flags:\nsharing: {mps: {}}\nimex: {}"])
def test_what_is_left_out_has_its_default(text):
    assert parse(text) == Settings()


@pytest.mark.parametrize("value", ["[envvar, cdi-cri]", "envvar, cdi-cri"])
def test_strategies_are_a_list_or_a_text(value):
    parsed = parse(f"flags:\n  plugin:\n    deviceListStrategy: {value}")
    assert parsed.list_strategies == ["envvar", "cdi-cri"]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("flags: {plugin: {deviceIDStrategy: index}}", "flags.plugin.deviceIDStrategy"),
        ("resources: {gpus: [{pattern: A100, name: a100}]}", "resources"),
        (sliced("{name: gpu, replicas: 2, rename: x}"), "resources[0].rename"),
        (sliced("{name: gpu, replicas: 2, devices: [0]}"), "resources[0].devices"),
    ],
)
def test_what_has_no_effect_is_named(text, key):
    [warning] = parse(text).warnings
    assert warning.endswith(f"{key} is ignored")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("flags:\n\tmigStrategy: none", "f:2: this is not valid YAML"),
        ("[" * 5000, "not valid YAML"),
        ("version: 2001-13-45", "not valid YAML"),
        ("version: !!timestamp x", "not valid YAML"),
        ("- a", "the top level is no mapping"),
        ("version: v2", "version is 'v2'; give v1"),
        ("flags: {migStrategy: Mixed}", "give none or single or mixed"),
        ("sharing: {timeslicing: {}}", "sharing.'timeslicing' is unknown"),
        ("sharing: {mps: {resources: [x]}}", "sharing.mps is not supported"),
        ("imex: {channelIDs: [0]}", "imex.channelIDs is not supported"),
        ("flags: {gdsEnabled: 'true'}", "without quotes"),
        ("flags: {plugin: {deviceListStrategy: cdi}}", "one or more of cdi-cri"),
        (sliced("{name: gpu}"), "resources[0].replicas is missing"),
        (sliced("{name: gpu, replicas: 1}"), "from 2 to 500"),
        (sliced("{name: gpu, replicas: 501}"), "from 2 to 500"),
        (sliced("{name: amd.com/gpu, replicas: 2}"), "give nvidia.com/gpu"),
        (sliced("{name: gpu, replicas: 2}, {name: nvidia.com/gpu, replicas: 3}"), "repeats"),
    ],
)
def test_a_fault_is_named(text, said):
    with pytest.raises(ConfigError) as raised:
        parse(text)
    assert said in raised.value.message


def test_a_file_past_the_limit_is_refused(tmp_path):
    (path := tmp_path / "f").write_text("#" * (settings.SIZE_LIMIT + 1))
    with pytest.raises(ConfigError, match="64 KiB"):
        settings.read(str(path))


scalars = st.none() | st.booleans() | st.integers(-1, 600) | st.text(max_size=5)
junk = scalars | st.lists(scalars | st.just([]), max_size=2) | st.dictionaries(st.text(), scalars)


@given(damage.document(yaml.safe_load(TEXT), junk).map(json.dumps) | damage.text(TEXT, st.text()))
def test_damage_gives_sound_settings_or_one_error(text):
    try:
        parsed = parse(text)
    except ConfigError as error:
        assert error.cause.startswith("f:") and error.remedy and error.message.isprintable()
    else:
        assert parsed.mig_strategy in settings.MIG_STRATEGIES
        assert {*parsed.list_strategies} <= {*settings.LIST_STRATEGIES} and parsed.list_strategies
        assert all(2 <= count <= settings.MAX_REPLICAS for count in parsed.replicas.values())
