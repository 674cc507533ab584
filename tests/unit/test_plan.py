"""Way in, setting and request, to plan. The host is data, so nothing here needs a lab."""

import builtins
import os

import pytest

from hook import jsonio
from hook.apply import spec as spec_applier
from hook.config import Config
from hook.config.settings import CAPABILITIES
from hook.driver.gpus.inventory import PROCFS
from hook.errors import ConfigError, DeviceError, InputError, RequirementError, UnavailableError
from hook.image.layout import COMPAT_DIR
from hook.image.sites import DIRECTORY, EMPTY, FILE, OTHER, Occupant, Sites
from hook.plan import make_plan, shim
from hook.plan.model import Host, plan_from
from hook.plan.places import around
from hook.plan.root import DRIVER_DIR, PROFILE, plan_root
from hook.record import plain
from hook.request import builder, environment
from hook.request.model import CDI, FLAGS, HOOK, SHIM, Untouched
from tests.plans import (
    ALLOW_ALL,
    BY_MOUNT,
    DEBIAN,
    DRIVER,
    LIB,
    ONLY_PRIVILEGED,
    VERSION,
    WITH_COMPAT,
    ask,
    by_variable,
    every_way,
    gpus_of,
    make_driver,
    mount_of,
    names,
    plan,
    warnings,
)

# Every way in.


@every_way
@pytest.mark.parametrize(("gpus", "expected"), [("1", [1]), ("2,0", [0, 2])])
def test_a_container_gets_the_gpus_that_it_names(way, gpus, expected):
    assert gpus_of(plan(way, gpus=gpus)) == expected


@every_way
@pytest.mark.parametrize(
    ("setting", "gpu", "folder"),
    [
        ("", None, COMPAT_DIR),
        ("features.disable-cuda-compat-lib-hook = true", None, f"{DRIVER_DIR}/lib"),
        (
            'nvidia-container-runtime.modes.legacy.cuda-compat-mode = "disabled"',
            None,
            f"{DRIVER_DIR}/lib",
        ),
        ("", {"brand": "GeForce"}, f"{DRIVER_DIR}/lib"),
        ("", {"brand": "", "model": "NVIDIA TITAN RTX"}, f"{DRIVER_DIR}/lib"),
    ],
)
def test_whose_libcuda_is_loaded(way, setting, gpu, folder):
    edits = plan_root(plan(way, setting, make_driver(gpu)), WITH_COMPAT)
    assert {one.name: one.path for one in edits.libraries}[
        "libcuda.so.1"
    ] == f"{folder}/libcuda.so.1"


@every_way
def test_a_requirement_holds_unless_the_setting_disables_it(way):
    assert gpus_of(plan(way, require="cuda>=12.2")) == [1]
    with pytest.raises(RequirementError, match=r"since cuda is 12\.2"):
        plan(way, require="cuda>=13")
    assert gpus_of(plan(way, "disable-require = true", require="cuda>=13")) == [1]


@pytest.mark.parametrize(
    ("way", "setting", "expected"),
    [
        (HOOK, "", ("utility",)),
        (FLAGS, "", ("utility",)),
        (SHIM, "", CAPABILITIES),
        (CDI, "", CAPABILITIES),
        (SHIM, "gpuhook.enforce-capabilities = true", ("utility",)),
        (CDI, "gpuhook.enforce-capabilities = true", ("utility",)),
        (SHIM, 'supported-driver-capabilities = "utility,ngx"', ("utility", "ngx")),
        (CDI, 'supported-driver-capabilities = "utility,ngx"', ("utility", "ngx")),
    ],
)
def test_what_a_container_that_asks_for_utility_gets(way, setting, expected):
    made = plan(way, setting, capabilities="utility")
    assert made.capabilities == expected
    assert any("libcuda" in file.path for file in made.view.files) == ("compute" in expected)
    assert ("nvidia-uvm" in names(made)) == ("compute" in expected)
    assert ("card1" in names(made)) == ("graphics" in expected) == bool(made.node_links)


