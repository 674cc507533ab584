"""From the GPU Operator's variables to what the toolkit does."""

import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hook.cdi import management
from hook.config import cdi_parse, layers, parse
from hook.driver.nodes import Node
from hook.engines import containerd
from hook.engines.base import Options, Roster
from hook.entry import cdi_hook
from hook.errors import InputError
from hook.node.toolkit import settings, variables
from tests.lab.operator_toolkit import ALWAYS, ON_CONTAINERD, WITH_CDI

DEFAULTS = {**ALWAYS, **ON_CONTAINERD, **WITH_CDI}
HARDENING = "ACCEPT_NVIDIA_VISIBLE_DEVICES_ENVVAR_WHEN_UNPRIVILEGED"
SHIM = "nvidia-container-runtime"
SAVED_ON_WINDOWS = f"\ufeff{variables.HARDENING} = false\r\ngpuhook.wait-seconds=5"


def config_of(environment):
    text = settings.text(variables.read(environment), ["runc"])
    found = parse.parse(text.encode(), "config.toml")
    assert found["warnings"] == []
    return found


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (DEFAULTS, {"engine": "containerd", "set_as_default": False, "restart": "safe"}),
        (DEFAULTS, {"has_spec": True, "makes_nodes": True, "cdi_in_engine": True}),
        (ON_CONTAINERD, {"set_as_default": True, "has_spec": False, "cdi_in_engine": False}),
        ({"RUNTIME": "crio", "CRIO_CONFIG_MODE": "hook"}, {"by_hook": True}),
        ({"RUNTIME": "crio", **WITH_CDI}, {"by_hook": False}),
        ({**ON_CONTAINERD, "CRIO_CONFIG_MODE": "hook"}, {"by_hook": False}),
        ({"CONTAINERD_SET_AS_DEFAULT": " False\n"}, {"set_as_default": False}),
        ({**DEFAULTS, "CONTAINERD_SET_AS_DEFAULT": "true"}, {"set_as_default": False}),
        ({**DEFAULTS, "RUNTIME_RESTART_MODE": "none"}, {"restart": "never"}),
        ({**DEFAULTS, "RUNTIME_ENABLE_CDI": "0"}, {"cdi_in_engine": False, "has_spec": True}),
        ({**DEFAULTS, "CDI_OUTPUT_DIR": ""}, {"has_spec": False}),
        ({**DEFAULTS, "CREATE_DEVICE_NODES": "none"}, {"makes_nodes": False}),
        ({**DEFAULTS, "NO_RUNTIME_CONFIG": "true"}, {"engine": ""}),
        ({**DEFAULTS, "ROOT": "/opt/nvidia/"}, {"root": "/opt/nvidia"}),
        ({"NVIDIA_DRIVER_ROOT": "/x"}, {"dev_root": "/x"}),
    ],
)
def test_wishes(environment, expected):
    wishes = variables.read(environment)
    assert {name: getattr(wishes, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("name", "handlers"),
    [
        ("nvidia", ["nvidia", "nvidia-cdi", "nvidia-legacy"]),
        ("gpu", ["gpu", "nvidia-cdi", "nvidia-legacy"]),
        ("nvidia-legacy", ["nvidia-legacy", "nvidia", "nvidia-cdi"]),
    ],
)
def test_the_named_handler_comes_first(name, handlers):
    found = variables.read({"CONTAINERD_RUNTIME_CLASS": name}).handlers
    assert [*found] == handlers and found["nvidia-legacy"] == f"{SHIM}.legacy"
    assert SHIM in found.values()


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, {"mode": "cdi", "default_kind": management.KIND, "root": "/run/nvidia/driver"}),
        ({}, {"accept_envvar_unprivileged": True, "accept_volume_mounts": False}),
        ({HARDENING: "false"}, {"accept_envvar_unprivileged": False}),
        ({HARDENING: ""}, {"accept_envvar_unprivileged": False}),
        (
            {"ACCEPT_NVIDIA_VISIBLE_DEVICES_AS_VOLUME_MOUNTS": "TRUE"},
            {"accept_volume_mounts": True},
        ),
        ({"NVIDIA_DRIVER_ROOT": "/"}, {"root": None, "dev_root": None}),
        ({"NVIDIA_DEV_ROOT": "/devs"}, {"dev_root": "/devs"}),
        ({"NVIDIA_CONTAINER_RUNTIME_RUNTIMES": "crun, /a/runc"}, {"runtimes": ["crun", "/a/runc"]}),
        (
            {"NVIDIA_CONTAINER_RUNTIME_MODES_CDI_ANNOTATION_PREFIXES": "nvidia.cdi.k8s.io/"},
            {"annotation_prefixes": ["nvidia.cdi.k8s.io/"]},
        ),
        (
            {"NVIDIA_CONTAINER_TOOLKIT_OPT_IN_FEATURES": "ignore-imex-channel-requests,newer"},
            {"ignore_imex_channel_requests": True},
        ),
        (
            {"GPUHOOK_NODE_CONFIG": SAVED_ON_WINDOWS},
            {"accept_envvar_unprivileged": False, "wait_seconds": 5},
        ),
        ({"GPUHOOK_NODE_CONFIG": f'[{SHIM}]\nmode = "legacy"'}, {"mode": "cdi"}),
    ],
)
def test_settings(environment, expected):
    found = config_of({**DEFAULTS, **environment})
    assert {name: found.get(name) for name in expected} == expected


