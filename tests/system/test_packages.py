"""The deb, the rpm and the tarball: each installs, runs the main job and goes again."""

import functools
import json
import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.lab import engines as lab_engines
from tests.lab import parts, system
from tests.lab.base import CHECKOUT, STATE, SYSTEM_PATH, checked, run, sh, write
from tests.lab.engines import DAEMON_JSON, generations, product_files, report_of
from tests.lab.host import NVIDIA_CONFIG

pytestmark = [pytest.mark.labs("v1-systemd"), pytest.mark.parts("rpm")]
engines = lab_engines.engines
ENV = {"PATH": SYSTEM_PATH, "DEBIAN_FRONTEND": "noninteractive"}
OWN_CONFIG = "# The user's own.\ndisable-require = true\n"
HOOK, ALIAS = "/usr/bin/nvidia-container-runtime-hook", "/usr/bin/nvidia-container-toolkit"


def tools_path():
    return f"{SYSTEM_PATH}:{parts.path('rpm')}/bin"


@functools.cache
def package(kind, release=1):
    script = CHECKOUT / "packaging/packages/build.py"
    flags = ("--only", kind, "--release", release, "--output", STATE / "packages")
    return sh(sys.executable, script, *flags, env={"PATH": tools_path()}).strip()


class Deb:
    def __init__(self, scratch):
        self.scratch = scratch

    def install(self, *files):
        sh("dpkg", "--force-unsafe-io", "--no-triggers", "--install", *files, env=ENV)

    def remove(self):
        return run("dpkg", "--no-triggers", "--remove", "gpuhook", env=ENV)

    def has(self, name):
        return "install ok installed" in run("dpkg", "--status", name).stdout

    def clean(self):
        names = ("gpuhook", "nvidia-container-toolkit", "nvidia-container-toolkit-base")
        run("dpkg", "--no-triggers", "--purge", *names, env=ENV)

    def stand_in(self, name, files, needs="", config=""):
        root = self.scratch / name
        for path in files:
            write(f"{root}{path}", "NVIDIA's\n")
        control = f"Package: {name}\nVersion: 1.17.8-1\nArchitecture: all\n"
        control += f"Depends: {needs} (= 1.17.8-1)\n" * bool(needs)
        write(root / "DEBIAN/control", f"{control}Maintainer: none\nDescription: stand-in\n")
        if config:
            write(root / "DEBIAN/conffiles", f"{config}\n")
        sh("dpkg-deb", "--build", root, f"{root}.deb")
        return f"{root}.deb"


class Rpm:
    def __init__(self, scratch):
        self.scratch = scratch
        self.install(self.stand_in("glibc", [], head="Provides: /bin/sh\nProvides: glibc = 2.28"))

    def rpm(self, *args):
        # rpm hides /tmp and /home from scriptlets, and by default keeps them in the lab's cache.
        places = ("--dbpath", self.scratch / "rpmdb", f"--define=_tmppath {self.scratch}")
        return run("rpm", *places, *args, env={"PATH": tools_path()})

    def install(self, *files):
        checked(self.rpm("--upgrade", "--ignoresize", *files))

    def remove(self):
        return self.rpm("--erase", "gpuhook")

    def has(self, name):
        return self.rpm("--query", name).returncode == 0

    def clean(self):
        self.remove()

    def stand_in(self, name, files, needs="", config="", head=""):
        lines = [f"Name: {name}", "Version: 1.17.8", "Release: 1", "Summary: -", "License: -", head]
        lines += ["BuildArch: noarch", *[f"Requires: {needs} = 1.17.8-1"] * bool(needs)]
        lines += ["%description", "%install"]
        lines += [f"install -D -m 644 /dev/null %{{buildroot}}{path}" for path in files]
        lines += ["%files", *("%config " * (path == config) + path for path in files)]
        if HOOK in files:
            lines += ["%postun", f"rm -f {ALIAS}"]  # As NVIDIA's does.
        spec = write(self.scratch / f"{name}.spec", "\n".join([*lines, ""]))
        top = self.scratch / "rpmbuild"
        defines = (f"--define=_topdir {top}", "--define=__os_install_post %{nil}")
        sh("rpmbuild", "-bb", *defines, spec, env={"PATH": tools_path()})
        return top / f"RPMS/noarch/{name}-1.17.8-1.noarch.rpm"