@every_way
def test_only_a_container_that_draws_has_modeset_loaded(way):
    assert not any(one.module for one in plan(way).nodes)
    assert [one.module for one in plan(way, capabilities="display").nodes if one.module] == [
        "nvidia-modeset"
    ]


@every_way
def test_libcuda_must_be_there_only_for_whoever_named_compute(way):
    driver = make_driver(libcuda=False)
    assert gpus_of(plan(way, driver=driver, capabilities="utility")) == [1]
    with pytest.raises(UnavailableError, match=f"libcuda.so.{VERSION} is missing"):
        plan(way, driver=driver, capabilities="compute")


@every_way
@pytest.mark.parametrize(
    ("setting", "host", "is_granted"),
    [
        ("", Host(), True),
        ("nvidia-container-cli.no-cgroups = true", Host(), False),
        ("", Host(is_rootless=True), False),
    ],
)
def test_who_gets_device_rules(way, setting, host, is_granted):
    made = plan(way, setting, host=host)
    assert ("access" in (*made.spec_steps, *made.live_steps)) == is_granted


@every_way
def test_a_lost_gpu_is_refused_by_name(way):
    with pytest.raises(UnavailableError, match=r"GPU 1 .* is lost") as raised:
        plan(way, driver=make_driver(lost=[1]))
    assert raised.value.remedy == "ask for another GPU, and run `gpuhook doctor`"


@every_way
def test_gpus_from_procfs_are_a_fallback(way):
    made = plan(way, driver=make_driver(source=PROCFS, reason="Timeout"))
    assert [notice.kind for notice in made.notices] == ["fallback"]


@pytest.mark.parametrize("way", [HOOK, SHIM, FLAGS])
def test_imex_channels_and_their_settings(way):
    assert "channel5" in names(plan(way, imex="5"))
    assert "channel5" not in names(
        plan(way, "features.ignore-imex-channel-requests = true", imex="5")
    )
    with pytest.raises(DeviceError, match="channel5 does not exist"):
        plan(way, "features.disable-imex-channel-creation = true", imex="5")


@pytest.mark.parametrize(
    ("way", "setting", "options", "gid", "added"),
    [
        (SHIM, "", {}, 44, [44]),
        (SHIM, "", {}, 0, []),
        (SHIM, "features.no-additional-gids-for-device-nodes = true", {}, 44, []),
        (SHIM, "", {"namespaces": [{"type": "user"}]}, 44, []),
        (HOOK, "", {}, 44, []),
        (CDI, "", {}, 44, []),
    ],
)
def test_a_nodes_group_is_added_or_named(way, setting, options, gid, added):
    driver = make_driver(gpu_node={"mode": 0o660, "gid": gid})
    made = plan(way, setting, driver, uid=1000, **options)
    assert made.groups == added
    assert (f"--group-add {gid}" in warnings(made)) == (not added)
    as_root = plan(way, setting, driver, **options)
    assert (as_root.groups, warnings(as_root)) == ([], "")


@every_way
def test_a_plan_reads_no_file(way, monkeypatch):
    asked, spec = ask(way, capabilities="all")
    with monkeypatch.context() as patch:
        for name in ("open", "stat", "lstat", "listdir", "access", "readlink", "environ"):
            patch.delattr(os, name)
        patch.delattr(builtins, "open")
        made = make_plan(builder.build(asked, Config()), DRIVER, Host(), spec)
        edits = plan_root(made, WITH_COMPAT)
    assert gpus_of(made) == [1] and edits.libraries


# Naming devices.


