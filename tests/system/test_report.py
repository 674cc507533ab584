"""`gpuhook report`, and the list of commands."""

import json
import os
import tarfile
from pathlib import Path

import pytest

from hook.cli import commands
from tests.lab.base import checked
from tests.system.driver_tools import kernel_log_fixture, refusal  # noqa: F401

pytestmark = pytest.mark.labs("v2")


def reported(gpuhook, path, *flags):
    checked(gpuhook("report", "--output", path, *flags))
    assert path.stat().st_mode & 0o777 == 0o600
    with tarfile.open(path) as archive:
        return {Path(one.name).name: archive.extractfile(one).read().decode() for one in archive}


def test_it_has_the_facts_and_nothing_that_a_container_was_told(
    host, containers, gpuhook, kernel_log
):
    kernel_log.write_text("4,1,1,-;usb 1-1: hunter2\n4,2,2,-;NVRM: Xid (PCI:0000:0d:00): 79, x\n")
    host.write_config("[gpuhook]\nwait-seconds = 17")
    env = {"TOKEN": "hunter2", "NVIDIA_REQUIRE_hunter2": "a'hunter2\"x"}
    running = containers.start(
        gpus="1", via="shim", env=env, args=["sh", "-c", "sleep 999 #hunter2"]
    )
    assert "hunter2" in refusal(containers, gpus="0", env=env)
    assert "ter2" in refusal(containers, gpus='hun"ter2,hunter2')
    parts = reported(gpuhook, host.scratch / "report.tar.gz", "--timeout", "600")
    assert [name for name, text in parts.items() if "ter2" in text] == []
    assert "missing.txt" not in parts
    assert running.id in parts["containers.json"]
    assert host.version in parts["versions.txt"] and "Xid" in parts["kernel.log"]
    assert not json.loads(parts["doctor.json"])["healthy"]
    assert 17 in [one["value"] for one in json.loads(parts["settings.json"])["settings"]]
    events = [json.loads(line) for line in parts["events.jsonl"].splitlines()]
    assert [one["kind"] for one in events].count("refusal") == 2


def test_it_ends_when_the_driver_hangs(host, gpuhook):
    host.nvml.hang()
    for path in Path("/proc/driver/nvidia/gpus").glob("*/information"):
        path.unlink()
        os.mkfifo(path)
    assert (
        host.version in reported(gpuhook, host.scratch / "r.tgz", "--timeout", "4")["versions.txt"]
    )


@pytest.mark.parametrize("path", ["/nowhere/report.tgz", "/tmp", "/dev/null"])
def test_a_place_that_cannot_take_it(gpuhook, path):
    result = gpuhook("report", "--output", path)
    assert (result.returncode, "cannot be written" in result.stderr) == (1, True)


@pytest.mark.parametrize("group", [(), ("driver",), ("cdi",), ("node",)])
def test_help_cuts_no_summary_short(gpuhook, group):
    text = checked(gpuhook(*group, "--help", env={"COLUMNS": "50"})).stdout
    assert not [line for line in text.splitlines()[1:] if line.endswith("...") and "[" not in line]
    names = [path.stem for path in Path(commands.__file__).parent.glob("[a-z]*.py")]
    for name in names if not group else ():
        assert f"\n  {name.replace('_', '-')} " in text
