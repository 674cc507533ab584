"""Runtimes and engines that run as an ordinary user, on a host that sets no `no-cgroups`."""

import os
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from tests.lab import parts, system
from tests.lab.base import BUNDLE, CACHE, SYSTEM_PATH, checked, run, sh, wait_for, write
from tests.lab.containers import product_program, runtime_program
from tests.lab.engines import IMAGE, Engines, report_of

pytestmark = [pytest.mark.labs("v2"), pytest.mark.parts("rootless")]

UID = 4242
SESSION = Path(f"/run/user/{UID}")
# Only root can unpack nodes into /probe, so the probe tries the GPUs that are in /dev.
PROBE = """mkdir /probe; ln -s /dev/nvidia[0-9]* /probe
    nvidia-smi --help >/dev/null; probe report"""


class User:
    def __init__(self, host):
        self.host, self.home = host, Path("/home/lab")
        self.env = {"PATH": SYSTEM_PATH, "HOME": str(self.home), "XDG_RUNTIME_DIR": str(SESSION)}
        self.identity = {"user": UID, "group": UID, "extra_groups": [], "cwd": "/"}
        for directory in (self.home, SESSION):
            directory.mkdir(parents=True)
            system.mount("lab", directory, "tmpfs", options=f"mode=700,uid={UID},gid={UID}")
            host.cleanups.callback(system.remove, directory)
        for directory in {*BUNDLE.parents, *CACHE.parents}:
            directory.chmod(directory.stat().st_mode | stat.S_IXOTH)
        self._add_line("/etc/passwd", f"lab:x:{UID}:{UID}::{self.home}:/bin/sh")
        self._add_line("/etc/group", f"lab:x:{UID}:")
        for kind in ("uid", "gid"):
            self._add_line(f"/etc/sub{kind}", "lab:3000000:65536")
            program = (parts.path("rootless") / f"bin/new{kind}map").read_bytes()
            host.cleanups.callback(write(f"/usr/bin/new{kind}map", program, 0o4755).unlink)

    def _add_line(self, path, line):
        before = Path(path).read_text() if os.path.exists(path) else ""
        write(path, f"{before}{line}\n")
        self.host.cleanups.callback(write, path, before)

    def run(self, *command):
        return run(*command, env=self.env, **self.identity)

    def image_archive(self):
        return shutil.copy(parts.path("image") / "rootfs.tar", self.home)


@pytest.fixture
def user(host):
    return User(host)


def events():
    return "".join(path.read_text() for path in SESSION.glob("gpuhook/events.jsonl"))


def assert_gets_gpu_2(result, host):
    # crun drops a hook's errors.
    assert result.returncode == 0, result.stderr + events()
    report = report_of(result)
    assert report.present_minors == report.allowed_minors == {host.gpus[2].minor}
    assert report.cuda_version == host.driver.cuda_version


@pytest.mark.parametrize("via", ["hook", "shim"])
@pytest.mark.parametrize("runtime", ["runc", "crun"])
@pytest.mark.parametrize("store", ["never stocked", "stocked by root"])
def test_a_rootless_runtime(host, containers, user, via, runtime, store):
    if store == "stocked by root":
        assert containers.report(gpus="1", via=via).allowed_minors == {host.gpus[1].minor}
    container = containers.make(gpus="2", via=via, runtime=runtime, userns=True)
    root = user.home / "root"
    root.mkdir()
    sh("tar", "-C", root, "-xf", user.image_archive())
    sh("chown", "-hR", f"{UID}:{UID}", root)
    os.chown(container.bundle, UID, UID)
    container.spec["root"]["path"] = str(root)
    linux = container.spec["linux"]
    del linux["resources"], linux["cgroupsPath"]
    linux["uidMappings"] = linux["gidMappings"] = [{"containerID": 0, "hostID": UID, "size": 1}]
    container.env.update(HOME=str(user.home), XDG_RUNTIME_DIR=str(SESSION))
    container.spec["process"]["args"] = ["sh", "-ec", PROBE]
    os.chown(container.write_spec() / "config.json", UID, UID)
    command = ("run", "--bundle", container.bundle, container.id)
    result = container.runtime(*command, **user.identity)
    if (via, runtime) == ("hook", "crun"):
        assert result.returncode != 0
        assert "may not enter the namespaces" in events()
    else:
        assert_gets_gpu_2(result, host)
    assert os.path.exists("/var/lib/gpuhook/store") == (store == "stocked by root")