@pytest.mark.parametrize("way", [HOOK, SHIM, FLAGS])
@pytest.mark.parametrize(
    ("gpus", "expected", "caps"),
    [
        ("none", [], []),
        ("all", [0, 1, 2, 3], [70, 71, 80, 81]),
        ("gpu-2, 01,1", [1, 2], []),
        ("00000000:02:00.0", [2], []),
        ("nvidia.com/gpu=0", [0], []),
        ("ALL", [0, 1, 2, 3], [70, 71, 80, 81]),
        ("None,1", [], []),
        ("nvidia.com/gpu=gpu2", [2], []),
        ("runtime.nvidia.com/gpu=mig3:1", [3], [80, 81]),
        ("3", [3], []),
        ("3:1", [3], [80, 81]),
        ("MIG-0,MIG-GPU-3/7/0", [3], [70, 71]),
    ],
)
def test_each_kind_of_name(way, gpus, expected, caps):
    made = plan(way, gpus=gpus)
    assert gpus_of(made) == expected
    assert [one.minor for one in made.nodes if one.major == 237] == caps


@by_variable
@pytest.mark.parametrize("gpus", ["4", "-1", "GPU-9", "3:2", "gpu4"])
def test_an_unknown_name_is_never_guessed(way, gpus):
    with pytest.raises(DeviceError) as raised:
        plan(way, gpus=f"0,{gpus}")
    assert raised.value.cause == f"{gpus}: unknown device"


@by_variable
def test_all_leaves_a_lost_gpu_out(way):
    made = plan(way, driver=make_driver(lost=[2]), gpus="all")
    assert gpus_of(made) == [0, 1, 3] and "GPU 2" in warnings(made)


@by_variable
@pytest.mark.parametrize(
    ("setting", "wish", "expected"),
    [
        ("", {"gpus": "void"}, None),
        ("", {"gpus": "1,VOID"}, None),
        ("", {"gpus": ""}, None),
        (ONLY_PRIVILEGED, {}, None),
        (ONLY_PRIVILEGED, {"privileged": True}, [1]),
        ("", {"mounts": [mount_of("2")]}, [1]),
        (BY_MOUNT, {"mounts": [mount_of("2")]}, [2]),
        (BY_MOUNT, {"mounts": [{**mount_of("2"), "source": "/tmp"}]}, [1]),
        (f"{BY_MOUNT}\n{ONLY_PRIVILEGED}", {"mounts": [mount_of("cdi/nvidia.com/gpu/0")]}, [0]),
        ('swarm-resource = "SWARM"', {"env": {"SWARM": "GPU-2"}}, [2]),
        ('swarm-resource = "SWARM"', {}, [1]),
    ],
)
def test_which_way_of_asking_counts(way, setting, wish, expected):
    if expected is None:
        with pytest.raises(Untouched):
            plan(way, setting, **wish)
    else:
        assert gpus_of(plan(way, setting, **wish)) == expected


@by_variable
def test_a_broken_config_stops_only_whoever_might_have_got_a_gpu(way):
    broken = Config(fault=ConfigError("line 3"), accept_envvar_unprivileged=False)
    for wish in ({}, {"gpus": "", "mounts": [mount_of("0")]}):
        with pytest.raises(ConfigError):
            builder.build(ask(way, **wish)[0], broken)
    with pytest.raises(Untouched):
        builder.build(ask(way, gpus="void")[0], broken)


@by_variable
def test_managing_mig_needs_privilege(way):
    env = {"NVIDIA_MIG_CONFIG_DEVICES": "all"}
    made = plan(way, gpus="3", env=env, privileged=True)
    assert {"nvidia-cap1", "nvidia-cap99"} <= names(made)
    with pytest.raises(InputError, match="needs CAP_SYS_ADMIN"):
        plan(way, gpus="3", env=env)


@by_variable
def test_a_feature_brings_its_nodes_or_a_warning(way):
    assert "rdma_cm" not in names(plan(way))
    made = plan(way, env={"NVIDIA_MOFED": "enabled", "NVIDIA_GDRCOPY": "enabled"})
    assert "rdma_cm" in names(made) and "has no /dev/gdrdrv" in warnings(made)


def test_flags_leave_parts_out():
    assert [mount.source for mount in plan(FLAGS).mounts] == ["/run/p/socket"]
    made = plan(FLAGS, no_persistenced=True, no_cgroups=True, no_cntlibs=True)
    assert (made.mounts, made.live_steps) == ([], ("files",))
    assert not plan_root(made, WITH_COMPAT).borrowed


