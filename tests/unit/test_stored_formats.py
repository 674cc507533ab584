"""Records as a release left them on a host. Add a new format's beside these, and change none."""

import json

from hook.apply import grant, spec_record
from hook.config import Config
from hook.config.parse import parse
from hook.containers import judgement
from hook.containers.facts import Facts
from hook.containers.observation import Observed
from hook.driver.gpus import memory
from hook.driver.gpus.inventory import Gpu, Inventory
from hook.driver.store import manifest
from hook.engines.base import Engine
from hook.engines.change import plan_uninstall
from hook.engines.install_record import InstallRecord
from hook.engines.transaction import Transaction
from hook.kube import cordon
from hook.oci import Spec
from hook.watch import journal

INSTALL_RECORD_1 = """{
 "format": 1,
 "parts": {"docker": {
  "entries": {
   "ROOT/daemon.json": {
    "kind": "json",
    "original": {"base64": "eyJkZWJ1ZyI6IHRydWV9"},
    "written": [{"base64": "eyJkZWJ1ZyI6dHJ1ZSwicnVudGltZXMiOnsibnZpZGlhIjp7InBhdGgiOiIvZyJ9fX0="}],
    "runtimes": {"table": ["runtimes"], "program": ["path"], "default": ["default-runtime"]}
   },
   "ROOT/link": {"kind": "link", "original": null, "written": [{"link": "/g"}], "runtimes": null}
  },
  "config_file": "ROOT/daemon.json",
  "in_progress": false,
  "stale_process": "",
  "must_restart": false,
  "unit": "",
  "holds_default": false
 }},
 "made_directories": []
}"""
CORDON_1 = """{"format": 1, "node": "gpu-7", "cordoned": true,
 "paused": ["nvidia.com/gpu.deploy.dcgm"], "since": "2026-01-02T03:04:05Z"}"""
CONFIG_1 = b"""[gpuhook]
format = 1
store = "/srv/store"
dev-root = "/srv/driver"
enforce-capabilities = true
guard-cgroup = false
on-unavailable = "cpu"
wait-seconds = 30
nvml-attempts = 2
nvml-deadline-seconds = 1.5
nvml-give-up-seconds = 40
"""
MANIFEST_1 = """{"format": 1, "settings": ["ROOT/driver", "/etc/ld.so.cache", "ROOT"],
 "stamps": {"ROOT/driver": null}, "root": "ROOT/driver", "cuda": "12.4",
 "stored": true, "installed": false, "files": [
  ["bin/nvidia-smi", "ROOT/550.1/files/bin/nvidia-smi", "/opt/nvidia-smi", 3,
   ["utility"], ["/usr/bin/nvidia-smi"], [], 0],
  ["lib/libnvidia-ml.so.550.1", "ROOT/550.1/files/lib/libnvidia-ml.so.550.1",
   "/usr/lib/libnvidia-ml.so.550.1", 4, ["utility"], [], ["libnvidia-ml.so.1"], 771]]}"""
STORED_FILES_1 = {
    "files/bin/nvidia-smi": "smi",
    "files/lib/libnvidia-ml.so.550.1": "nvml",
    "views/compute+utility/bin/nvidia-smi": "smi",
    "views/compute+utility/lib/libnvidia-ml.so.550.1": "nvml",
}
SPEC_WITH_NOTE_1 = """{
 "linux": {
  "devices": [{"path": "/dev/nvidia3", "type": "c", "major": 195, "minor": 3}],
  "resources": {"devices": [{"allow": false, "access": "rwm"},
   {"allow": true, "type": "c", "major": 195, "minor": 3, "access": "rw"}]}},
 "gpuhook": {"format": 1, "nodes": [["/dev/nvidia3", 195, 3]], "pending": [], "id": "web",
  "added": {
  "linux.devices": [{"path": "/dev/nvidia3", "type": "c", "major": 195, "minor": 3}],
  "linux.resources.devices": [
   {"allow": true, "type": "c", "major": 195, "minor": 3, "access": "rw"}]}}}"""
GRANT_1 = """{"format":1,"nodes":[["/dev/nvidiactl",195,255],["/dev/nvidia3",195,3]]}"""
EVENT_1 = b"""{"format":1,"time":"2026-01-02T03:04:05Z","level":"info","kind":"nvml",
"container":"web","msg":"NVML answered in 0.016 s","seconds":0.016,"attempts":1}"""


def test_an_install_record_of_format_1_is_undone(tmp_path):
    (tmp_path / "install.json").write_text(INSTALL_RECORD_1.replace("ROOT", str(tmp_path)))
    edited_since = {"debug": True, "runtimes": {"nvidia": {"path": "/g"}}, "mtu": 9000}
    (tmp_path / "daemon.json").write_text(json.dumps(edited_since))
    (tmp_path / "link").symlink_to("/g")
    engine, record = Engine(), InstallRecord(str(tmp_path))
    engine.name = "docker"
    Transaction(plan_uninstall(engine, record), record, "safe").run()
    assert json.loads((tmp_path / "daemon.json").read_text()) == {"debug": True, "mtu": 9000}
    assert [path.name for path in tmp_path.iterdir()] == ["daemon.json"]