def test_a_file_that_nvidias_package_left_steers_nothing():
    left = b"""swarm-resource = "DOCKER_RESOURCE_GPU"
    features.allow-cuda-compat-libs-from-container = true
    nvidia-container-runtime.modes.cdi = {default-kind = "a.b/c", spec-dirs = ["/elsewhere"]}"""
    ours = settings.text(variables.read(ON_CONTAINERD), ["runc"]).encode()
    assert layers.merge({"ours": ours, "left": left}, "ours", "left") == layers.merge(
        {"ours": ours}, "ours", ""
    )


BAD = {
    "ENABLE_NRI_PLUGIN": "true",
    HARDENING: "no",
    "RUNTIME": "podman",
    "ROOT": "usr/local",
    "CONTAINERD_RUNTIME_CLASS": "a b",
    "RUNTIME_RESTART_MODE": "reboot",
    "NVIDIA_CONTAINER_RUNTIME_MODE": "fast",
    "NVIDIA_CONTAINER_RUNTIME_RUNTIMES": "bin/runc",
    "CDI_KIND": "../gpu",
    "CRIO_HOOK_FILENAME": "../a.json",
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_variable_is_named(name):
    with pytest.raises(InputError, match=name):
        variables.read({**DEFAULTS, name: BAD[name]})


@given(
    st.sampled_from([*BAD, *DEFAULTS, "NVIDIA_DRIVER_ROOT", "NVIDIA_CONTAINER_CLI_DEBUG"]),
    st.sampled_from(["", " ", "T", "0", "cdi", "a/b", "/a b"]) | st.text().map("/".__add__),
)
def test_any_value_is_refused_by_name_or_gives_settings_that_load(name, value):
    environment = {**DEFAULTS, name: value}
    try:
        variables.read(environment)
    except InputError as error:
        assert name in error.message
    else:
        assert config_of(environment)["runtimes"]


@pytest.mark.parametrize(
    ("roster", "earlier", "is_in_use", "first"),
    [
        (Roster({"runc": ""}, "runc"), [], False, "runc"),
        (Roster({"crun": ""}, "crun"), [], False, "runc"),
        (Roster({"crun": ""}, "crun", entries={"crun": {}}), [], False, "crun"),
        (Roster({"a": "/opt/crun"}, "a"), ["runc"], False, "/opt/crun"),
        (Roster({"a": "/opt/crun"}, "a"), ["runc"], True, "runc"),
        (Roster({"nvidia": f"/t/{SHIM}"}, "nvidia"), ["/opt/crun"], False, "/opt/crun"),
        (Roster({"kata": "/bin/kata"}, "kata"), [], False, "runc"),
        (None, [], False, "runc"),
    ],
)
def test_what_the_shim_wraps(roster, earlier, is_in_use, first):
    assert settings.runtimes(roster, earlier, is_in_use)[0] == first


def test_the_management_spec_has_one_device(tmp_path):
    nodes = [Node("/dev/nvidia0", 195, 0, source="/run/nvidia/driver/dev/nvidia0")]
    assert management.publish(str(tmp_path), management.KIND, nodes)
    assert not management.publish(str(tmp_path), management.KIND, nodes)
    spec = cdi_parse.read(str(tmp_path / "management.nvidia.com-gpu.yaml"))
    assert (spec.problem, spec.is_published, [*spec.devices]) == ("", False, ["all"])
    assert spec.devices["all"]["deviceNodes"][0]["hostPath"] == nodes[0].source
    assert f"{cdi_hook.MANAGEMENT_VARIABLE}=1" in spec.common["hooks"][0]["env"]


@pytest.mark.parametrize("merges_by_key", [True, False])
@pytest.mark.parametrize("name", ["99-nvidia.toml", "50-renamed.toml"])
def test_the_runtime_is_not_kept_in_the_drop_in_of_nvidias_pod(tmp_path, name, merges_by_key):
    plugin = containerd.CRI_PLUGINS[2]
    (tmp_path / "conf.d").mkdir()
    (main := tmp_path / "config.toml").write_text('version = 2\nimports = ["conf.d/*.toml"]\n')
    (theirs := tmp_path / "conf.d" / name).write_text(f'[plugins."{plugin}"]\nenable_cdi = true\n')
    options = Options("/shim", nvidias_drop_in=str(theirs) * (name[0] == "5"), annotations=["a/*"])
    documents = containerd.load(str(main))
    target = containerd.drop_in_after_nvidias(documents, options, merges_by_key)
    edit = containerd.configure(documents, options, 2, [], target)
    assert edit.path == str(theirs.with_name("zz-gpuhook.toml"))
    table = tomllib.loads(edit.after.decode())["plugins"][plugin]
    assert table["containerd"]["runtimes"]["nvidia"]["container_annotations"] == ["a/*"]
    assert ("enable_cdi" in table) != merges_by_key
