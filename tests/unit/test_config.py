import codecs
import os
import re
import tomllib
from pathlib import Path

import pytest
import tomlkit
from hypothesis import given
from hypothesis import strategies as st

from hook import config, paths
from hook.config import Config, layers, schema
from hook.config.parse import parse
from hook.errors import ConfigError
from tests import damage

HARDENING = "accept-nvidia-visible-devices-envvar-when-unprivileged"
# As NVIDIA's packages install it.
STOCK = """\
#accept-nvidia-visible-devices-as-volume-mounts = false
disable-require = false
supported-driver-capabilities = "compat32,compute,display,graphics,ngx,utility,video"

[nvidia-container-cli]
environment = []
ldconfig = "@/sbin/ldconfig.real"
load-kmods = true
root = "/run/nvidia/driver/"

[nvidia-container-runtime]
log-level = "info"
mode = "auto"
runtimes = ["docker-runc", "runc", "crun"]

[nvidia-container-runtime.modes]

[nvidia-container-runtime.modes.cdi]
annotation-prefixes = ["cdi.k8s.io/"]
default-kind = "nvidia.com/gpu"

[nvidia-ctk]
path = "nvidia-ctk"
"""


def settings_of(text):
    return Config(**parse(text if isinstance(text, bytes) else text.encode(), "c.toml"))


def test_nvidias_stock_file():
    loaded = settings_of(STOCK)
    assert loaded.root == "/run/nvidia/driver"
    assert loaded.runtimes == ["docker-runc", "runc", "crun"]
    assert loaded.warnings == []


