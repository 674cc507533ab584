"""The lab's guest, with a script in QEMU's place."""

import os

import pytest

from tests.lab.base import CHECKOUT, run, write

QEMU = """#!/bin/sh
job=$(echo "$@" | sed 's/.*path=\\([^,]*\\),mount_tag=job.*/\\1/')
echo >>"$0.boots"
[ "$(wc -l <"$0.boots")" -gt {failures} ] || {{ {failure}; }}
echo ran >>"$job/1"
echo 7 >"$job/status"
"""


@pytest.mark.parametrize(
    ("failure", "failures", "boots", "status"),
    [
        ("kill -KILL $$", 0, 1, 7),
        ("kill -KILL $$", 2, 3, 7),
        ("kill -KILL $$", 3, 3, 125),
        ('touch "$job/begun"; kill -KILL $$', 1, 1, 125),
        ("exit 1", 1, 1, 125),
    ],
)
def test_only_a_crash_before_the_command_is_retried(tmp_path, failure, failures, boots, status):
    script = QEMU.format(failure=failure, failures=failures)
    qemu = write(tmp_path / "qemu-system-x86_64", script, 0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    result = run(CHECKOUT / "tests/lab/vm.sh", tmp_path, "v2", "true", env=env)
    assert (result.returncode, result.stdout) == (status, "ran\n" * (status == 7))
    assert qemu.with_suffix(".boots").read_text().count("\n") == boots