def assert_main_job(host, engines):
    for flags in ("--gpus", "device=1"), ("--runtime=nvidia", "-e", "NVIDIA_VISIBLE_DEVICES=1"):
        report = report_of(engines.docker_run("--rm", *flags))
        assert (report.allowed_minors, report.cuda_version) == ({host.gpus[1].minor}, 12040)


@pytest.fixture
def manager(host, kind):
    manager = {"deb": Deb, "rpm": Rpm}[kind](host.scratch)
    host.cleanups.callback(manager.clean)
    return manager


@generations("docker", slow=["old"])
@pytest.mark.parametrize("kind", ["deb", "rpm"])
def test_a_package_replaces_nvidias(host, engines, manager, kind):
    base, toolkit = "nvidia-container-toolkit-base", "nvidia-container-toolkit"
    base_files = ["/usr/bin/nvidia-ctk", "/usr/bin/nvidia-container-runtime", str(NVIDIA_CONFIG)]
    manager.install(
        manager.stand_in(base, base_files, config=str(NVIDIA_CONFIG)),
        manager.stand_in(toolkit, [HOOK], needs=base),
    )
    write(NVIDIA_CONFIG, OWN_CONFIG)
    original = json.dumps({"runtimes": {"nvidia": {"path": "nvidia-container-runtime"}}})
    write(DAEMON_JSON, original)

    manager.install(package(kind))
    assert not manager.has(base) and not manager.has(toolkit)
    assert NVIDIA_CONFIG.read_text() == OWN_CONFIG and os.access(ALIAS, os.X_OK)
    assert run("systemctl", "is-enabled", "gpuhook-watch.service").stdout == "disabled\n"
    # NVIDIA's daemon.json works as it is.
    engines.start_docker()
    assert_main_job(host, engines)
    sh("gpuhook", "install", "--engine", "docker", env=ENV)
    assert "/usr/lib/gpuhook/bin/gpuhook-runtime" in DAEMON_JSON.read_text()
    assert product_files() == []
    assert_main_job(host, engines)

    installed = DAEMON_JSON.read_text()
    write(DAEMON_JSON, json.dumps({**json.loads(original), "default-runtime": "nvidia"}))
    assert "default runtime still calls gpuhook" in sh("gpuhook", "uninstall", "--dry-run", env=ENV)
    write(DAEMON_JSON, installed)

    checked(manager.remove())
    assert (DAEMON_JSON.read_text(), NVIDIA_CONFIG.read_text()) == (original, OWN_CONFIG)
    left = ("/usr/lib/gpuhook", "/var/lib/gpuhook", "/run/cdi/nvidia.yaml", HOOK, ALIAS)
    assert [path for path in left if os.path.lexists(path)] == []
    checked(engines.docker_run("--rm"))


@generations("docker", slow=["old"])
@pytest.mark.parametrize("kind", ["deb", "rpm"])
def test_a_package_stays_while_an_engine_may_call_it(engines, manager, kind):
    manager.install(package(kind))
    engines.start_containerd(settings="Type=notify")
    sh("gpuhook", "install", "--engine", "containerd", "--set-as-default", env=ENV)
    checked(engines.ctr_run("--detach", "--null-io", args=("sleep", "86400")))
    assert "may still call the shim" in manager.remove().stderr
    assert os.access("/usr/lib/gpuhook/bin/gpuhook-runtime", os.X_OK)
    sh("systemctl", "restart", "containerd")
    checked(manager.remove())
    assert not os.path.exists("/usr/lib/gpuhook")


@generations("docker", slow=["old", "new"])
@pytest.mark.parametrize("kind", ["deb", "rpm"])
def test_an_upgrade_disturbs_no_container(host, engines, manager, kind):
    manager.install(package(kind))
    engines.start_docker()
    sh("gpuhook", "install", env=ENV)
    flags = ("--detach", "--runtime=nvidia", "-e", "NVIDIA_VISIBLE_DEVICES=1")
    name = checked(engines.docker_run(*flags, args=("sleep", "86400"))).stdout.strip()
    state, pid = engines.docker("inspect", name).stdout, engines.main_pid("docker")
    manager.install(package(kind, release=2))
    assert (engines.docker("inspect", name).stdout, engines.main_pid("docker")) == (state, pid)
    report = report_of(engines.docker("exec", name, "probe", "report"))
    assert (report.allowed_minors, report.cuda_version) == ({host.gpus[1].minor}, 12040)
    assert "nvidia" in engines.docker_info()["Runtimes"]
    assert "still go through the shim (1)" in sh("gpuhook", "uninstall", env=ENV)
    checked(engines.docker("rm", "--force", name))


