"""Real Docker, containerd and Podman on the simulated host, at the paths that packages use."""

import functools
import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.lab import parts, system
from tests.lab.base import (
    BUNDLE,
    CACHE,
    SOURCES,
    STATE,
    SYSTEM_PATH,
    checked,
    require_lab,
    run,
    sh,
    wait_for,
    write,
)
from tests.lab.containers import Report, image_root, runtime_program

IMAGE = "localhost/lab:latest"
DAEMON_JSON = Path("/etc/docker/daemon.json")
CONTAINERD_TOML = Path("/etc/containerd/config.toml")
NOBODY = 65534
UNITS = Path("/etc/systemd/system")
PARTS = {
    "old": {
        "runc": "runc-1.1.5",
        "containerd": "containerd-1.6",
        "docker": "docker-20.10",
        "podman": "podman-4.3",
    },
    "new": {"runc": "runc", "containerd": "containerd", "docker": "docker", "podman": "podman"},
}
PROGRAMS = {
    "containerd": ("containerd", "containerd-shim-runc-v2", "ctr"),
    "docker": ("dockerd", "docker"),
    "podman": ("podman", "conmon"),
}
# All that `gpuhook install`, or an engine, may write to.
_TOUCHED = (
    "/etc/docker",
    "/etc/containerd",
    "/etc/containers",
    "/etc/crio",
    "/etc/k0s",
    "/etc/rancher",
    "/var/lib/k0s",
    "/var/lib/rancher",
    "/var/snap/microk8s",
    "/run/crio",
    "/run/k0s",
    "/run/k3s",
    "/usr/share/containers",
    "/var/lib/containerd",
    "/var/lib/containers",
    "/run/containerd",
    "/run/docker",
    "/run/libpod",
)
_MICROK8S_TEMPLATE = """\
version = 2
[plugins."io.containerd.grpc.v1.cri".containerd]
  # Filled in at each start.
  default_runtime_name = "${RUNTIME}"
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
    runtime_type = "${RUNTIME_TYPE}"
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia-container-runtime]
    runtime_type = "${RUNTIME_TYPE}"
    [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia-container-runtime.options]
      BinaryName = "nvidia-container-runtime"
[plugins."io.containerd.grpc.v1.cri".cni]
  conf_dir = "${SNAP_DATA}/args/cni-network"
"""
_ENV = {"PATH": SYSTEM_PATH, "HOME": "/root"}


def generations(*engines, slow=()):
    """Parametrize a test's `engines` fixture over the old and the new releases."""
    needed = {"runc", *engines, *(["containerd"] if "docker" in engines else [])}
    cases = []
    for age, names in PARTS.items():
        marks = [pytest.mark.parts(*(names[engine] for engine in sorted(needed)))]
        cases.append(pytest.param(age, marks=marks + [pytest.mark.slow] * (age in slow)))
    return pytest.mark.parametrize("engines", cases, indirect=True)


@functools.cache
def image_archive():
    archive = STATE / "image.tar"
    sh("tar", "-C", image_root(), "-cf", archive, ".")
    return archive


def product_files():
    """What an install from a tarball has put on the host, outside the engines' directories."""
    patterns = (
        "usr/local/bin/nvidia-*",
        "usr/local/bin/gpuhook*",
        "etc/systemd/system/**/gpuhook-*",
        "etc/udev/rules.d/*gpuhook*",
    )
    return [path for pattern in patterns for path in Path("/").glob(pattern)]


def part(result, name):
    """One engine's share of what `install --json` or `uninstall --json` has printed."""
    return next(one for one in json.loads(checked(result).stdout)["parts"] if one["name"] == name)


def refusal(result):
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


def report_of(result):
    return Report(json.loads(checked(result).stdout))


