"""Beside NVIDIA's settings and CDI specs, a container gets no more than NVIDIA's toolkit gave."""

import json

import pytest

from hook.apply import cdi_devices, spec_record
from hook.apply.grant import Grant
from hook.config import cdi_parse
from hook.config.settings import CAPABILITIES
from hook.errors import DeviceError, RequirementError
from hook.plan.root import plan_root
from hook.request import environment
from hook.request.model import CDI, HOOK, SHIM, Untouched
from tests.plans import (
    BY_MOUNT,
    DRIVER,
    ONLY_PRIVILEGED,
    WITH_COMPAT,
    ask,
    by_variable,
    every_way,
    gpus_of,
    make_spec,
    mount_of,
    names,
    plan,
    request_of,
    warnings,
)

RUNTIME = "nvidia-container-runtime"
ANNOTATED = {"cdi.k8s.io/x": "nvidia.com/gpu=1"}


def mode(name):
    return f'{RUNTIME}.mode = "{name}"\n'


def prefixes(*listed):
    return f"{RUNTIME}.modes.cdi.annotation-prefixes = {json.dumps(listed)}\n"


def spec_file(
    path="/etc/cdi/nvidia.yaml", kind="nvidia.com/gpu", listed=("0", "1", "all"), **common
):
    devices = [{"name": name, "containerEdits": {"env": [f"HAS={name}"]}} for name in listed]
    document = {"cdiVersion": "0.5.0", "kind": kind, "devices": devices, "containerEdits": common}
    return cdi_parse.parse(json.dumps(document).encode(), path)


def resolved(setting="", specs=(), way=SHIM, **wish):
    """The host's GPUs that are asked for, and the devices of specs."""
    request = request_of(ask(way, **wish)[0], setting, specs)
    return [*request.devices], [f"{one.spec} {one.name}" for one in request.cdi_devices]


@pytest.mark.parametrize(
    ("setting", "annotations", "gpus", "expected"),
    [
        ("", ANNOTATED, "all", [1]),
        ("", ANNOTATED, "", [1]),
        ("", {"cdi.k8s.io/b": "nvidia.com/gpu=2", **ANNOTATED}, "", [1, 2]),
        (BY_MOUNT, ANNOTATED, "all", [1]),
        ("", {"nvidia.cdi.k8s.io/x": "nvidia.com/gpu=1"}, "", None),
        (prefixes("nvidia.cdi.k8s.io/"), {"nvidia.cdi.k8s.io/x": "nvidia.com/gpu=1"}, "", [1]),
        (prefixes("nvidia.cdi.k8s.io/"), ANNOTATED, "", None),
        (prefixes(), ANNOTATED, "2", [2]),
        (ONLY_PRIVILEGED, ANNOTATED, "all", None),
        (f"{ONLY_PRIVILEGED}\n{prefixes('cdi.k8s.io/')}", ANNOTATED, "all", [1]),
        (mode("legacy"), ANNOTATED, "", None),
        (mode("jit-cdi"), ANNOTATED, "2", [2]),
        ("", {"cdi.k8s.io/x": "1"}, "", None),
        (mode("cdi"), {"cdi.k8s.io/x": "1"}, "all", [1]),
    ],
)
def test_which_annotations_count(setting, annotations, gpus, expected):
    wish = {"gpus": gpus, "annotations": annotations, "mounts": [mount_of("0")]}
    if expected is None:
        with pytest.raises(Untouched):
            plan(SHIM, setting, **wish)
    else:
        assert gpus_of(plan(SHIM, setting, **wish)) == expected


def test_the_hook_takes_no_annotation():
    with pytest.raises(Untouched):
        plan(HOOK, gpus="", annotations=ANNOTATED)


@pytest.mark.parametrize(
    ("setting", "gpus", "of_host", "of_specs"),
    [
        ("", "nvidia.com/gpu=all", [], ["/etc/cdi/nvidia.yaml nvidia.com/gpu=all"]),
        ("", "runtime.nvidia.com/gpu=2", ["2"], []),
        ("", "2", ["2"], []),
        ("", "2,acme.com/fpga=a", ["2"], ["/run/cdi/acme.json acme.com/fpga=a"]),
        (mode("cdi"), "all", [], ["/etc/cdi/nvidia.yaml nvidia.com/gpu=all"]),
        (mode("jit-cdi"), "nvidia.com/gpu=1", [], ["/etc/cdi/nvidia.yaml nvidia.com/gpu=1"]),
        (
            f'{mode("cdi")}{RUNTIME}.modes.cdi.default-kind = "acme.com/fpga"',
            "a",
            [],
            ["/run/cdi/acme.json acme.com/fpga=a"],
        ),
    ],
)
def test_names_are_looked_up_in_the_specs(setting, gpus, of_host, of_specs):
    specs = [spec_file(), spec_file("/run/cdi/acme.json", "acme.com/fpga", ["a"])]
    assert resolved(setting, specs, gpus=gpus) == (of_host, of_specs)