# CDI.


@pytest.mark.parametrize("setting", ["", BY_MOUNT, ONLY_PRIVILEGED, 'swarm-resource = "SWARM"'])
def test_an_image_adds_nothing_to_its_cdi_devices(setting):
    env = {
        "NVIDIA_VISIBLE_DEVICES": "all",
        "SWARM": "all",
        "GPUHOOK_CDI_NVIDIA4": "GPU-0",
        "NVIDIA_MOFED": "enabled",
        "NVIDIA_MIG_CONFIG_DEVICES": "all",
    }
    wish = {"env": env, "imex": "5", "mounts": [mount_of("2")]}
    assert plan(CDI, setting, **wish).nodes == plan(CDI, setting).nodes
    spec = ask(CDI, **wish)[1]
    for way in (HOOK, SHIM):
        with pytest.raises(Untouched, match="CDI"):
            builder.build(environment.read(spec, way), Config())


@pytest.mark.parametrize(
    ("wish", "message"),
    [
        ({"env": {"GPUHOOK_CDI_NVIDIA5": "GPU-2"}}, "is now /dev/nvidia6: the CDI spec is out"),
        ({"env": {"GPUHOOK_CDI_NVIDIA5": "all"}}, "is now /dev/nvidia4: the CDI spec is out"),
        ({"env": {"GPUHOOK_CDI_NVIDIA5": "GPU-9"}}, "unknown device: the CDI spec is out"),
        ({"devices": [{"path": "/dev/nvidia5", "major": 195, "minor": 6}]}, "is not the host's"),
    ],
)
def test_cdi_gives_no_node_that_the_engine_did_not(wish, message):
    with pytest.raises(DeviceError, match=message):
        plan(CDI, **wish)


# The shim.


def through_shim(setting="", host=None, is_read_only=False, driver=DRIVER, **wish):
    """The plan, and what it adds to the spec, for a root with no links in it."""
    made, spec = plan(SHIM, setting, driver, host, **wish), ask(SHIM, **wish)[1]
    if shim.may_edit_root(made, host or Host()):
        edits = plan_root(made, DEBIAN)
        visible, points = shim.places_of(made, edits)
        sites = Sites(is_read_only, visible, {point: point for point in points}, {})
        made = shim.with_files_in_spec(made, edits, spec, sites)
    before = jsonio.dumps(spec.document)
    added = spec_applier.edits(made, spec, "/rootfs")
    assert jsonio.dumps(spec.document) == before
    return made, added


@pytest.mark.parametrize(
    ("options", "has_rules", "left"),
    [
        ({}, True, []),
        ({"rules": [ALLOW_ALL]}, False, []),
        ({"rules": []}, False, ["access"]),
        ({"host": Host(uses_systemd=True)}, True, []),
        ({"host": Host(uses_systemd=True, uses_crun=True)}, True, ["access"]),
        ({"host": Host(uses_systemd=True, has_cgroup_v1=True)}, True, ["guard"]),
        ({"host": Host(uses_systemd=True, has_cgroup_v1=True, uses_crun=True)}, True, ["access"]),
        (
            {
                "host": Host(uses_systemd=True, has_cgroup_v1=True),
                "setting": "gpuhook.guard-cgroup = false",
            },
            True,
            [],
        ),
        ({"host": Host(has_launcher=False)}, True, ["files"]),
        ({"is_read_only": True}, True, ["files"]),
        ({"mounts": [{"destination": "/etc"}]}, True, ["files"]),
        ({"mounts": [{"destination": "/etc/hosts"}]}, True, []),
    ],
)
def test_what_the_shim_leaves_to_a_hook(options, has_rules, left):
    made, added = through_shim(**options)
    assert [*made.live_steps] == left
    assert ("hooks.createRuntime" in added) == bool(left)
    assert ("linux.resources.devices" in added) == has_rules
    assert ("mounts" in added) == ("hooks.createContainer" in added) == ("files" not in left)
    assert (made.procfs_mode, bool(made.procfs)) == (
        ("own-gpus", True) if "files" in left else ("params", False)
    )


