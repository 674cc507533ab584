"""The decision that `driver prepare` and the driver manager share, and the manager's parts."""

import math
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hook.config import Config
from hook.driver import kernel, origin
from hook.errors import InputError, UnavailableError
from hook.upgrade import driver_container, prepare, unloading
from hook.upgrade.decision import Facts, Options, decide
from hook.upgrade.holders import Holders, Module, Process
from hook.upgrade.operator import mofed, pci, rivals, variables

OLD, NEW = "550.163.01", "570.86.15"
NOTHING, HOSTS_UNLOADED, HOSTS = Facts(), Facts(None, True), Facts(OLD, True, "a")
STORED, UNSTORED = Facts(OLD, False, "a"), Facts(OLD)
CONTROLLED = STORED.replace(has_upgrade_controller=True)

ROOM = "clear_root forget_digest remove_rivals expect_driver restore_node"
INSTALL = f"install: stop_dra_plugin {ROOM}"
REUSE = "reuse: stop_operands stop_dra_plugin clear_root restore_node"
EVICTING = f"unload: check_holders evict stop_operands evict stop_dra_plugin unload {ROOM}"
NOT_EVICTING = f"unload: check_holders stop_operands stop_dra_plugin unload {ROOM}"
LEAVE = "host-managed: label_preinstalled restore_node"


def summary(options, facts):
    decision = decide(options, facts)
    return " ".join((f"{decision.verdict}:", *(step.name.lower() for step in decision.steps)))


@pytest.mark.parametrize(
    ("facts", "version", "digest", "expected"),
    [
        (NOTHING, NEW, "", "install: expect_driver"),
        (HOSTS_UNLOADED, NEW, "", "install: expect_driver"),
        (HOSTS_UNLOADED, "", "a", "host-managed:"),
        (HOSTS, OLD, "", "host-managed:"),
        (HOSTS, "", "a", "host-managed:"),
        (STORED, OLD, "", "reuse:"),
        (UNSTORED, OLD, "", "reuse:"),
        (STORED, NEW, "", "unload: unload expect_driver"),
        (STORED, "", "a", "reuse:"),
        (STORED, OLD, "a", "reuse:"),
        (STORED, "550", "a", "reuse:"),
        (STORED, "570", "a", "unload: unload expect_driver"),
        (STORED, "550.163", "a", "unload: unload expect_driver"),
        (STORED, OLD, "b", "unload: unload expect_driver"),
        (UNSTORED, OLD, "a", "unload: unload expect_driver"),
    ],
)
def test_what_prepare_decides(facts, version, digest, expected):
    options = Options(version, 30, digest=digest)
    assert summary(options, facts) == expected
    evicting = expected.replace(": unload", ": evict unload")
    assert summary(options.replace(evict=True), facts) == evicting


@pytest.mark.parametrize(
    ("facts", "environment", "expected"),
    [
        (NOTHING, {}, INSTALL),
        (NOTHING, {"GPU_DIRECT_RDMA_ENABLED": "true"}, f"{INSTALL} await_mofed"),
        (HOSTS_UNLOADED, {}, LEAVE),
        (HOSTS, {"FORCE_REINSTALL": "true"}, LEAVE),
        (STORED, {}, REUSE),
        (CONTROLLED, {"GPU_DIRECT_RDMA_ENABLED": "true"}, REUSE),
        (STORED, {"DRIVER_VERSION": OLD}, REUSE),
        (STORED, {"DRIVER_VERSION": NEW}, EVICTING),
        (STORED, {"FORCE_REINSTALL": "true"}, EVICTING),
        (STORED, {"DRIVER_CONFIG_DIGEST": "b", "DRIVER_VERSION": OLD}, EVICTING),
        (STORED, {"DRIVER_CONFIG_DIGEST": "", "DRIVER_VERSION": OLD}, EVICTING),
        (UNSTORED, {"DRIVER_CONFIG_DIGEST": ""}, EVICTING),
        (UNSTORED, {}, EVICTING),
        (UNSTORED, {"ENABLE_GPU_POD_EVICTION": "false"}, NOT_EVICTING),
        (UNSTORED, {"ENABLE_GPU_POD_EVICTION": "false", "ENABLE_AUTO_DRAIN": "true"}, EVICTING),
        (CONTROLLED, {"DRIVER_CONFIG_DIGEST": "b", "ENABLE_AUTO_DRAIN": "true"}, NOT_EVICTING),
    ],
)
def test_what_the_manager_decides(facts, environment, expected):
    given = variables.read(
        {"DRIVER_CONFIG_DIGEST": "a", "ENABLE_AUTO_DRAIN": "false", **environment}
    )
    assert summary(given.options, facts) == expected