def test_a_mount_names_a_device_of_a_spec():
    wish = {"gpus": "all", "mounts": [mount_of("cdi/nvidia.com/gpu/1")]}
    assert resolved(BY_MOUNT, [spec_file()], **wish) == (
        [],
        ["/etc/cdi/nvidia.yaml nvidia.com/gpu=1"],
    )


def test_a_later_directory_wins():
    specs = [spec_file(), spec_file("/run/cdi/late.yaml", listed=["1"])]
    assert resolved("", specs, gpus="nvidia.com/gpu=1")[1] == [
        "/run/cdi/late.yaml nvidia.com/gpu=1"
    ]


@pytest.mark.parametrize(
    ("way", "setting", "specs", "gpus", "message"),
    [
        (SHIM, "", [spec_file()], "nvidia.com/gpu=3", "nvidia.yaml has 0, 1, all"),
        (SHIM, mode("cdi"), [spec_file()], "3", "nvidia.com/gpu=3: unresolvable"),
        (SHIM, "", [], "management.nvidia.com/gpu=all", "no spec has that kind"),
        (SHIM, "", [spec_file(), spec_file("/etc/cdi/b.yaml")], "nvidia.com/gpu=0", "both have it"),
        (SHIM, "", [spec_file(typo=1)], "nvidia.com/gpu=0", "is ignored: .*'typo'"),
        (SHIM, "", [spec_file(intelRdt={"closID": "a"})], "nvidia.com/gpu=0", "has intelRdt"),
        (
            SHIM,
            "",
            [spec_file(deviceNodes=[{"path": "/dev/nvidiactl"}])],
            "nvidia.com/gpu=0,3",
            "cannot go with GPUs",
        ),
        (SHIM, mode("legacy"), [spec_file()], "nvidia.com/gpu=0", "--device nvidia.com/gpu=0"),
        (HOOK, "", [spec_file()], "nvidia.com/gpu=all", "--device nvidia.com/gpu=all"),
        (HOOK, mode("cdi"), [spec_file()], "all", "--device nvidia.com/gpu=all"),
        (HOOK, mode("cdi"), [spec_file()], "3", "unresolvable"),
    ],
)
def test_a_spec_is_never_widened(way, setting, specs, gpus, message):
    with pytest.raises(DeviceError, match=message):
        resolved(setting, specs, way, gpus=gpus)


def test_the_hook_can_be_told_to_skip_the_mode():
    setting = f"{mode('cdi')}{RUNTIME}-hook.skip-mode-detection = true"
    assert resolved(setting, [spec_file()], HOOK, gpus="3") == (["3"], [])


@by_variable
@pytest.mark.parametrize(
    ("setting", "wish", "has_extras"),
    [
        ("", {}, True),
        (f"{BY_MOUNT}\n{ONLY_PRIVILEGED}", {"mounts": [mount_of("1")]}, False),
        (f"{BY_MOUNT}\n{ONLY_PRIVILEGED}", {"mounts": [mount_of("1")], "privileged": True}, True),
        ("", {"gpus": "nvidia.com/gpu=1"}, False),
        (mode("cdi"), {}, False),
        ("", {"gpus": "runtime.nvidia.com/gpu=1"}, True),
    ],
)
def test_who_may_add_devices_by_variable(way, setting, wish, has_extras):
    made = plan(way, setting, env={"NVIDIA_MOFED": "enabled"}, imex="5", **wish)
    assert gpus_of(made) == [1]
    assert ("rdma_cm" in names(made), "channel5" in names(made)) == (has_extras, has_extras)


@by_variable
def test_a_swarm_variable_adds_nothing_to_a_device_of_nvidias_spec(way):
    spec = make_spec({"NVIDIA_VISIBLE_DEVICES": "void", "SWARM": "all"})
    assert request_of(environment.read(spec, way), "swarm-resource = 'SWARM'").devices == ("all",)
    spec.document["hooks"]["createContainer"] = [{"path": "/usr/bin/nvidia-cdi-hook"}]
    with pytest.raises(Untouched):
        request_of(environment.read(spec, way), "swarm-resource = 'SWARM'")


def test_legacy_mode_obeys_the_capabilities():
    assert plan(SHIM, mode("legacy"), capabilities="utility").capabilities == ("utility",)
    assert plan(SHIM, mode("legacy")).capabilities == ("compute", "utility")
    assert plan(CDI, mode("legacy"), capabilities="utility").capabilities == CAPABILITIES


