"""Success is what the running engine says, and the shim wraps the engine's own runtime."""

import json
import os
import shutil
import tomllib
from pathlib import Path

import pytest

from tests.lab import engines as lab_engines
from tests.lab.base import BUNDLE, checked, sh, write
from tests.lab.containers import runtime_program
from tests.lab.engines import (
    CONTAINERD_TOML,
    DAEMON_JSON,
    generations,
    part,
    product_files,
    refusal,
    report_of,
)

pytestmark = pytest.mark.labs("v1-systemd")
engines = lab_engines.engines
SHIM = str(BUNDLE / "bin/gpuhook-runtime")
RECORD = Path("/var/lib/gpuhook/install.json")
RUNTIMES = Path("/etc/gpuhook/runtimes")
CRIO_DROP_IN = Path("/etc/crio/crio.conf.d/zz-gpuhook.conf")
HOOK_ENTRY = Path("/usr/share/containers/oci/hooks.d/gpuhook.json")
SERVICE = "Type=notify\nKillMode=process\n"
SLEEP = ("sleep", "86400")
VARIABLE = "NVIDIA_VISIBLE_DEVICES or CUDA_VERSION, even the image's"


@generations("containerd", slow=["old"])
def test_an_edit_that_the_engine_does_not_take_up_is_undone(engines, gpuhook):
    write(CONTAINERD_TOML, original := "version = 2\n")
    pristine = write(CONTAINERD_TOML.with_name("pristine"), original)
    engines.start_containerd(settings=f"{SERVICE}ExecStartPre=/bin/cp {pristine} {CONTAINERD_TOML}")
    said = refusal(gpuhook("install"))
    assert "after a restart, it runs with no runtime 'nvidia'" in said
    assert CONTAINERD_TOML.read_text() == original and product_files() == [] and not RECORD.exists()


@generations("containerd", slow=["old"])
def test_an_engine_that_runs_on_an_older_file_is_brought_up_to_date(engines, gpuhook):
    engines.start_containerd()
    checked(gpuhook("install", "--no-restart"))
    RECORD.unlink()
    assert "it runs with no runtime 'nvidia'" in gpuhook("doctor").stdout
    assert part(gpuhook("install", "--json"), "containerd")["state"] == "restarted"
    assert "containerd is set up" in gpuhook("doctor").stdout
    # The record now knows none of the files.
    checked(gpuhook("uninstall"))
    assert SHIM not in engines.last_start("containerd") and product_files() == []


COVER = f"mount -t tmpfs none {BUNDLE}"
HIDING = {
    "mount": f'{COVER}; exec "$@"',
    "chroot": f"""{COVER}; root=$(mktemp -d); mount -t tmpfs none $root
        for top in /*; do
            if [ -L $top ]; then cp -P $top $root; elif [ -d $top ]; then
                mkdir $root$top; mount --rbind $top $root$top
            fi
        done
        exec chroot $root "$@"
    """,
}


@generations("containerd", slow=["old"])
@pytest.mark.parametrize("way", HIDING)
def test_a_shim_that_the_engine_cannot_see(host, engines, gpuhook, way):
    cover = f"/usr/bin/unshare -m /bin/sh -e {write(host.scratch / 'hide', HIDING[way])}"
    engines.start_containerd()
    checked(gpuhook("install"))
    command = f"/usr/bin/containerd --root {host.scratch}/containerd"
    engines.start_containerd(settings=f"{SERVICE}ExecStart=\nExecStart={cover} {command}")
    sh("systemctl", "restart", "containerd")
    assert f"cannot see {SHIM}" in refusal(gpuhook("install"))
    doctor = gpuhook("doctor")
    assert doctor.returncode == 1 and f"cannot see {SHIM}" in doctor.stdout

    checked(gpuhook("uninstall"))
    pid = engines.main_pid("containerd")
    assert f"cannot see {SHIM}" in refusal(gpuhook("install", "--set-as-default"))
    assert engines.main_pid("containerd") == pid and not CONTAINERD_TOML.exists()


@generations("docker", slow=["old"])
def test_uninstall_needs_no_record(engines, gpuhook):
    write(DAEMON_JSON, json.dumps({"mtu": 1400}))
    engines.start_docker()
    everything = [f"--engine={name}" for name in ("docker", "containerd", "podman", "crio")]
    checked(gpuhook("install", *everything, "--set-as-default", "--hook"))
    RECORD.unlink()
    checked(gpuhook("uninstall", "--engine", "containerd"))
    assert engines.logged_default("containerd") == "runc"
    assert product_files() and os.path.exists("/run/cdi/nvidia.yaml")

    checked(gpuhook("uninstall"))
    info = engines.docker_info()
    assert info["DefaultRuntime"] == "runc" and "nvidia" not in info["Runtimes"]
    assert json.loads(DAEMON_JSON.read_text()) == {"mtu": 1400}
    left = (CRIO_DROP_IN, HOOK_ENTRY, RECORD, "/run/cdi/nvidia.yaml", *product_files())
    assert [*filter(os.path.lexists, left)] == []
    checked(engines.docker_run("--rm"))
    assert "Nothing to undo" in checked(gpuhook("uninstall")).stdout