@pytest.mark.parametrize(
    "saved",
    [
        STOCK.replace("\n", "\r\n"),
        STOCK.replace("\n", "\r"),
        STOCK.replace("\n", " \t\n  "),
        STOCK.replace(" = ", "\u00a0=\u00a0"),
        STOCK.replace('"/run', '" /run'),
        STOCK.rstrip(),
        codecs.BOM_UTF8 + STOCK.encode(),
        STOCK.encode("utf-16"),
        b"# caf\xe9\n" + STOCK.encode(),
    ],
    ids=range(9),
)
def test_as_people_save_it(saved):
    assert settings_of(saved).replace(origins={}) == settings_of(STOCK).replace(origins={})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\ndisable-require = 1", "c.toml:3: disable-require is 1; it must be true or false"),
        ("[gpuhook]\n#\nwait-seconds = -1", "c.toml:3: gpuhook.wait-seconds is -1; it must be a"),
        ("[gpuhook]\nwait-seconds = nan", "c.toml:2: gpuhook.wait-seconds is nan"),
        ("[gpuhook]\nnvml-attempts = true", "c.toml:2: gpuhook.nvml-attempts is True"),
        ("[gpuhook]\nformat = 2", "needs a newer gpuhook"),
        ('\ngpuhook = { on-unavailable = "x" }', "c.toml:2: gpuhook.on-unavailable is 'x'"),
        ("[nvidia-container-cli]\nroot = 'driver'", "c.toml:2: nvidia-container-cli.root is"),
        (
            "[nvidia-container-runtime]\nruntimes = []",
            "c.toml:2: nvidia-container-runtime.runtimes",
        ),
        ("[nvidia-container-runtime]\nmode = 'hook'", "c.toml:2: nvidia-container-runtime.mode is"),
        ("spec-dirs = ['/mine']", "c.toml:1: unknown key 'spec-dirs'; did you mean nvidia-"),
        (f"[features]\n{HARDENING} = 'false'", f"c.toml:2: features.{HARDENING} is 'false'"),
        ("features = 1", "c.toml:1: features must be a table"),
        ("a = 1\nroot = /run\n", "c.toml:2: Invalid value in 'root = /run'"),
        ("a = 1\nb = [\n", "c.toml:2: Invalid value in 'b = ['"),
        ("a = " + "[" * 5000, "c.toml: nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_an_error_names_the_line_and_the_key(text, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        settings_of(text)


@pytest.mark.parametrize(
    "text",
    [
        f"{HARDENING.upper()} = false",
        f"{HARDENING.replace('-', '_')} = false",
        f"{HARDENING.replace('privileged', 'priviledged')} = false",
        f"{HARDENING.replace('envvar', 'env-var')} = false",
        repr(HARDENING.replace("-", "\u2013")) + " = false",
        f"{HARDENING.replace('devices', 'device')} = false",
        "acceptEnvvarUnprivileged = false",
        f"[nvidia-ctk]\n{HARDENING} = false",
        f"[gpuhook]\n{HARDENING} = false",
        f"{HARDENING.title()} = false\n{HARDENING} = true",
    ],
)
def test_a_stray_key_that_hardens_is_read_as_meant(text):
    loaded = settings_of(text)
    assert loaded.accept_envvar_unprivileged is False
    assert f"is read as {HARDENING}" in loaded.warnings[0]


RESTRICTIONS = {
    HARDENING: False,
    "supported-driver-capabilities": "utility",
    "nvidia-container-runtime.mode": "legacy",
    "nvidia-container-runtime.modes.cdi.annotation-prefixes": [],
    "nvidia-container-runtime.modes.jit-cdi.nvcdi-feature-flags": ["disable-ipc-discoverer"],
    "nvidia-container-runtime.modes.jit-cdi.nvcdi-disable-hooks": ["all"],
    "nvidia-container-runtime.modes.legacy.cuda-compat-mode": "disabled",
    "features.disable-cuda-compat-lib-hook": True,
    "features.disable-imex-channel-creation": True,
    "features.ignore-imex-channel-requests": True,
    "features.no-additional-gids-for-device-nodes": True,
    "gpuhook.enforce-capabilities": True,
}


def line_for(key, spelling=None):
    return f"{spelling or key} = {tomlkit.item(RESTRICTIONS[key]).as_string()}"


def test_the_list_has_every_restriction():
    assert {*RESTRICTIONS} == {key for key, known in schema.KEYS.items() if known.stricter}


@pytest.mark.parametrize("key", RESTRICTIONS)
def test_every_restriction_holds_when_it_strays(key):
    setting, name = schema.KEYS[key].setting, key.rpartition(".")[2]
    expected = getattr(settings_of(line_for(key)), setting)
    assert expected != getattr(Config, setting)
    for spelling in (f"nvidia-ctk.{name}", name.upper(), key.replace("-", "_") + "s"):
        assert getattr(settings_of(line_for(key, spelling)), setting) == expected, spelling


@pytest.mark.parametrize(
    "line",
    [
        "disable-require = true",
        "no-cgroups = true",
        'swarm-resource = "DOCKER_RESOURCE_GPU"',
        "accept-nvidia-visible-devices-as-volume-mounts = true",
        f"{HARDENING} = true",
        "wait-second = 1",
        'default-kind = "nvidia.com/gpu"',
    ],
)
@pytest.mark.parametrize("table", ["nvidia-ctk", "gpuhook"])
def test_a_stray_key_that_restricts_nothing_is_a_warning(table, line):
    loaded = settings_of(f"[{table}]\n{line}")
    assert loaded.replace(warnings=()) == Config()
    assert re.match(r"c.toml:2: unknown key .* is ignored; did you mean", *loaded.warnings)


def merged(ours=None, nvidias=None, other=None):
    texts = {"ours": ours, "nvidias": nvidias, "other": other}
    contents = {name: text.encode() for name, text in texts.items() if text is not None}
    in_force = next((name for name in ("ours", "nvidias") if name in contents), "")
    return Config(**layers.merge(contents, in_force, "nvidias"))


@pytest.mark.parametrize("key", RESTRICTIONS)
@pytest.mark.parametrize("file", ["nvidias", "other"])
def test_a_restriction_holds_in_any_file(key, file):
    setting = schema.KEYS[key].setting
    loaded = merged("gpuhook.wait-seconds = 1", **{file: f"\n{line_for(key)}"})
    assert getattr(loaded, setting) == getattr(settings_of(line_for(key)), setting)
    assert (loaded.origins[setting], loaded.wait_seconds) == ((file, 2), 1)


def test_the_file_in_force_has_the_last_word():
    assert merged(f"{HARDENING} = true", f"{HARDENING} = false").accept_envvar_unprivileged
    caps = 'supported-driver-capabilities = "%s"'
    both = merged("", caps % "compute,utility", caps % "utility,video")
    assert both.supported_capabilities == ["utility"]


def test_only_nvidias_own_file_says_how_requests_are_read():
    text = "swarm-resource = 'G'\naccept-nvidia-visible-devices-as-volume-mounts = true"
    inherited = merged("", text)
    assert (inherited.swarm_resource, inherited.accept_volume_mounts) == (["G"], True)
    assert merged("", other=text) == Config()


def test_nothing_else_comes_from_a_file_that_is_not_in_force():
    text = "disable-require = true\nnew = 1\n[nvidia-container-cli]\nroot = '/r'\nuser = 5"
    assert merged("", text) == Config()
    with pytest.raises(ConfigError, match="nvidias:1"):
        merged("", "a = [")


@pytest.mark.parametrize(
    ("files", "prefixes"),
    [
        ({"ours": ""}, ("cdi.k8s.io/",)),
        ({"ours": f"{HARDENING} = false"}, []),
        ({"nvidias": f"{HARDENING} = false\n{STOCK}"}, ["cdi.k8s.io/"]),
        ({"ours": "", "nvidias": f"{HARDENING} = false\n{STOCK}"}, ["cdi.k8s.io/"]),
        ({"ours": f"{HARDENING} = false", "nvidias": STOCK}, []),
    ],
)
def test_a_hardened_host_honours_only_a_prefix_that_its_file_names(files, prefixes):
    assert merged(**files).annotation_prefixes == prefixes


def test_an_unknown_key_of_nvidias_is_a_warning():
    (warning,) = settings_of("[features]\nnext-years-flag = true").warnings
    assert warning.startswith("c.toml:2: unknown key 'features.next-years-flag' is ignored")


values = st.one_of(
    st.booleans(), st.integers(-5, 5000), st.text(max_size=6), st.lists(st.text("ab/"), max_size=2)
)


def likely_value(key):
    """Mostly of the default's type, since a value of any other is refused at once."""
    default = getattr(Config, schema.KEYS[key].setting, None)
    alike = {bool: st.booleans(), int: st.integers(0, 120)}.get(type(default), values)
    return st.tuples(st.just(key), alike | values)


@given(st.lists(st.sampled_from(sorted(schema.KEYS)).flatmap(likely_value), max_size=2).map(dict))
def test_any_values_load_or_are_blamed_on_their_line(chosen):
    lines = [f"{key} = {tomlkit.item(value).as_string()}" for key, value in chosen.items()]
    try:
        loaded = settings_of("\n".join(lines))
    except ConfigError as error:
        number, rest = re.match(r"config error: c.toml:(\d+): (.*)", str(error)).groups()
        assert lines[int(number) - 1].split()[0] in rest
    else:
        for key, value in chosen.items():
            if schema.KEYS[key].setting and isinstance(value, int):
                assert getattr(loaded, schema.KEYS[key].setting) == value


@given(
    damage.text("# a\n[gpuhook]\nwait-seconds = 7 # b\n", st.text('a=["].\n#\\1 \0é', max_size=2))
)
def test_a_damaged_file_loads_as_toml_has_it_or_gives_a_config_error(text):
    try:
        loaded = settings_of(text)
    except ConfigError as error:
        assert "c.toml" in str(error)
    else:
        assert loaded.wait_seconds == tomllib.loads(text).get("gpuhook", {}).get("wait-seconds", 60)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "run_dir", lambda: str(tmp_path / "run"))
    monkeypatch.setattr(config, "FILE_NAMES", ("no-gpuhook.toml", "no-nvidia.toml"))
    monkeypatch.setattr(config, "OTHER_FILES", ())
    return tmp_path / "config.toml"


def test_the_cache_follows_the_content(path):
    for seconds in (1, 2, 2, 1):
        path.write_text(f"gpuhook.wait-seconds = {seconds}")
        os.utime(path, (0, 0))
        assert config.load(str(path)).wait_seconds == seconds
    (path.parent / "run/config.json").write_text("{")
    assert config.load(str(path)).wait_seconds == 1


def test_a_huge_file_is_refused(path):
    path.write_text("#" * (config.SIZE_LIMIT + 1))
    with pytest.raises(ConfigError, match="larger than the limit of 64 KiB"):
        config.load(str(path))


def test_the_manual_has_every_setting():
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    names = {key.rpartition(".")[2] for key, known in schema.KEYS.items() if known.setting}
    assert [name for name in names if not re.search(f"[`.]{name}`", manual)] == []
    assert {known.setting for known in schema.KEYS.values()} - {""} < set(Config._fields)


def test_a_log_path_that_is_not_absolute_is_passed_over():
    assert settings_of('nvidia-container-runtime.debug = "~/.local/x.log"').runtime_log == ""