@pytest.mark.parts("podman-4.3", "runc-1.1.5")
@pytest.mark.parametrize("via", ["hook", "shim", "cdi"])
@pytest.mark.parametrize("runtime", ["runc-1.1.5", "crun"])
def test_rootless_podman(host, user, gpuhook, via, runtime):
    engines = Engines(host, "old")
    engines.add("podman")
    engines.link("runc", runtime_program(runtime))
    write(
        "/etc/containers/containers.conf",
        '[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]\n'
        'default_sysctls = []\nlog_driver = "k8s-file"\npids_limit = 0\n'
        '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\n',
    )
    write("/etc/containers/policy.json", '{"default": [{"type": "insecureAcceptAnything"}]}')
    podman = ["podman", "--storage-driver=vfs"]
    request = ["--env=NVIDIA_VISIBLE_DEVICES=2"]
    if via == "hook":
        checked(gpuhook("install", "--engine=podman", "--hook"))
    elif via == "shim":
        podman.append(f"--runtime={product_program('gpuhook-runtime')}")
    else:
        checked(gpuhook("refresh"))
        request = ["--device=nvidia.com/gpu=2"]
    # This ends the process that keeps the user's namespace.
    host.cleanups.callback(user.run, *podman, "system", "migrate")
    checked(user.run(*podman, "import", "--quiet", user.image_archive(), IMAGE))
    for flags in ([], ["--userns=keep-id", "--user=0"]):
        options = ["--rm", "--network=none", "--pull=never", *request, *flags]
        assert_gets_gpu_2(user.run(*podman, "run", *options, IMAGE, "sh", "-ec", PROBE), host)


@pytest.mark.parts("docker", "containerd")
def test_rootless_docker(host, user):
    engines = Engines(host, "new")
    engines.add("containerd")
    engines.add("docker")
    engines.link("nvidia-container-runtime-hook", product_program("nvidia-container-runtime-hook"))
    daemon = [
        *(parts.path("rootless") / "bin/rootlesskit", "--net=host", "--copy-up=/run"),
        *(
            "--copy-up=/etc",
            "--propagation=rslave",
            "dockerd",
            "--storage-driver=vfs",
            "--bridge=none",
        ),
        *("--iptables=false", "--ip6tables=false", "--ip-forward=false", "--userland-proxy=false"),
        f"--add-runtime=gpuhook={product_program('gpuhook-runtime')}",
    ]
    log = host.scratch / "dockerd.log"
    with log.open("w") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        process = subprocess.Popen(daemon, env=user.env, **streams, **user.identity)
    host.cleanups.callback(process.wait, 180)
    host.cleanups.callback(process.terminate)

    def docker(*args):
        return user.run("docker", f"--host=unix://{SESSION}/docker.sock", *args)

    wait_for(lambda: process.poll() is not None or not docker("info").returncode, "dockerd")
    assert process.poll() is None, log.read_text()
    checked(docker("import", user.image_archive(), IMAGE))
    for request in (["--gpus=device=2"], ["--runtime=gpuhook", "--env=NVIDIA_VISIBLE_DEVICES=2"]):
        options = ["--rm", "--network=none", "--pull=never", *request]
        assert_gets_gpu_2(docker("run", *options, IMAGE, "sh", "-ec", PROBE), host)


@pytest.mark.parametrize("runtime", ["crun-1.21", "crun"])
def test_crun_with_devices_in_a_user_namespace(host, containers, runtime):
    """It then tells its hooks that the bundle is /."""
    options = {"runtime": runtime, "userns": True, "devices": [host.gpus[2].node]}
    checked(containers.run(**options))
    host.make_socket("mps")  # This makes the shim add a hook.
    for via in ("hook", "shim"):
        assert_gets_gpu_2(containers.run("probe", "report", gpus="2", via=via, **options), host)