@pytest.mark.parametrize(
    ("loaded", "libraries", "has_module", "state", "is_hosts"),
    [
        (None, [OLD], True, None, True),
        (None, [OLD], False, None, False),
        (None, [], True, None, False),
        (OLD, [OLD], False, None, True),
        (OLD, [OLD], True, "a\n", True),
        (OLD, [OLD], False, "a\n", False),
        (NEW, [OLD], True, "a\n", False),
        (NEW, [OLD], False, "", False),
    ],
)
def test_whose_driver_it_is(monkeypatch, tmp_path, loaded, libraries, has_module, state, is_hosts):
    monkeypatch.setattr(kernel, "init_state", lambda: "live" if loaded else "")
    monkeypatch.setattr(kernel, "module_version", lambda: loaded)
    monkeypatch.setattr(
        origin.search, "installed_versions", lambda root, _: libraries * (root == "/")
    )
    monkeypatch.setattr(origin, "_MODULE_TREES", [tmp_path])
    monkeypatch.setattr(driver_container, "STATE_FILE", str(tmp_path / "state"))
    (tree := tmp_path / os.uname().release).mkdir()
    (tree / "modules.dep").write_text("kernel/a.ko:\n" + "updates/nvidia.ko:\n" * has_module)
    if state:
        (tmp_path / "state").write_text(state)
    facts = prepare.observe(Config(), Options("", 0, digest="a"))
    assert facts == Facts(loaded, is_hosts, "a" if state else "")


@given(
    st.sampled_from(
        ["nvidia", "nvidia-current", "nvidia-current-open", "nvidia-tesla-470", "nvidia_390"]
    ),
    st.sampled_from(
        ["nvidiafb", "nvidia-uvm", "i2c-nvidia-gpu", "nvidia-wmi-ec-backlight", "typec_nvidia"]
    ),
    st.sampled_from(["", ".xz", ".zst"]),
    st.sampled_from(["", "updates/dkms/", "kernel/nvidia/"]),
)
def test_only_the_drivers_own_module_counts(ours, other, compression, directory):
    others = f"{directory}{other}.ko{compression}: {directory}{ours}.ko{compression}\n"
    assert not origin.lists_the_module(others)
    assert origin.lists_the_module(f"{others}{directory}{ours}.ko{compression}:\n")


@pytest.mark.parametrize(
    ("devices", "drm_references", "is_pinned"),
    [(["nvidia0"], 0, False), (["nvidia0"], 1, True), (["dri/card0"], 1, False)],
)
def test_a_console_pins_the_driver_whoever_else_holds_it(devices, drm_references, is_pinned):
    modules = [Module("nvidia_drm", drm_references, []), Module("nvidia", 2, ["nvidia_drm"])]
    assert Holders([Process(7, "python", 0, devices)], modules).is_pinned() == is_pinned


# The variables.


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[(text, math.inf) for text in ("0s", "0", "", "0h0m")],
        *[
            ("90s", 90),
            (" 600 ", 600),
            ("1h30m", 5400),
            ("1.5m", 90),
            ("+.5s", 0.5),
            ("250ms", 0.25),
        ],
    ],
)
def test_the_drains_limit(text, seconds):
    assert variables.read({"DRAIN_TIMEOUT_SECONDS": text}).options.timeout == seconds


def test_force_has_a_time_to_act_at():
    options = variables.read({"DRAIN_TIMEOUT_SECONDS": "0s", "GPUHOOK_FORCE": "true"}).options
    assert (options.timeout, options.evict_unmanaged) == (300, False)


UNITS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}


@given(
    st.lists(st.tuples(st.integers(0, 9999), st.sampled_from(list(UNITS))), min_size=1, max_size=6)
)
def test_a_duration_is_the_sum_of_its_terms(terms):
    text = "".join(f"{number / 4}{unit}" for number, unit in terms)
    expected = sum(number / 4 * UNITS[unit] for number, unit in terms)
    assert variables.parse_duration(text) == pytest.approx(expected)
    for damaged in (f"-{text}", f"{text}5", f"{text} 1s", f"s{text}", f"{text}1d"):
        assert variables.parse_duration(damaged) is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("DRAIN_TIMEOUT_SECONDS", text) for text in ("soon", "nan", "inf", ".s", "9" * 400)],
        ("DRAIN_USE_FORCE", "ture"),
        ("DRIVER_VERSION", "latest"),
        ("NODE_LABEL_FOR_GPU_POD_EVICTION", "example.com/a=true"),
    ],
)
def test_a_bad_variable_is_named(name, value):
    with pytest.raises(InputError, match=f"{name} is '.*driver.manager.env"):
        variables.read({name: value})