@generations("docker", slow=["old"])
def test_the_tarball(host, engines):
    host.cleanups.callback(system.remove, "/opt/gpuhook")
    sh("tar", "-C", "/opt", "-xzf", package("tar"))
    engines.start_docker()
    sh("/opt/gpuhook/bin/gpuhook", "install", env=ENV)
    assert_main_job(host, engines)
    named = [DAEMON_JSON, Path("/run/cdi/nvidia.yaml"), *product_files()]
    texts = [os.readlink(path) if path.is_symlink() else path.read_text() for path in named]
    assert {*re.findall(r"/opt/gpuhook/(\w+)", " ".join(texts))} == {"current"}

    share = Path("/opt/gpuhook/share")
    assert "\\-\\-set\\-as\\-default" in sh("zcat", share / "man/man1/gpuhook-install.1.gz")
    completion = share / "bash-completion/completions/gpuhook"
    script = f"""
        source {completion}; COMP_WORDS=(gpuhook install --engine p); COMP_CWORD=3
        _gpuhook_completion gpuhook; echo "${{COMPREPLY[@]}}"
    """
    assert sh("bash", "-c", script, env=ENV) == "podman\n"

    sh("gpuhook", "uninstall", env=ENV)
    assert product_files() == [] and not DAEMON_JSON.exists()


def unpack(edition):
    """Over whatever is there. Each edition is another bundle."""
    sh("tar", "-C", "/opt", "-xzf", package("tar"))
    write("/opt/gpuhook/_internal/edition", str(edition))


def starts_during(containers, shim, upgrade):
    """The exit status of each GPU container that is started while `upgrade` runs."""
    statuses, is_over = [], threading.Event()

    def keep_starting():
        while not is_over.is_set():
            try:
                statuses.append(
                    containers.run("true", gpus="1", via="shim", program=shim).returncode
                )
            except OSError as error:
                statuses.append(error.errno)

    with ThreadPoolExecutor() as pool:
        starting = pool.submit(keep_starting)
        try:
            upgrade(statuses)
        finally:
            is_over.set()
        starting.result()
    return statuses


@pytest.mark.parametrize("rounds", [2, pytest.param(15, marks=pytest.mark.slow)])
def test_an_upgrade_from_the_tarball_breaks_no_start(host, engines, containers, rounds):
    host.cleanups.callback(system.remove, "/opt/gpuhook")
    install = ("install", "--engine", "docker")
    unpack(0)
    assert "/opt/gpuhook/current/bin" in sh("/opt/gpuhook/bin/gpuhook", *install, "--dry-run")
    assert not os.path.exists("/opt/gpuhook/bundles")
    sh("/opt/gpuhook/bin/gpuhook", *install, env=ENV)
    shim = json.loads(DAEMON_JSON.read_text())["runtimes"]["nvidia"]["path"]

    def upgrade(_):
        for edition in range(1, rounds + 1):
            unpack(edition)
            if edition == 1:
                assert "is not yet the one in use" in run("gpuhook", "doctor", env=ENV).stdout
            # By the new program, or by the old one on PATH.
            sh(["/opt/gpuhook/bin/gpuhook", "gpuhook"][edition % 2], *install, env=ENV)
            assert Path("/opt/gpuhook/current/_internal/edition").read_text() == str(edition)

    statuses = starts_during(containers, shim, upgrade)
    assert len(statuses) > 5 * rounds and not any(statuses)
    assert "is not yet the one in use" not in run("gpuhook", "doctor", env=ENV).stdout
    assert len([*Path("/opt/gpuhook/bundles").glob("[0-9]*")]) == 2

    os.unlink("/opt/gpuhook/compat/nvidia-container-runtime")
    assert "incomplete" in run("/opt/gpuhook/bin/gpuhook", *install, env=ENV).stderr
    assert os.path.exists("/opt/gpuhook/current/compat/nvidia-container-runtime")


@pytest.mark.slow
def test_starts_from_the_unpacked_files_do_break(host, containers):
    """The control."""
    host.cleanups.callback(system.remove, "/opt/gpuhook")
    unpack(0)
    shim = "/opt/gpuhook/bin/gpuhook-runtime"
    checked(containers.run("true", gpus="1", via="shim", program=shim))

    def upgrade(statuses):
        for edition in range(60):
            if not any(statuses):
                unpack(edition)

    assert any(starts_during(containers, shim, upgrade))