def is_under_crun(name):
    """Each runtime has its own name for a container's state."""
    return Path(f"/run/docker/runtime-runc/moby/{name}/status").exists()


def start_docker_on_crun(host, engines):
    crun = host.scratch / "crun"
    crun.symlink_to(runtime_program("crun"))
    settings = {"default-runtime": "crun", "runtimes": {"crun": {"path": str(crun)}}}
    write(DAEMON_JSON, json.dumps(settings))
    engines.start_docker()
    return crun, settings


@pytest.mark.parts("runc", "crun", "containerd", "docker")
def test_the_shim_wraps_the_engines_own_runtime(host, engines, gpuhook):
    crun, settings = start_docker_on_crun(host, engines)
    checked(gpuhook("install", "--engine", "docker", "--set-as-default"))
    assert (
        part(gpuhook("install", "--json", "--engine", "docker"), "docker")["state"] == "unchanged"
    )
    assert not os.path.exists("/etc/gpuhook/config.toml")
    assert (
        engines.docker_info()["Runtimes"]["nvidia"]["path"] == f"{RUNTIMES}/docker/gpuhook-runtime"
    )
    names = []
    for flags, minors in [((), set()), (("-e", "NVIDIA_VISIBLE_DEVICES=1"), {host.gpus[1].minor})]:
        names.append(checked(engines.docker_run("--detach", *flags, args=SLEEP)).stdout.strip())
        assert is_under_crun(names[-1])
        assert (
            report_of(engines.docker("exec", names[-1], "probe", "report")).allowed_minors == minors
        )

    host.write_config('[nvidia-container-runtime]\nruntimes = ["/usr/bin/runc"]\n')
    assert f"goes on wrapping {crun}" in checked(gpuhook("install", "--engine", "docker")).stdout
    RECORD.unlink()
    assert "stays while it is in use" in checked(gpuhook("uninstall")).stdout
    assert json.loads(DAEMON_JSON.read_text()) == settings
    checked(engines.docker("exec", names[1], "true"))
    checked(engines.docker("rm", "--force", *names))
    checked(gpuhook("uninstall"))
    assert not RUNTIMES.exists()

    # The administrator's list wins.
    checked(gpuhook("install", "--engine", "docker", "--set-as-default"))
    assert not is_under_crun(checked(engines.docker_run("--detach", args=SLEEP)).stdout.strip())


@pytest.fixture
def crio(engines):
    def start(settings=""):
        for name in "runc", "crun":
            engines.link(name, runtime_program(name))
        engines.start_crio(settings)

    return start


@pytest.mark.parts("crun")
def test_crio_with_crun_takes_the_shim_as_its_default(crio, gpuhook):
    crio()
    assert part(gpuhook("install", "--json", "--set-as-default"), "crio")["state"] == "restarted"
    handler = tomllib.loads(CRIO_DROP_IN.read_text())["crio"]["runtime"]["runtimes"]["nvidia"]
    assert handler["runtime_root"] == "/run/crun"
    assert "crun version" in sh(handler["runtime_path"], "--version")
    assert part(gpuhook("install", "--json"), "crio")["state"] == "unchanged"
    assert not HOOK_ENTRY.exists()
    checked(gpuhook("uninstall"))
    assert not os.path.exists("/etc/gpuhook")


@pytest.mark.parts("crun")
@pytest.mark.parametrize(
    ("variable", "flag", "cause"),
    [
        ("CONTAINER_DEFAULT_RUNTIME=crun", "--set-as-default", "its default runtime is 'crun'"),
        ("CONTAINER_HOOKS_DIR=/etc/crio/h", "--hook", "it reads hooks only from /etc/crio/h"),
    ],
)
def test_crio_is_judged_by_what_it_says(crio, gpuhook, variable, flag, cause):
    crio(f"Environment={variable}")
    assert cause in refusal(gpuhook("install", flag))
    assert not any(map(os.path.exists, (CRIO_DROP_IN, HOOK_ENTRY, RUNTIMES)))


