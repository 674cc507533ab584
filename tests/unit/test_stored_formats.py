"""Records as a release left them on a host. Add a new format's beside these, and change none."""

import json

from hook.engines.base import Engine
from hook.engines.change import plan_uninstall
from hook.engines.ledger import Ledger
from hook.engines.transaction import Transaction
from hook.kube import cordon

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


def test_an_install_record_of_format_1_is_undone(tmp_path):
    (tmp_path / "install.json").write_text(INSTALL_RECORD_1.replace("ROOT", str(tmp_path)))
    edited_since = {"debug": True, "runtimes": {"nvidia": {"path": "/g"}}, "mtu": 9000}
    (tmp_path / "daemon.json").write_text(json.dumps(edited_since))
    (tmp_path / "link").symlink_to("/g")
    engine, ledger = Engine(), Ledger(str(tmp_path))
    engine.name = "docker"
    Transaction(plan_uninstall(engine, ledger), ledger, "safe").run()
    assert json.loads((tmp_path / "daemon.json").read_text()) == {"debug": True, "mtu": 9000}
    assert [path.name for path in tmp_path.iterdir()] == ["daemon.json"]


def test_a_cordon_of_format_1_is_known(tmp_path, monkeypatch):
    monkeypatch.setattr(cordon, "MARKER", str(tmp_path / "cordon.json"))
    (tmp_path / "cordon.json").write_text(CORDON_1)
    mark = cordon.Mark(True, ("nvidia.com/gpu.deploy.dcgm",), "2026-01-02T03:04:05Z")
    assert cordon.remembered() == ("gpu-7", mark)
    assert cordon.parse_mark(CORDON_1) == mark
