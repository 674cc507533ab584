"""What a start must not have to do. `make bench` has the times."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.lab import system
from tests.lab.base import BUNDLE, checked, wait_for, write
from tests.lab.host import product_processes
from tests.lab.ways import output, put, refusal

STORE = Path("/var/lib/gpuhook/store")


def before_ours(container, script):
    hook = {"path": "/bin/sh", "args": ["sh", "-c", script], "env": ["PATH=/usr/bin:/bin"]}
    container.spec["hooks"] = {"createRuntime": [hook]}


def needs_a_hook(container):
    return "--finish" in (container.bundle / "config.json").read_text()


@pytest.mark.parts("crun")
@pytest.mark.parametrize(
    ("runtime", "has_mps"),
    [
        pytest.param("runc", False, marks=pytest.mark.labs("v1-systemd")),
        pytest.param("crun", False, marks=pytest.mark.labs("v2-systemd")),
        *(pytest.param(name, True, marks=pytest.mark.labs("v2")) for name in ("runc", "crun")),
    ],
)
def test_the_shims_hook_starts_no_second_python(host, containers, runtime, has_mps):
    if has_mps:
        host.make_socket("mps")
    copy = shutil.copytree(BUNDLE, host.scratch / "copy", symlinks=True)
    program = copy / "bin/gpuhook-runtime"
    container = containers.make(gpus="0", via="shim", runtime=runtime, program=program)
    before_ours(container, f"rm {copy}/_internal/libpython*")
    assert container.report().allowed_minors == {3}
    assert needs_a_hook(container)
    assert not list(copy.glob("_internal/libpython*"))
    wait_for(lambda: not product_processes(), "the shim's copy to end")


@pytest.mark.labs("v2")
class TestTheShimsCopy:
    @pytest.fixture
    def container(self, host, containers):
        host.make_socket("mps")
        return containers.make(gpus="0", via="shim")

    def test_the_hook_does_without_it(self, container):
        before_ours(
            container, "kill -KILL $(grep -lx gpuhook-finish /proc/[0-9]*/comm | cut -d/ -f3)"
        )
        assert output(container, "ls /tmp/nvidia-mps") == "control\n"

    def test_its_refusal_reaches_the_runtime(self, container):
        put(container, "/etc/ld.so.cache", bytes(5 << 20))
        assert "ld.so.cache is larger than the limit" in refusal(container)
        assert needs_a_hook(container)

    def test_it_ends_with_a_runtime_that_fails_first(self, container):
        before_ours(container, "false")
        assert container.run("true").returncode != 0
        wait_for(lambda: not product_processes(), "the shim's copy to end", timeout=8)

    def test_only_root_on_the_host_can_call_it(self, host, container):
        """A container with the host's network can call any abstract socket."""
        seen = host.scratch / "seen"
        listing = "grep gpuhook /proc/net/unix; stat -c '%a %u' /run/gpuhook/finishers"
        before_ours(container, f"({listing}) >{seen}")
        checked(container.run("true"))
        listener, access = seen.read_text().splitlines()
        assert listener.split()[-1].startswith("/run/gpuhook/finishers/")
        assert access == "700 0"
        assert not list(Path("/run/gpuhook/finishers").iterdir())

    def test_it_serves_no_other_bundle(self, host, containers, container):
        said, other = host.scratch / "said", containers.make(gpus="1").write_spec()
        state = write(host.scratch / "state", json.dumps({"pid": 1, "bundle": str(other)}))
        call = f"GPUHOOK_FINISHER=$(echo /run/gpuhook/finishers/*) {BUNDLE}/bin/gpuhook"
        before_ours(container, f"{call} prestart --finish <{state} 2>{said}; true")
        assert container.report().allowed_minors == {3}
        assert "is not of the shim's container" in said.read_text()

    def test_the_socket_of_one_that_was_killed_is_removed(self, container):
        checked(container.run("true"))
        os.utime(left := write("/run/gpuhook/finishers/old", ""), (0, 0))
        checked(container.run("true"))
        assert not left.exists()

    def test_a_second_run_replaces_its_hook(self, container):
        for _ in range(2):
            checked(container.run("true"))
            container.spec = json.loads((container.bundle / "config.json").read_text())
        assert len(container.spec["hooks"]["createRuntime"]) == 1


@pytest.mark.labs("v2")
def test_other_files_of_the_host_make_no_start_cold(host, containers):
    def searched_at():
        checked(containers.run(gpus="0"))
        return (STORE / host.version / "manifest.json").stat().st_mtime_ns

    searched_at()  # The lab's first start makes its own files.
    before = searched_at()
    for path in ("/new", "/usr/bin/new", "/usr/sbin/new", "/usr/local/bin/new", "/etc/new"):
        host.cleanups.callback(system.remove, write(path, "new"))
    assert searched_at() == before
    host.cleanups.callback(
        system.remove, write("/usr/bin/nvidia-imex", "#!/bin/sh\necho new", 0o755)
    )
    assert containers.run("nvidia-imex", gpus="0").stdout == "new\n"


@pytest.mark.labs("v2")
def test_a_link_that_changes_in_a_driver_root(host, containers):
    root = Path("/run/nvidia/driver")
    host.uninstall()
    host.install(root=root)
    for name in ("old", "newer"):
        script = f"#!/bin/sh\necho {name} # Of driver {host.version}."
        os.utime(write(root / f"opt/{name}", script, 0o755), (1, 1))
        system.remove(root / "usr/bin/nvidia-imex")
        (root / "usr/bin/nvidia-imex").symlink_to(f"/opt/{name}")
        assert containers.run("nvidia-imex", gpus="0").stdout == f"{name}\n"