def test_a_cordon_of_format_1_is_known(tmp_path, monkeypatch):
    monkeypatch.setattr(cordon, "MARKER", str(tmp_path / "cordon.json"))
    (tmp_path / "cordon.json").write_text(CORDON_1)
    mark = cordon.Mark(True, ("nvidia.com/gpu.deploy.dcgm",), "2026-01-02T03:04:05Z")
    assert cordon.remembered() == ("gpu-7", mark)
    assert cordon.parse_mark(CORDON_1) == mark


def test_a_config_of_format_1_sets_every_key():
    assert parse(CONFIG_1, "config.toml") | {"origins": {}} == parse(b"", "config.toml") | {
        "store": "/srv/store",
        "dev_root": "/srv/driver",
        "enforce_capabilities": True,
        "guard_cgroup": False,
        "on_unavailable": "cpu",
        "wait_seconds": 30,
        "nvml_attempts": 2,
        "nvml_deadline_seconds": 1.5,
        "nvml_give_up_seconds": 40,
    }


def test_a_store_of_format_1_serves_a_driver_that_the_host_has_lost(tmp_path):
    home = tmp_path / "550.1"
    for path, content in STORED_FILES_1.items():
        (home / path).parent.mkdir(parents=True, exist_ok=True)
        (home / path).write_text(content)
    (home / "views/compute+utility/lib/libnvidia-ml.so.1").symlink_to("libnvidia-ml.so.550.1")
    (home / "manifest.json").write_text(MANIFEST_1.replace("ROOT", str(tmp_path)))

    libraries = manifest.read_current(
        Config(root=f"{tmp_path}/driver", store=str(tmp_path)), "550.1"
    )
    assert (libraries.cuda, libraries.is_stored, libraries.is_installed) == ("12.4", True, False)
    view = libraries.view(["compute", "utility"])
    assert manifest.is_whole(view)
    smi, nvml = view.files
    assert (smi.origin, smi.places) == ("/opt/nvidia-smi", ["/usr/bin/nvidia-smi"])
    assert (nvml.names, nvml.cache_flags) == (["libnvidia-ml.so.1"], 771)


def numbers(nodes):
    return [(node.path, node.major, node.minor) for node in nodes]


def test_a_shims_note_of_format_1_is_read_and_undone():
    spec = Spec(SPEC_WITH_NOTE_1.encode(), "/bundle", "/bundle/config.json")
    assert numbers(grant.decode(spec.document["gpuhook"]).nodes) == [("/dev/nvidia3", 195, 3)]
    spec_record.undo(spec)
    deny_all = {"allow": False, "access": "rwm"}
    assert spec.document == {"linux": {"devices": [], "resources": {"devices": [deny_all]}}}


def test_a_grant_of_format_1_is_read():
    granted = numbers(grant.decode(json.loads(GRANT_1)).nodes)
    assert granted == [("/dev/nvidiactl", 195, 255), ("/dev/nvidia3", 195, 3)]


def test_an_event_of_format_1_is_read():
    assert journal.parse(EVENT_1) == json.loads(EVENT_1)


def test_what_nvml_said_in_format_1_is_recalled(tmp_path):
    (tmp_path / ".gpus.json").write_text(
        '{"format":1,"gpus":{"GPU-1":{"bus_id":"0000:07:00.0","model":"NVIDIA A100",'
        '"brand":"Nvidia","architecture":"8.0","mig_mode":true},"GPU-2":{"brand":5}}}'
    )
    known, damaged = memory.recall(
        [Gpu(uuid="GPU-1"), Gpu(uuid="GPU-2")], Config(store=str(tmp_path))
    )
    assert (known.brand, known.architecture, known.mig_mode) == ("Nvidia", "8.0", True)
    assert damaged == Gpu(uuid="GPU-2")


def test_what_a_record_with_only_nodes_leaves_out_is_inferred():
    gpu = Gpu(0, 3, "GPU-a", "0000:01:00.0")
    facts = Facts("550.54.15", inventory=Inventory([gpu, Gpu(1, 4, "GPU-b", "0000:02:00.0")]))
    seen = Observed(version="535.104.05", is_ours=True, capabilities=["compute"])
    for record in json.loads(GRANT_1), json.loads(SPEC_WITH_NOTE_1)["gpuhook"]:
        given = judgement.completed(grant.decode(record), facts, seen)
        assert (given.devices, given.version) == ({"GPU-a": 3}, "535.104.05")
        assert [one.kind for one in judgement.judge(given, facts, seen)] == ["old-driver"]
        assert given.encode().items() >= {"format": 1, "nodes": record["nodes"]}.items()
