"""What running engines mean for an install: which file is theirs, and when a restart is due."""

import os
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from hook import cdi, paths
from hook.cli.commands import install, uninstall
from hook.config import cdi_specs
from hook.engines import cri, crio, daemons, docker, install_record, setup
from hook.engines.base import Options
from hook.engines.daemons import EngineError, Process
from hook.errors import InputError

SHIM = "/opt/gpuhook/bin/gpuhook-runtime"


@pytest.fixture
def running(monkeypatch):
    """The host's processes, as argument lists by name."""
    table = {}

    def processes(*names):
        return (Process(os.getpid(), (name, *table[name]), 0) for name in names if name in table)

    monkeypatch.setattr(daemons, "processes", processes)
    monkeypatch.setattr(daemons, "has_systemd", lambda: False)
    monkeypatch.setattr(docker.Docker, "config_problem", lambda *_: "")
    return table


def test_crio_is_not_restarted_without_the_handler_of_a_running_container(tmp_path, running):
    engine, daemon = crio.Crio(f"{tmp_path}/crio.conf"), Process(0, (), 0)
    running["conmon"] = ["-r", "/usr/bin/crun"]
    assert engine.restart_risk(daemon, "crio.service") == ""
    running["conmon"] = ["-r", SHIM]
    assert "a handler that is gone (1)" in engine.restart_risk(daemon, "crio.service")
    Path(engine.drop_in).parent.mkdir()
    Path(engine.drop_in).write_text(f'[crio.runtime.runtimes.nvidia]\nruntime_path = "{SHIM}"\n')
    assert engine.restart_risk(daemon, "crio.service") == ""


@pytest.mark.parametrize(
    ("status", "config"),
    [
        # Its conditions, a number, another entry of `info`, and then the one that is wanted.
        (
            b'\n\x02\n\x00(\x96\x01\x12\x06\n\x01a\x12\x01b\x12\x11\n\x06config\x12\x07{"a":1}',
            {"a": 1},
        ),
        (b"\x12\x0c\n\x06config\x12\x02[]", None),
        (b"", None),
    ],
)
def test_the_settings_are_found_in_a_cri_status(status, config):
    assert cri.config_in(status) == config


@pytest.mark.parametrize("status", [b"\x12", b"\x12\xff\xff", b"\x15abcd", b"\x12\x08\n\x06config"])
def test_a_damaged_cri_status_is_no_answer(status):
    with pytest.raises(ValueError):
        cri.config_in(status)


def test_install_goes_by_the_file_that_the_engine_runs_with(tmp_path, running):
    record = install_record.InstallRecord(str(tmp_path))
    record.parts["docker"] = install_record.Installed(config_file="/staging/daemon.json")
    assert setup.choose(["docker"], "", record)[0].config_file == "/staging/daemon.json"
    running["dockerd"] = ["--config-file=/live/daemon.json"]
    assert setup.choose(["docker"], "", record)[0].config_file == "/live/daemon.json"


def test_a_user_can_undo_the_edit_of_a_rootless_engine(tmp_path, running, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    path = tmp_path / "daemon.json"
    path.write_text("{ }")
    with setup.locked_record() as record:
        planned = setup.plan([docker.Docker(str(path))], Options(SHIM), record)
        setup.carry_out(planned, record, "never")
    assert SHIM in path.read_text()
    assert CliRunner().invoke(uninstall.command).exception is None
    assert path.read_text() == "{ }"
    assert isinstance(CliRunner().invoke(uninstall.command).exception, InputError)


@pytest.mark.parametrize("had_spec", [False, True])
def test_a_failed_install_keeps_a_spec_that_was_there(tmp_path, running, monkeypatch, had_spec):
    spec, daemon_json = tmp_path / "nvidia.yaml", tmp_path / "daemon.json"

    def publish(*_):
        spec.write_text(cdi_specs.HEADING)

    def refuse_any_file(*_):
        return "it will not start" * daemon_json.exists()

    monkeypatch.setattr(cdi, "SPEC_PATH", str(spec))
    monkeypatch.setattr("hook.cdi.publish._SET_ASIDE", str(tmp_path / "replaced.yaml"))
    monkeypatch.setattr(paths, "SYSTEM_RUN_DIR", str(tmp_path))
    monkeypatch.setattr(install_record, "default_directory", lambda: str(tmp_path))
    monkeypatch.setattr(setup, "require_root", lambda command: None)
    monkeypatch.setattr(install.running, "settings", lambda **_: Options(SHIM).settings)
    monkeypatch.setattr(install, "refresh", publish)
    monkeypatch.setattr(docker.Docker, "config_problem", refuse_any_file)
    if had_spec:
        publish()
    flags = ["--engine=docker", f"--engine-config={daemon_json}", "--no-links", "--no-units"]
    error = CliRunner().invoke(install.command, flags).exception
    assert isinstance(error, EngineError) and "it will not start" in str(error)
    assert (spec.exists(), daemon_json.exists()) == (had_spec, False)


# A unit is enabled, or active, while it has a file of that name.
SYSTEMCTL = """systemctl() {
  case "$*" in
    stop*) shift; for unit; do rm -f "active-$unit"; done ;;
    *" start "*) for unit; do :; done; touch "active-$unit" ;;
    disable*) for unit; do :; done; rm "enabled-$unit" ;;
  esac
}
"""


@pytest.mark.parametrize(
    ("uninstall_program", "goes"), [("true", True), ("false", False), ("touch record", False)]
)
def test_a_removal_that_fails_leaves_the_units_as_they_were(tmp_path, uninstall_program, goes):
    script = (Path(__file__).parents[2] / "packaging/packages/before_removal.sh").read_text()
    script = script.replace("/usr/lib/gpuhook/bin/gpuhook", uninstall_program)
    script = script.replace("/run/systemd/system", "/")
    script = script.replace("/var/lib/gpuhook/install.json", "record")
    states = [tmp_path / "active-gpuhook-refresh.path", tmp_path / "enabled-gpuhook-watch.service"]
    for state in states:
        state.touch()
    status = subprocess.run(["sh", "-ec", SYSTEMCTL + script], cwd=tmp_path, check=False).returncode
    assert (status == 0) == goes
    assert [state.exists() for state in states] == [not goes] * 2