@every_way
@pytest.mark.parametrize(
    ("setting", "has_compat", "has_socket"),
    [
        ('modes.jit-cdi.nvcdi-disable-hooks = ["enable-cuda-compat"]', False, True),
        ('modes.jit-cdi.nvcdi-disable-hooks = ["all"]', False, True),
        ('modes.jit-cdi.nvcdi-disable-hooks = ["chmod"]', True, True),
        ('modes.jit-cdi.nvcdi-feature-flags = ["disable-ipc-discoverer"]', True, False),
        ('modes.legacy.cuda-compat-mode = ""', False, True),
        (
            'modes.legacy.cuda-compat-mode = ""\n'
            "features.allow-cuda-compat-libs-from-container = true",
            True,
            True,
        ),
    ],
)
def test_nvidias_lesser_switches_hold(way, setting, has_compat, has_socket):
    made = plan(way, f"{RUNTIME}.{setting}")
    assert bool(plan_root(made, WITH_COMPAT).borrowed) == has_compat
    assert any(mount.target.endswith("socket") for mount in made.mounts) == has_socket


@pytest.mark.parametrize(
    "wish",
    [{"require": "cuda>=.0"}, {"require": "cuda>=13 cuda>="}, {"env": {"CUDA_VERSION": "cu126"}}],
)
def test_a_malformed_requirement_stops_only_what_nvidia_stopped(wish):
    for way in (SHIM, CDI):
        assert "is not a condition" in warnings(plan(way, **wish))
    for way, setting in ((HOOK, ""), (SHIM, mode("legacy"))):
        with pytest.raises(RequirementError, match=r"invalid expression.*NVIDIA_DISABLE_REQUIRE"):
            plan(way, setting, **wish)


@every_way
@pytest.mark.parametrize(
    "condition", ["cuda>=13", "cuda>=13,driver>=.0", "brand=titan", "x" * 20000]
)
def test_every_refusal_over_a_requirement_names_the_way_out(way, condition):
    with pytest.raises(RequirementError) as raised:
        plan(way, require=condition)
    assert "NVIDIA_DISABLE_REQUIRE" in raised.value.remedy


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("device=0", "leave out device="),
        ('"device=2,3"', "leave out device="),
        ("count=2", "list the GPUs"),
        ("'all'", "write all, with no quotes"),
        ("0 2", "as in 0,2"),
        ("1-3", "as in 1,2,3"),
        ("/dev/nvidia5", "so write 1"),
        ("cuda:2", "write only the index, 2"),
        ("02:00.0", "as 0000:02:00.0"),
        ("-1", "void for none"),
        ("GPU-c0ffee12", "write the whole UUID, GPU-c0ffee12-3456"),
        ("C0FFEE12", "write the whole UUID, GPU-c0ffee12-3456"),
        ("12345678", "this host has GPUs 0 to 3"),
        ("7", "this host has GPUs 0 to 3"),
    ],
)
def test_a_near_miss_gets_advice_and_no_gpu(typed, advice):
    first, *others = DRIVER.inventory.gpus
    inventory = DRIVER.inventory.replace(gpus=[first.replace(uuid="GPU-c0ffee12-3456"), *others])
    with pytest.raises(DeviceError) as raised:
        plan(SHIM, driver=DRIVER.replace(inventory=inventory), gpus=typed)
    assert advice in raised.value.remedy


def test_a_specs_edits_are_an_engines():
    common = {
        "env": ["NVIDIA_VISIBLE_DEVICES=void"],
        "deviceNodes": [
            {"path": "/dev/a", "hostPath": "/dev/null"},
            {"path": "/dev/b", "type": "c", "major": 7, "permissions": "r", "gid": 44},
        ],
        "mounts": [{"hostPath": "/x", "containerPath": "/y", "options": ["bind", "ro"]}],
        "hooks": [{"hookName": "createContainer", "path": "/h", "timeout": 3}],
        "additionalGids": [0, 44],
    }
    asked, spec = ask(SHIM, "nvidia.com/gpu=0,nvidia.com/gpu=1", uid=1000)
    devices = request_of(asked, "", [spec_file(**common)]).cdi_devices
    added, granted = cdi_devices.edits(devices, spec)
    null, other = {"type": "c", "major": 1, "minor": 3}, {"type": "c", "major": 7, "minor": 0}
    assert added == {
        "process.env": ["NVIDIA_VISIBLE_DEVICES=void", "HAS=0", "HAS=1"],
        "linux.devices": [
            {"path": "/dev/a", **null, "fileMode": 0o666, "uid": 1000, "gid": 1000},
            {"path": "/dev/b", **other, "uid": 1000, "gid": 44},
        ],
        "linux.resources.devices": [
            {"allow": True, **null, "access": "rwm"},
            {"allow": True, **other, "access": "r"},
        ],
        "mounts": [{"destination": "/y", "source": "/x", "options": ["bind", "ro"]}],
        "hooks.createContainer": [{"path": "/h", "timeout": 3}],
        "process.user.additionalGids": [44],
    }
    assert [node.path for node in granted] == ["/dev/a"]
    spec_record.add(spec, added, "id", Grant())
    assert cdi_devices.edits(devices, spec)[0].keys() == {"process.env"}
