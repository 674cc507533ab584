"""Judging running containers, and the grant that follows a change. No lab is needed."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hook.apply import grant
from hook.apply.grant import Grant
from hook.containers import attachment, judgement, names, succession
from hook.containers.facts import Facts
from hook.containers.observation import Observed, Process
from hook.driver.gpus.inventory import PROCFS, Gpu, Inventory, Mig
from hook.driver.nodes import Node
from hook.errors import DeviceError
from hook.linux import mount_table
from hook.oci import Spec

NEW, OLD = "550.54.15", "535.104.05"
A, B = Gpu(0, 3, "GPU-a", "0000:01:00.0"), Gpu(1, 4, "GPU-b", "0000:02:00.0")
CTL, UVM = Node("/dev/nvidiactl", 195, 255), Node("/dev/nvidia-uvm", 509, 0)
NODE_A, NODE_B = Node("/dev/nvidia3", 195, 3), Node("/dev/nvidia4", 195, 4)
GIVEN = Grant([CTL, UVM, NODE_A], {"GPU-a": 3}, NEW, ["compute"])
FACTS = Facts(NEW, {"nvidia-uvm": 509, "nvidia-caps": 508}, Inventory([A, B]), knows_migs=True)
SEEN = Observed(version=NEW, is_ours=True)
SWAPPED = Inventory([A.replace(minor=4), B.replace(minor=3)])
ONLY_NODES = {"devices": {}, "version": ""}
CAPS = [Node(f"/dev/nvidia-caps/nvidia-cap{minor}", 508, minor) for minor in (1, 2)]
TWO_MIGS = {"nodes": [CTL, NODE_A, *CAPS], "devices": {"MIG-x": 3, "MIG-y": 3}}


def parted(*instances):
    migs = [Mig(index, uuid, gi, 0) for index, (uuid, gi) in enumerate(instances)]
    guarded = {gi: f"gpu3/gi{gi}/ci0/access" for gi in (1, 2, 3)}
    return {"inventory": Inventory([A.replace(migs=migs), B]), "guarded": guarded}


def case(name, expected, record=None, facts=None, **seen):
    arguments = GIVEN.replace(**record or {}), replace(FACTS, **facts or {}), replace(SEEN, **seen)
    return pytest.param(*arguments, expected, id=name)


# A problem that repair cannot mend has an exclamation mark.
@pytest.mark.parametrize(
    ("record", "facts", "seen", "expected"),
    [
        case("sound", ""),
        case("not asked yet", "", facts={"inventory": None}),
        case("denied", "rules", refused={(195, 3)}),
        case("node", "nodes", missing_nodes=[CTL]),
        case("no nodes asked for", "", {"without": ["nodes"]}, missing_nodes=[CTL]),
        case("old driver", "old-driver", {"version": OLD}, version=OLD),
        case("NVIDIA's old driver", "old-driver!", ONLY_NODES, version=OLD, is_ours=False),
        case("its own driver", "", ONLY_NODES, version="", is_ours=False),
        case("unmounted", "driver-files", version="", is_ours=False),
        case("emptied", "driver-files", lacks_files=True),
        case("starting", "", version="", is_ours=False, has_root=False),
        case("moved", "hidden!", version="", is_ours=False, has_root=False, has_left_root=True),
        case("old libraries", "old-libraries!", with_old_libraries=[Process(7, "python")]),
        case("unloaded", "no-driver!", facts={"version": "", "majors": {}, "inventory": None}),
        case("cut short", "unfinished", {"unfinished": grant.DEVICES}),
        case("lost", "gpu!", facts={"inventory": Inventory([A.replace(fault="is lost"), B])}),
        case("another is lost", "", facts={"inventory": Inventory([A, B.replace(fault="x")])}),
        case("lost and nameless", "gpu!", facts={"inventory": Inventory([Gpu(0, fault="x"), B])}),
        case("kept from us", "", facts={"inventory": Inventory([B], withheld=[3])}),
        case("removed", "gpu!", facts={"inventory": Inventory([B])}),
        case("replaced", "excess gpu!", facts={"inventory": Inventory([B.replace(minor=3)])}),
        case("no UUIDs", "", facts={"inventory": Inventory([A.replace(uuid="")], PROCFS)}),
        case("minors swapped", "numbers excess", facts={"inventory": SWAPPED}),
        case("privileged", "numbers", facts={"inventory": SWAPPED}, is_unfiltered=True),
        case("major moved", "numbers", facts={"majors": {"nvidia-uvm": 507}}),
        case("major taken", "excess no-driver!", facts={"majors": {"vfio": 509}}),
        case("major free", "no-driver!", facts={"majors": {}}),
        case(
            "taken back",
            "no-driver!",
            {"revoked": [UVM]},
            {"majors": {"vfio": 509}},
            refused={(509, 0)},
        ),
        case("major returned", "numbers", {"revoked": [UVM]}, refused={(509, 0)}),
        case("detached", "", {"revoked": [NODE_B]}, refused={(195, 4)}),
        case("detached and back", "excess", {"revoked": [NODE_B]}),
        case("MIG gone", "excess gpu!", {"devices": {"MIG-x": 3}}),
        case("MIG", "", TWO_MIGS, parted(("MIG-x", 1), ("MIG-y", 2))),
        case("MIG replaced", "excess gpu!", TWO_MIGS, parted(("MIG-x", 1), ("MIG-z", 2))),
        case("MIG moved", "numbers", TWO_MIGS, parted(("MIG-x", 1), ("MIG-y", 3))),
        case("MIG turned on", "gpu!", facts=parted(("MIG-x", 1))),
        case("MIG unknown", "", {"devices": {"MIG-x": 3}}, {"knows_migs": False}),
    ],
)
def test_judging(record, facts, seen, expected):
    problems = judgement.judge(judgement.completed(record, facts, seen), facts, seen)
    assert " ".join(one.kind + "!" * (not one.is_repairable) for one in problems) == expected


def following(old, devices, facts, *planned, is_adding=False):
    plan = SimpleNamespace(
        nodes=planned, gpus=[gpu for gpu in facts.inventory.gpus if not gpu.fault]
    )
    new = succession.after(old, devices, plan, facts, is_adding)
    return grant.numbers(new.held()), grant.numbers(new.revoked)


def test_a_repair_adds_no_kind_of_node_and_keeps_a_strangers():
    other, modeset = (
        Node("/dev/infiniband/uverbs0", 231, 192),
        Node("/dev/nvidia-modeset", 195, 254),
    )
    old = GIVEN.replace(nodes=[CTL, NODE_A, other])
    assert following(old, old.devices, FACTS, CTL, modeset, UVM, NODE_A) == (
        grant.numbers(old.nodes),
        set(),
    )


def test_numbers_follow_the_driver():
    channel = Node("/dev/nvidia-caps-imex-channels/channel0", 500, 0)
    facts = replace(
        FACTS, inventory=SWAPPED, majors={"nvidia-uvm": 500, "nvidia-caps-imex-channels": 509}
    )
    old = GIVEN.replace(nodes=[CTL, UVM, NODE_A, channel], revoked=[UVM, NODE_A, channel])
    assert following(old, old.devices, facts, CTL, UVM.replace(major=500), NODE_B) == (
        {(195, 255), (500, 0), (509, 0), (195, 4)},
        {(195, 3)},
    )


def test_a_faulty_gpu_stays_until_it_is_detached():
    facts = replace(FACTS, inventory=Inventory([A.replace(fault="is lost"), B]))
    both = {"GPU-a": 3, "GPU-b": 4}
    assert succession.to_plan(GIVEN, both, facts) == ["GPU-b"]
    assert (195, 3) in following(GIVEN, both, facts, CTL, NODE_B, is_adding=True)[0]
    assert following(GIVEN, {}, facts, CTL)[1] == {(195, 3)}


def test_a_number_that_was_taken_back_does_not_return():
    facts = replace(FACTS, majors={"vfio": 509})
    old = GIVEN.replace(revoked=[UVM])
    assert following(old, old.devices, facts, CTL, NODE_A)[1] == {(509, 0)}


def test_naming_what_to_detach():
    migs = [Mig(0, "MIG-x", 1, 0), Mig(1, "MIG-y", 2, 0)]
    facts = replace(FACTS, inventory=Inventory([A, B.replace(migs=migs)]))
    held = Grant(devices={"GPU-a": 3, "MIG-x": 4, "MIG-y": 4, "GPU-gone": 5})
    for name, meant in {
        "0000:01:00.0": {"GPU-a"},
        "1": {"MIG-x", "MIG-y"},
        "1:1": {"MIG-y"},
        "gpu-GONE": {"GPU-gone"},
    }.items():
        assert attachment.chosen([name], held, facts) == meant
    with pytest.raises(DeviceError, match="it has 0, 1:0, 1:1, GPU-gone"):
        attachment.chosen(["2"], held, facts)


words = st.text(max_size=8)
nodes = st.lists(
    st.builds(
        lambda *row: Node(*row, source=row[0]), words, st.integers(0, 511), st.integers(0, 9)
    ),
    min_size=1,
    max_size=3,
)
documents = st.recursive(
    st.none() | st.integers() | st.floats() | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=2),
    max_leaves=5,
)


@given(nodes, nodes, st.dictionaries(words, st.integers(0, 253)), words, st.lists(words))
def test_a_record_comes_back(held, revoked, devices, version, capabilities):
    record = Grant(held, devices, version, capabilities, revoked=revoked, root=[1, 2])
    assert grant.decode(json.loads(json.dumps(record.encode()))) == record


@given(st.sampled_from(Grant._fields), documents)
def test_a_damaged_record_is_none_or_usable(key, value):
    if record := grant.decode({**GIVEN.encode(), key: value}):
        assert grant.decode(record.encode()) == record


@given(
    st.text("ab -\\\n\t0", max_size=12), st.booleans(), st.lists(st.just("shared:3"), max_size=2)
)
def test_a_mounts_paths_come_back(name, is_deleted, tags):
    path = "/" + "".join(f"\\{ord(one):03o}" if one in " \\\n\t" else one for one in name)
    fields = ["9 1 0:5", path + "//deleted" * is_deleted, path, "rw", *tags, "- tmpfs  rw"]
    (entry,) = mount_table.parse(" ".join(fields) + "\n")
    assert (entry.root, entry.point, entry.is_deleted) == (f"/{name}", f"/{name}", is_deleted)
    assert (entry.filesystem, [*entry.tags]) == ("tmpfs", tags)


POD = {
    "io.kubernetes.pod.namespace": "ml",
    "io.kubernetes.pod.name": "job",
    "io.kubernetes.container.name": "main",
}


@pytest.mark.parametrize(
    ("path", "content", "name"),
    [
        ("containers/c1/config.v2.json", {"Name": "/web"}, "web"),
        ("containers/c1/config.v2.json", {"Name": "/k", "Config": {"Labels": POD}}, "ml/job/main"),
        ("containers/c1/config.v2.json", ["damaged"], ""),
        ("vfs/containers.json", [{"id": "c0"}, {"id": "c1", "names": ["db"]}], "db"),
        ("vfs/volatile-containers.json", [{"id": "c1", "names": ["once"]}], "once"),
        ("vfs/containers.json", {"damaged": 1}, ""),
    ],
)
def test_names_from_an_engines_files(tmp_path, path, content, name):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(json.dumps(content))
    mounts = [{"source": f"{tmp_path}/containers/c1/hostname", "destination": "/etc/hostname"}]
    spec = Spec(json.dumps({"mounts": mounts}).encode(), f"{tmp_path}/vfs/c1/userdata", "")
    assert names.find("c1", spec).name == name