@pytest.mark.parts("crun")
def test_crio_gets_the_hook_where_it_looks(crio, gpuhook):
    write("/etc/crio/crio.conf.d/10.conf", '[crio.runtime]\nhooks_dir = ["/etc/crio/hooks"]\n')
    crio()
    assert "only CUDA_VERSION, takes GPUs" in checked(gpuhook("install", "--hook")).stdout
    checked(gpuhook("install"))
    assert os.listdir("/etc/crio/hooks") == ["gpuhook.json"] and not HOOK_ENTRY.exists()


def as_release_0_1_left_it():
    record = json.loads(RECORD.read_text())
    del record["parts"]["podman"]["asked_hooks"]
    RECORD.write_text(json.dumps(record))


def test_an_entry_that_nobody_asked_for_is_removed(engines, gpuhook):
    install = ("install", "--engine", "podman")
    checked(gpuhook(*install, "--hook"))
    as_release_0_1_left_it()
    assert "lets any image take GPUs" in gpuhook("doctor").stdout
    assert f"{HOOK_ENTRY} is removed, since" in checked(gpuhook(*install)).stdout
    assert not HOOK_ENTRY.exists() and "podman is set up" in gpuhook("doctor").stdout

    checked(gpuhook(*install, "--hook"))
    as_release_0_1_left_it()
    checked(gpuhook(*install, "--hook"))
    checked(gpuhook(*install))
    assert HOOK_ENTRY.exists()
    assert gpuhook("install", "--engine", "docker", "--hook").returncode == 2


@pytest.mark.parametrize("is_from_0_1", [False, True])
def test_an_entry_from_nvidia_ctk_stays(engines, gpuhook, is_from_0_1):
    checked(gpuhook("runtime", "configure", "--config-mode=oci-hook", program="nvidia-ctk"))
    if is_from_0_1:
        as_release_0_1_left_it()
    for _ in range(2):
        checked(gpuhook("install", "--engine", "podman"))
        assert HOOK_ENTRY.exists()


def asks(gpuhook, engine, *flags):
    shown = part(gpuhook("install", "--dry-run", "--json", "--engine", engine, *flags), engine)
    return shown["asks_before"], shown["asks_after"]


@generations("docker", "podman")
def test_a_dry_run_says_how_a_container_asks(host, engines, gpuhook):
    for name in "docker", "podman", "containerd":
        engines.add(name)
    is_new = engines.age == "new"
    by_cdi, by_runtime = ["--device nvidia.com/gpu=ID"], f"{VARIABLE}, with --runtime nvidia"
    assert asks(gpuhook, "docker") == ([], [*by_cdi * is_new, "--gpus", by_runtime])
    assert asks(gpuhook, "podman") == ([], [*by_cdi, *["--gpus"] * is_new])
    assert asks(gpuhook, "podman", "--hook")[1][-1] == f"{VARIABLE}, by default"
    assert ("CDI device nvidia.com/gpu=ID" in asks(gpuhook, "containerd")[1]) == is_new
    assert asks(gpuhook, "k3s", "--set-as-default")[1][-1] == f"{VARIABLE}, by default"

    # As NVIDIA's toolkit leaves a hardened host.
    engines.link("nvidia-container-runtime", shutil.which("true"))
    write(DAEMON_JSON, json.dumps({"runtimes": {"nvidia": {"path": "nvidia-container-runtime"}}}))
    host.write_config("accept-nvidia-visible-devices-envvar-when-unprivileged = false\n")
    narrow = "NVIDIA_VISIBLE_DEVICES in a privileged container only"
    before, after = asks(gpuhook, "docker", "--set-as-default")
    assert (before, after[-1]) == ([f"{narrow}, with --runtime nvidia"], f"{narrow}, by default")
    said = checked(gpuhook("install", "--dry-run", "--engine", "docker")).stdout
    assert f"docker: before, a container asks for a GPU by: {before[0]}\n" in said


@generations("docker", slow=["old"])
def test_nvidia_ctk_writes_a_name_that_works(host, engines, gpuhook):
    engines.link("nvidia-container-runtime", BUNDLE / "compat/nvidia-container-runtime")
    engines.start_docker()
    for runtime in "docker", "crio":
        checked(gpuhook("runtime", "configure", f"--runtime={runtime}", program="nvidia-ctk"))
    assert '"path": "nvidia-container-runtime"' in DAEMON_JSON.read_text()
    assert 'runtime_path = "/usr/bin/nvidia-container-runtime"' in CRIO_DROP_IN.read_text()
    sh("systemctl", "restart", "docker")
    report = report_of(engines.docker_run("--runtime=nvidia", "-e", "NVIDIA_VISIBLE_DEVICES=1"))
    assert report.allowed_minors == {host.gpus[1].minor}
    assert "docker is set up" in gpuhook("doctor").stdout