def test_the_shim_mounts_nothing_on_a_volume():
    def destinations(*mounts):
        return [mount["destination"] for mount in through_shim(mounts=mounts)[1]["mounts"]]

    everything = [DRIVER_DIR, "/var/run/p/socket", PROFILE, "/dev/dri/by-path"]
    assert destinations() == destinations({"destination": "/dev", "type": "tmpfs"}) == everything
    assert destinations({"destination": "/var/run"}, {"destination": "/dev"}) == [
        DRIVER_DIR,
        PROFILE,
    ]


def test_the_shims_hook_gets_the_very_plan():
    made = through_shim(is_read_only=True, gpus="0,3:1")[0]
    restored = plan_from(jsonio.loads(jsonio.dumps(plain(made))))
    assert restored == made
    assert plan_root(restored, DEBIAN) == plan_root(made, DEBIAN)


@pytest.mark.parametrize(
    ("occupant", "is_linked", "covered"),
    [
        (None, True, None),
        (Occupant(EMPTY), True, None),
        (Occupant(EMPTY, "libcuda.so.470.1", f"{LIB}/libcuda.so.470.1"), True, None),
        (Occupant(OTHER, f"{DRIVER_DIR}/lib/libcuda.so.1"), True, None),
        (Occupant(FILE, "libcuda.so.470.1", f"{DRIVER_DIR}/lib/libcuda.so.470.1"), True, None),
        (Occupant(FILE), False, f"{LIB}/libcuda.so.1"),
        (
            Occupant(FILE, "/opt/libcuda.so.470.1", "/opt/libcuda.so.470.1"),
            False,
            "/opt/libcuda.so.470.1",
        ),
        (Occupant(FILE, "libc.so.6", f"{LIB}/libc.so.6"), False, f"{LIB}/libcuda.so.1"),
        (Occupant(OTHER, "/mnt/libcuda.so.1", "/mnt/libcuda.so.1"), False, f"{LIB}/libcuda.so.1"),
        (Occupant(FILE, "/x/libcuda.so", f"{DRIVER_DIR}/lib/libcuda.so.470.1"), False, None),
        (Occupant(DIRECTORY), False, None),
    ],
)
def test_what_an_image_owns_is_covered_and_litter_replaced(occupant, is_linked, covered):
    path = f"{LIB}/libcuda.so.1"
    edits = around(plan_root(plan(HOOK), DEBIAN), {path: occupant} if occupant else {}, {})
    assert (path in [link.path for link in edits.links]) == is_linked
    assert [one.target for one in edits.mounts if "libcuda" in one.target] == [covered] * bool(
        covered
    )


def test_links_are_relative_to_where_they_really_are():
    edits = around(plan_root(plan(HOOK), DEBIAN), {}, {LIB: "/opt/a/b/c", "/usr/lib": "/opt/a/lib"})
    targets = {link.target.rpartition("/")[0] for link in edits.links if "libcuda" in link.path}
    assert targets == {"", "../../lib/gpuhook-driver/lib"}


@pytest.mark.parametrize("way", [HOOK, SHIM, FLAGS])
@pytest.mark.parametrize(("profile", "has_drm"), [("1g.10gb", False), ("1g.24gb+gfx", True)])
def test_only_a_mig_device_that_can_draw_gets_the_drm_nodes(way, profile, has_drm):
    gpus = [
        gpu.replace(migs=[mig.replace(profile=profile) for mig in gpu.migs])
        for gpu in DRIVER.inventory.gpus
    ]
    driver = DRIVER.replace(inventory=DRIVER.inventory.replace(gpus=gpus))
    made = plan(way, "", driver, gpus="3:1", capabilities="all")
    assert any("/dri/" in node.path for node in made.nodes) == bool(made.node_links) == has_drm