@pytest.mark.parametrize(("evicts", "selector"), [("true", ""), ("False", "team=ml")])
def test_the_selector_narrows_only_a_drain(evicts, selector):
    environment = {"ENABLE_GPU_POD_EVICTION": evicts, "DRAIN_POD_SELECTOR_LABEL": "team=ml"}
    assert variables.read(environment).selector == selector


# Rival drivers and MOFED, on a sysfs of plain files.


@pytest.fixture
def add_device(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel, "PCI_DEVICES", str(tmp_path / "devices"))
    monkeypatch.setattr(kernel, "MODULES", str(tmp_path / "module"))
    monkeypatch.setattr(rivals.log.Sinks, "events", False)

    def add(name, vendor=pci.NVIDIA, kind="0x030200", driver="", override="(null)"):
        (device := tmp_path / "devices" / name).mkdir(parents=True)
        for file, text in ("vendor", vendor), ("class", kind), ("driver_override", override):
            (device / file).write_text(f"{text}\n")
        if driver:
            (home := tmp_path / "drivers" / name / driver).mkdir(parents=True)
            (device / "driver").symlink_to(home)
        return device

    return add


def is_unbound(device):
    request = device / "driver/unbind"
    return request.is_file() and request.read_text() == device.name


def test_gpus_are_taken_from_vfio_and_nothing_else_is(add_device):
    stuck = add_device("0000:00:01.0", driver="vfio-pci")
    (stuck / "driver/unbind").mkdir()
    card = add_device("0000:01:00.0", kind="0x030000", driver="vfio-pci", override="vfio-pci")
    audio = add_device("0000:01:00.1", kind="0x040300", driver="vfio-pci")
    (card / f"consumer:pci:{audio.name}").touch()
    grace = add_device("0009:01:00.0", driver="nvgrace_gpu_vfio_pci")
    reserved = add_device("0000:02:00.0", override="vfio-pci")
    switch = add_device("0000:03:00.0", kind="0x068000", driver="vfio-pci")
    foreign = add_device("0000:04:00.0", vendor="0x1002", driver="vfio-pci", override="vfio-pci")
    rivals.remove()
    assert [*map(is_unbound, (card, audio, grace, switch, foreign))] == [True] * 3 + [False] * 2
    overrides = [pci.attribute(device, "driver_override") for device in (card, reserved, foreign)]
    assert overrides == ["", "", "vfio-pci"]


@pytest.mark.parametrize("holder", ["console", "display server"])
def test_nouveau_goes_once_its_gpu_is_unbound(add_device, monkeypatch, capfd, holder):
    gpu = add_device("0000:01:00.0", driver="nouveau")
    monkeypatch.setattr(kernel, "init_state", lambda name: "live")
    monkeypatch.setattr(
        unloading, "remove_module", lambda _: holder == "console" and is_unbound(gpu)
    )
    monkeypatch.setattr(rivals, "RELEASE_SECONDS", 0)
    if holder == "console":
        rivals.remove()
        assert "unloaded nouveau" in capfd.readouterr().err
    else:
        with pytest.raises(UnavailableError, match=r"nouveau is in use.*blacklist"):
            rivals.remove()


@pytest.mark.parametrize("is_hosts", [False, True])
def test_mofed_is_awaited_only_with_a_mellanox_card(add_device, monkeypatch, tmp_path, is_hosts):
    signs = [tmp_path / "ready", tmp_path / "module/mlx5_core/initstate"]
    signs[1].parent.mkdir(parents=True)
    monkeypatch.setattr(mofed, "READY_FILE", str(signs[0]))
    signs[not is_hosts].write_text("live\n")
    naps = []
    monkeypatch.setattr(
        mofed.time, "sleep", lambda _: naps.append(signs[is_hosts].write_text("live\n"))
    )
    mofed.wait(is_hosts)
    assert not naps
    add_device("0000:05:00.0", vendor=pci.MELLANOX)
    mofed.wait(is_hosts)
    assert len(naps) == 1
