"""The device plugin's decisions: what is offered, which devices are preferred, and the answer."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hook.device_plugin import allocation, engine, news, offer, placement, survey, wire
from hook.device_plugin.facts import Place, Survey, survey_from
from hook.device_plugin.offer import Device, Offer
from hook.device_plugin.settings import POLICIES, Settings
from hook.driver.gpus.inventory import Gpu, Mig
from hook.errors import DeviceError
from hook.record import plain

GPU = "nvidia.com/gpu"
LOST = {"fault": "is lost", "is_lost": True}


def gpu(index, *profiles, **fields):
    migs = [Mig(n, f"MIG-{index}-{n}", n, 0, profile) for n, profile in enumerate(profiles)]
    whole = Gpu(index, index, f"GPU-{index}", f"bus{index}", mig_mode=bool(migs), migs=migs)
    return whole.replace(**fields)


def seen(*gpus, **fields):
    """With the CDI spec that `refresh` would write."""
    sound = [one for one in gpus if not one.fault]
    uuids = [device.uuid for one in sound for device in (one.migs if one.mig_mode else [one])]
    return Survey(gpus=gpus, cdi_names=[*map(offer.cdi_name, uuids)]).replace(**fields)


def after(*surveys, **settings):
    current = Offer()
    for one in surveys:
        current = offer.decide(one, Settings(**settings), current)
    return current


def shown(decided):
    """By resource without its vendor, the ids, with ! before those that are unhealthy."""
    return {
        resource.removeprefix("nvidia.com/"): " ".join(
            "!" * bool(one.problem) + name for one in devices for name in one.ids()
        )
        for resource, devices in decided.by_resource().items()
    }


@pytest.mark.parametrize(
    ("strategy", "gpus", "expected", "said"),
    [
        ("none", [gpu(0), gpu(1)], {"gpu": "GPU-0 GPU-1"}, ""),
        ("none", [gpu(0, **LOST), gpu(1)], {"gpu": "!GPU-0 GPU-1"}, "GPU 0 (bus0) is lost"),
        ("none", [gpu(0, uuid=""), gpu(1)], {"gpu": "GPU-1"}, "has no UUID"),
        ("none", [gpu(0, "1g.5gb"), gpu(1)], {"gpu": "!GPU-0 GPU-1"}, "single or mixed"),
        ("single", [gpu(0), gpu(1)], {"gpu": "GPU-0 GPU-1"}, ""),
        ("single", [gpu(0, "1g.5gb"), gpu(1, "1g.5gb")], {"gpu": "MIG-0-0 MIG-1-0"}, ""),
        ("single", [gpu(0, "1g.5gb"), gpu(1)], {"gpu": "!MIG-0-0 !GPU-1"}, "and whole GPUs"),
        ("single", [gpu(0, "1g.5gb", "2g.10gb")], {"gpu": "!MIG-0-0 !MIG-0-1"}, "choose mixed"),
        ("single", [gpu(0, "1g.5gb"), gpu(1, **LOST)], {"gpu": "MIG-0-0 !GPU-1"}, "is lost"),
        ("single", [gpu(0, "1g.5gb"), gpu(1, mig_mode=True)], {"gpu": "MIG-0-0"}, "no instance"),
        ("mixed", [gpu(0, ""), gpu(1)], {"gpu": "GPU-1"}, "does not tell the MIG profiles"),
        (
            "mixed",
            [gpu(0, "1g.5gb", "1g.5gb+me", "1c.2g.10gb"), gpu(1), gpu(2, "1g.5gb")],
            {
                "gpu": "GPU-1",
                "mig-1g.5gb": "MIG-0-0 MIG-2-0",
                "mig-1g.5gb.me": "MIG-0-1",
                "mig-1c.2g.10gb": "MIG-0-2",
            },
            "",
        ),
    ],
)
def test_what_is_offered(strategy, gpus, expected, said):
    decided = after(seen(*gpus), mig_strategy=strategy)
    assert shown(decided) == expected
    reasons = " ".join([*decided.notes, *(one.problem for one in decided.devices)]).strip()
    assert said in reasons and bool(said) == bool(reasons)


PAIR = seen(gpu(0), gpu(1, "1g.5gb"))
WITHOUT_NVML = seen(gpu(0, mig_mode=None), gpu(1, mig_mode=True), nvml_failure="no answer")


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ([Survey("no driver")], {"gpu": "!GPU-0", "mig-1g.5gb": "!MIG-1-0"}),
        ([Survey("no driver"), PAIR], {"gpu": "GPU-0", "mig-1g.5gb": "MIG-1-0"}),
        ([WITHOUT_NVML], {"gpu": "GPU-0", "mig-1g.5gb": "!MIG-1-0"}),
        ([seen(gpu(0), gpu(1, **LOST))], {"gpu": "GPU-0", "mig-1g.5gb": "!MIG-1-0"}),
        ([seen(gpu(0, uuid="", **LOST), gpu(1))], {"gpu": "!GPU-0 GPU-1"}),
        ([seen(gpu(1))], {"gpu": "GPU-1 !GPU-0"}),
        ([seen(gpu(0), gpu(1, "2g.10gb"))], {"gpu": "GPU-0", "mig-2g.10gb": "MIG-1-0"}),
        ([seen(gpu(0), gpu(1, mig_mode=True))], {"gpu": "GPU-0"}),
        # Another card in the slot, and the same card in another slot.
        ([seen(gpu(0, uuid="GPU-new"), gpu(1))], {"gpu": "GPU-new GPU-1"}),
        ([seen(gpu(0, bus_id="bus9"), gpu(1))], {"gpu": "GPU-0 GPU-1"}),
    ],
)
def test_what_becomes_of_devices_that_were_offered(later, expected):
    assert shown(after(PAIR, *later, mig_strategy="mixed")) == expected


def test_a_partitioned_gpu_is_not_offered_whole_when_nvml_fails():
    decided = after(WITHOUT_NVML, mig_strategy="single")
    assert shown(decided) == {"gpu": "GPU-0"}
    assert "only NVML can tell the MIG devices of GPU 1" in decided.notes[0]


@pytest.mark.parametrize(
    ("strategies", "unusable", "expected"),
    [
        (["cdi-cri"], [], "!GPU-0 GPU-1"),
        (["envvar", "cdi-annotations"], [], "!GPU-0 GPU-1"),
        (["envvar"], ["cdi-cri"], "GPU-0 GPU-1"),
        (["cdi-cri"], ["cdi-cri"], "!GPU-0 !GPU-1"),
        (["volume-mounts"], ["volume-mounts"], "!GPU-0 !GPU-1"),
        (["volume-mounts", "envvar"], ["volume-mounts"], "GPU-0 GPU-1"),
    ],
)
def test_a_device_is_healthy_only_if_a_pod_can_get_it(strategies, unusable, expected):
    narrowed = seen(gpu(0), gpu(1)).replace(
        cdi_names=[f"{GPU}=0", f"{GPU}=GPU-1"], unusable_strategies=dict.fromkeys(unusable, "off")
    )
    assert shown(after(narrowed, list_strategies=strategies)) == {"gpu": expected}


def test_replicas_have_nvidias_ids_and_names():
    shared = {"mig_strategy": "mixed", "replicas": {GPU: 2}}
    assert shown(after(PAIR, **shared)) == {"gpu": "GPU-0::0 GPU-0::1", "mig-1g.5gb": "MIG-1-0"}
    assert [*shown(after(PAIR, **shared, rename_shared=True))] == ["gpu.shared", "mig-1g.5gb"]


def test_a_feature_comes_along_only_if_a_spec_defines_it():
    with_gds = seen(gpu(0)).replace(cdi_names=[f"{GPU}=GPU-0", "nvidia.com/gds=all"])
    decided = after(with_gds, features=["gds", "mofed"])
    assert decided.extras == ["nvidia.com/gds=all"]
    assert ["--mode mofed" in note for note in decided.notes] == [True]


def test_each_change_is_told_once():
    eight = seen(*map(gpu, range(8)))
    one_lost = seen(gpu(0, **LOST), *map(gpu, range(1, 8)))
    surveys = [eight, eight, one_lost, one_lost, Survey("no driver"), eight]
    offers = [after(*surveys[:count]) for count in range(len(surveys) + 1)]
    steps = [*itertools.pairwise(offers)]
    assert [[one[:2] for one in news.notices(*step)] for step in steps] == [
        [("GPUsOffered", f"the node has 8 of {GPU}")],
        [],
        [("GPUUnhealthy", "GPU-0 is unhealthy: GPU 0 (bus0) is lost")],
        [],
        [("GPUUnhealthy", "8 devices are unhealthy: no driver")],
        [("GPUHealthy", "8 devices are healthy again")],
    ]
    assert [len(news.health_changes(*step)) for step in steps] == [0, 0, 1, 0, 7, 8]


def test_a_survey_crosses_the_pipe_whole():
    sent = PAIR.replace(places={"bus0": Place(0, ["pci0000:00"], {"switch": 12})}, errors=["x"])
    assert survey_from(json.loads(json.dumps(plain(sent)))) == sent


@pytest.mark.parametrize(("text", "node"), [("1\n", 1), ("0\n", 0), ("-1\n", None), ("", None)])
def test_a_place_is_read_from_sysfs(tmp_path, text, node):
    home = tmp_path / "platform/4000.pcie/pci0000:3a/0000:3a:00.0/10000:3b:00.0/0000:3d:00.0"
    home.mkdir(parents=True)
    (home / "numa_node").write_text(text)
    (tmp_path / home.name).symlink_to(home)
    bridges = ["pci0000:3a", "0000:3a:00.0", "10000:3b:00.0"]
    assert survey.place_of(Gpu(bus_id=home.name), str(tmp_path)) == Place(node, bridges)
    assert survey.place_of(Gpu(bus_id="0000:99:00.0"), str(tmp_path)) == Place()


OFF = {"cdiSpecDirs": ["/etc/cdi"], "enableCDI": False}


@pytest.mark.parametrize(
    ("configs", "said"),
    [
        ([], ""),
        ([{"containerd": {}}], "has no CDI"),
        ([OFF], "CDI is off"),
        ([{**OFF, "enableCDI": True}], ""),
        ([{"cdiSpecDirs": []}], ""),
        ([OFF, {**OFF, "enableCDI": True}], ""),
    ],
)
def test_an_engine_without_cdi_is_known(configs, said):
    problem = engine.judge(configs)
    assert said in problem and bool(said) == bool(problem)


# The preferred allocation.


def machine(count=8, replicas=0, nvlinks=None):
    """Two GPUs to a switch, two switches to a host bridge, and two of those to a NUMA node."""

    def device(n):
        bridges = [f"host{n // 4}", f"root{n // 2}", f"switch{n // 2}", f"port{n}"]
        place = Place(n // 8, bridges, (nvlinks or {}).get(n, {}))
        return Device(str(n), GPU, f"bus{n}", place, replicas)

    return offer.by_id([*map(device, range(count))])


def preferred(devices, size, available=None, required="", policy="distributed"):
    free = [*devices][::-1] if available is None else available.split()
    return " ".join(sorted(placement.prefer(devices, free, required.split(), size, policy)))


@pytest.mark.parametrize(
    ("available", "required", "size", "expected"),
    [
        ("1 2 3 4", "", 2, "2 3"),
        ("3 4 6 8", "", 2, "4 6"),
        ("0 8 12", "", 2, "12 8"),
        ("0 1 2 4 5 6 7", "", 4, "4 5 6 7"),
        ("0 1 2 3 4 5", "4", 2, "4 5"),
        # What is left over stays useful: no pair is split, and no four are.
        ("0 1 3 4 5", "", 1, "3"),
        ("0 1 2 3 4 5", "", 2, "4 5"),
        ("0 1", "", 3, "0 1"),
        ("0 gone", "", 1, "0"),
        ("0 gone", "", 2, "0 gone"),
    ],
)
def test_close_gpus_are_preferred(available, required, size, expected):
    assert preferred(machine(16), size, available, required) == expected


def test_nvlink_outweighs_pci():
    links = {0: {"bus7": 1}, 2: {"bus5": 2}, 3: {"switch": 6}, 4: {"switch": 6}}
    devices = machine(nvlinks=links)
    assert preferred(devices, 2) == "3 4"
    assert preferred(devices, 2, "0 1 2 3 5 7") == "2 5"
    assert preferred(devices, 2, "0 1 7") == "0 7"


def test_a_large_node_gets_a_close_set_too():
    free = " ".join(str(n) for n in range(80) if n % 8 or n == 40)
    assert preferred(machine(80), 8, free) == " ".join(map(str, range(40, 48)))


def test_mig_devices_fill_one_gpu_before_the_next():
    migs = offer.by_id([Device(f"{g}.{n}", GPU, f"bus{g}") for g in range(2) for n in range(3)])
    assert preferred(migs, 1, "0.0 0.1 0.2 1.2") == "1.2"
    assert preferred(migs, 2, "0.0 1.1 1.2") == "1.1 1.2"


def test_replicas_are_spread_or_packed():
    devices = machine(4, replicas=3)
    free = " ".join(name for name in devices if name != "0::0")
    assert preferred(devices, 1, free) == "1::0"
    assert preferred(devices, 3, free) == "1::0 2::0 3::0"
    assert preferred(devices, 2, free, required="3::0") == "2::0 3::0"
    assert preferred(devices, 2, free, policy="packed") == "0::1 0::2"


@given(st.data(), st.sampled_from([0, 2]), st.integers(-1, 20), st.sampled_from(POLICIES))
def test_every_question_gets_a_sound_answer(data, replicas, size, policy):
    devices = machine(16, replicas)
    ids = st.sampled_from([*devices, "gone", ""])
    available, required = data.draw(st.lists(ids)), data.draw(st.lists(ids, max_size=3))
    answer = placement.prefer(devices, available, required, size, policy)
    assert {*required} <= {*answer} <= {*available, *required}
    assert len(answer) == len({*answer})
    assert len(answer) == max(len({*required}), min(size, len({*available, *required})))


# Allocate.

SHARED = offer.by_id([Device(uuid, GPU, replicas=2) for uuid in ("GPU-a", "GPU-b")])
NAMES = [f"{GPU}=GPU-a", f"{GPU}=GPU-b", "nvidia.com/gds=all"]
ROOT = "/var/run/nvidia-container-devices"
LISTED = {"NVIDIA_VISIBLE_DEVICES": "GPU-a,GPU-b"}


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("cdi-cri", {"envs": LISTED, "cdi_devices": [{"name": name} for name in NAMES]}),
        (
            "cdi-annotations",
            {"envs": LISTED, "annotations": {"cdi.k8s.io/gpuhook_gpu": ",".join(NAMES)}},
        ),
        ("envvar", {"envs": {**LISTED, "NVIDIA_GDS": "enabled"}}),
        (
            "volume-mounts",
            {
                "envs": {"NVIDIA_VISIBLE_DEVICES": ROOT, "NVIDIA_GDS": "enabled"},
                "mounts": [
                    {"host_path": "/dev/null", "container_path": f"{ROOT}/GPU-{n}"} for n in "ab"
                ],
            },
        ),
    ],
)
def test_each_gpu_is_named_once(strategy, expected):
    settings = Settings(list_strategies=[strategy], features=["gds"])
    ids = ["GPU-a::0", "GPU-b::1", "GPU-a::1"]
    assert allocation.respond(SHARED, ids, NAMES[2:], settings) == expected


@pytest.mark.parametrize(
    ("ids", "said"),
    [(["all"], "no longer has 'all'"), (["GPU-a::0", "GPU-b::0"], "ask for 1")],
)
def test_an_allocation_is_refused(ids, said):
    with pytest.raises(DeviceError, match=said):
        allocation.respond(SHARED, ids, [], Settings(one_replica_each=True))


def test_numa_node_0_is_on_the_wire():
    """An empty NUMANode inside TopologyInfo inside Device: 0 is a default, and has no bytes."""
    listed = wire.DeviceList(devices=[{"id": "a", "topology": {"nodes": [{"id": 0}]}}])
    assert listed.SerializeToString() == b"\x0a\x07\x0a\x01a\x1a\x02\x0a\x00"