class Engines:
    """The engines of one age. None is on the host until a test asks for it."""

    def __init__(self, host, age="new"):
        require_lab()
        self.host, self.age = host, age
        self.has_systemd = os.path.isdir("/run/systemd/system")
        self._clean()
        host.cleanups.callback(self._clean)

    def _clean(self):
        if self.has_systemd:
            run("systemctl", "stop", "gpuhook-refresh.path", "gpuhook-refresh.service")
        system.remove(*_TOUCHED, *product_files())

    def add(self, engine):
        """Put an engine's programs, and runc, in /usr/bin."""
        names = PARTS[self.age]
        self.link("runc", runtime_program(names["runc"]))
        for program in PROGRAMS[engine]:
            self.link(program, parts.path(names[engine]) / "bin" / program)

    def link(self, name, target):
        path = Path("/usr/bin", name)
        path.unlink(missing_ok=True)
        path.symlink_to(target)
        self.host.cleanups.callback(path.unlink, missing_ok=True)

    def serve(self, name, *command, settings="Type=notify\nKillMode=process", unit_settings=""):
        """Run a daemon as a systemd service, until the reset."""
        unit = write(
            UNITS / f"{name}.service",
            f"[Unit]\nDefaultDependencies=no\n{unit_settings}\n"
            f"[Service]\nExecStart={shlex.join(map(str, command))}\nDelegate=yes\n{settings}\n"
            f"StandardOutput=append:{self.host.scratch}/{name}.log\n",
        )
        self.host.cleanups.callback(unit.unlink, missing_ok=True)
        self.host.cleanups.callback(run, "systemctl", "stop", name)
        sh("systemctl", "daemon-reload")
        run("systemctl", "reset-failed", name)
        assert run("systemctl", "start", name).returncode == 0, self.log(name)

    def log(self, name):
        return (self.host.scratch / f"{name}.log").read_text(errors="replace")

    def main_pid(self, name):
        return int(sh("systemctl", "show", "--property=MainPID", "--value", name))

    # containerd.

    def start_containerd(self, **service):
        self.add("containerd")
        root = self.host.scratch / "containerd"
        self.serve("containerd", "/usr/bin/containerd", "--root", root, **service)
        wait_for(lambda: self.ctr("version").returncode == 0, "containerd to answer")

    def ctr(self, *args):
        return run("ctr", *args, env=_ENV)

    def ctr_run(self, *flags, args=("probe", "report"), name="lab"):
        """Run on a copy of the image, since ctr cannot import a plain archive."""
        root = self.host.scratch / f"rootfs-{name}"
        if not root.exists():
            sh("cp", "--archive", image_root(), root)
        self.host.cleanups.callback(self.ctr, "task", "delete", "--force", name)
        return self.ctr("run", *flags, f"--env=PATH={SYSTEM_PATH}", "--rootfs", root, name, *args)

    def last_start(self, name):
        """What a service's containerd has logged since it last started, its settings included."""
        return self.log(name).rpartition('msg="starting containerd"')[2]

    def logged_default(self, name):
        return re.search(r"(?i)DefaultRuntimeName\W+(\w+)", self.last_start(name))[1]

    # Stand-ins.

    def serve_stand_in(self, name, programs="/usr/bin", settings=""):
        variables = f"Environment=PATH={programs}:{SYSTEM_PATH} SCRATCH={self.host.scratch}"
        command = (sys.executable, SOURCES / "engine_stand_ins.py", name)
        self.serve(name, *command, settings=f"KillMode=process\n{variables}\n{settings}")

    def distribution_programs(self, name):
        """A distribution has its own containerd and runc, which are on nobody else's PATH."""
        directory, names = self.host.scratch / f"{name}-bin", PARTS[self.age]
        directory.mkdir()
        (directory / "runc").symlink_to(runtime_program(names["runc"]))
        for program in PROGRAMS["containerd"]:
            (directory / program).symlink_to(parts.path(names["containerd"]) / "bin" / program)
        return directory

    def start_distribution(self, name):
        if name == "microk8s":
            write("/var/snap/microk8s/77/args/containerd-template.toml", _MICROK8S_TEMPLATE)
            os.symlink("77", "/var/snap/microk8s/current")
        (self.host.scratch / f"{name}.log").touch()  # systemd makes it only after the start.
        self.serve_stand_in(name, self.distribution_programs(name))
        self._await_containerd(name)

    def restart_distribution(self, name):
        sh("systemctl", "stop", name)
        (self.host.scratch / f"{name}.log").write_text("")
        sh("systemctl", "start", name)
        self._await_containerd(name)

    def _await_containerd(self, name):
        wait_for(lambda: "successfully booted" in self.last_start(name), f"{name} to start", 30)

    def start_crio(self, settings=""):
        self.serve_stand_in("crio", settings=settings)
        wait_for(Path("/run/crio/crio.sock").exists, "the stand-in to listen")

    # Docker.

    def start_docker(self, *flags, **service):
        self.start_containerd()
        self.add("docker")
        self.serve(
            "docker",
            "/usr/bin/dockerd",
            "--containerd=/run/containerd/containerd.sock",
            f"--data-root={self.host.scratch}/docker",
            "--exec-opt=native.cgroupdriver=systemd",
            "--storage-driver=vfs",
            "--bridge=none",
            "--iptables=false",
            "--ip6tables=false",
            "--ip-forward=false",
            "--ip-masq=false",
            "--userland-proxy=false",
            *(["--oom-score-adjust=1000"] if self.age == "old" else []),
            *flags,
            **service,
        )
        self.host.cleanups.callback(self._remove_docker_containers)
        checked(self.docker("import", image_archive(), IMAGE))

    def _remove_docker_containers(self):
        if ids := self.docker("ps", "--all", "--quiet").stdout.split():
            self.docker("rm", "--force", *ids)

    def docker(self, *args):
        return run("docker", *args, env=_ENV)

    def docker_info(self):
        return json.loads(checked(self.docker("info", "--format", "{{json .}}")).stdout)

    def docker_run(self, *flags, args=("probe", "report")):
        return self.docker("run", "--network=none", "--pull=never", *flags, IMAGE, *args)

    # Podman.

    def start_podman(self):
        self.add("podman")
        manager = "systemd" if self.has_systemd else "cgroupfs"
        write(
            "/etc/containers/containers.conf",
            '[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]\n'
            'default_sysctls = []\nlog_driver = "k8s-file"\npids_limit = 0\n'
            f'[engine]\nruntime = "runc"\ncgroup_manager = "{manager}"\nevents_logger = "none"\n'
            'lock_type = "file"\n',
        )
        write(
            "/etc/containers/storage.conf",
            f'[storage]\ndriver = "vfs"\ngraphroot = "{self.host.scratch}/podman"\n'
            f'runroot = "{self.host.scratch}/podman-run"\n',
        )
        write("/etc/containers/policy.json", '{"default": [{"type": "insecureAcceptAnything"}]}')
        if self.age == "new":
            # conda-forge's build keeps its files under its own prefix.
            prefix = parts.path("podman")
            sh("mount", "--bind", "/etc/containers", prefix / "etc/containers")
            self.host.cleanups.callback(sh, "umount", prefix / "etc/containers")
            self.host.cleanups.callback(system.remove, prefix / "share/containers/oci")
        self.host.cleanups.callback(self.podman, "rm", "--all", "--force", "--time=0")
        checked(self.podman("import", "--quiet", image_archive(), IMAGE))

    def podman(self, *args):
        return run("podman", *args, env=_ENV)

    def podman_run(self, *flags, args=("probe", "report")):
        return self.podman("run", "--network=none", "--pull=never", *flags, IMAGE, *args)

    def rootless_podman_run(self, *flags):
        """As `nobody`, who has no subordinate ids, on a root that it owns."""
        home, session = self.host.scratch / "home", Path(f"/run/user/{NOBODY}")
        if not home.exists():
            for directory in home, session:
                directory.mkdir(parents=True)
            self.host.cleanups.callback(system.remove, session)
            sh("cp", "--archive", image_root(), home / "rootfs")
            write(home / ".config/containers/storage.conf", '[storage]\ndriver = "vfs"\n')
            sh("chown", "-hR", f"{NOBODY}:{NOBODY}", home, session)
            for path in (*BUNDLE.parents, *CACHE.parents):
                path.chmod(path.stat().st_mode | 0o005)
        env = {**_ENV, "HOME": str(home), "XDG_RUNTIME_DIR": str(session)}
        user = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "env": env, "cwd": "/"}
        self.host.cleanups.callback(run, "podman", "system", "migrate", **user)
        flags = ("--rm", "--network=none", *flags)
        command = ("run", *flags, "--rootfs", home / "rootfs", "probe", "report")
        settings = ("--cgroup-manager=cgroupfs", f"--network-config-dir={home}/networks")
        return run("podman", *settings, *command, **user)


@pytest.fixture
def engines(host, request):
    return Engines(host, getattr(request, "param", "new"))
