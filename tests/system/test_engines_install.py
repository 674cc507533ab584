"""`gpuhook install` and `uninstall`, against real engines under systemd."""

import json
import os
import random
import subprocess
import time
import tomllib
from pathlib import Path

import pytest

from tests.lab import engines as lab_engines
from tests.lab.base import BUNDLE, SYSTEM_PATH, checked, run, sh, wait_for, write
from tests.lab.engines import (
    CONTAINERD_TOML,
    DAEMON_JSON,
    generations,
    part,
    product_files,
    refusal,
)

pytestmark = pytest.mark.labs("v1-systemd")
engines = lab_engines.engines
SHIM = str(BUNDLE / "bin/gpuhook-runtime")
CRI = {1: "cri", 2: '"io.containerd.grpc.v1.cri"', 3: '"io.containerd.cri.v1.runtime"'}
SLEEP = ("sleep", "86400")


def kubernetes_config(version):
    return f"""version = {version}
# Written by the cluster's installer.
[plugins.{CRI[version]}.cni]
  conf_dir = "/etc/my-cni"
[plugins.{CRI[version]}.containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  [plugins.{CRI[version]}.containerd.runtimes.runc.options]
    SystemdCgroup = true
"""


def dump_command():
    path = CONTAINERD_TOML if CONTAINERD_TOML.exists() else os.devnull
    return "containerd", "--config", path, "config", "dump"


def dump():
    """`containerd config dump` by dotted key, without the keys that are at their zero value."""

    def leaves(table, path):
        if not isinstance(table, dict):
            return {path: table} if table else {}
        return {k: v for name in table for k, v in leaves(table[name], f"{path}.{name}").items()}

    table = tomllib.loads(sh(*dump_command()))
    # containerd 1.6 lists them in a random order.
    table.get("imports", []).sort()
    return leaves(table, "")


def added_runtime(before, after):
    """What the dump has gained, which must be one runtime; and it has lost nothing."""
    assert before.items() <= after.items()
    added = {key.partition(".runtimes.nvidia.")[2]: after[key] for key in after.keys() - before}
    assert "" not in added
    return added


def saved_as(path, text, way):
    data = {
        "empty": b"",
        "crlf": text.replace("\n", "\r\n").encode(),
        "bom": text.encode("utf-8-sig"),
        "spaced": ("\n \t" + text.replace("\n", "  \n\n\t").rstrip()).encode(),
    }.get(way, text.encode())
    path.unlink(missing_ok=True)
    if way == "missing":
        return None
    if way == "symlink":
        path.symlink_to(write(path.with_name("real"), data, 0o600))
    else:
        write(path, data, 0o600)
    os.chown(path, 0, 44)
    return data


def assert_restored(path, original, way):
    if original is None:
        assert not path.exists()
    else:
        assert (path.read_bytes(), path.is_symlink()) == (original, way == "symlink")
        assert (path.stat().st_mode & 0o777, path.stat().st_gid) == (0o600, 44)


WAYS = ("missing", "empty", "crlf", "bom", "spaced", "symlink")


@generations("containerd")
def test_containerd_dumps_only_our_change(engines, gpuhook):
    engines.add("containerd")
    for version in (1, 2) if engines.age == "old" else (2, 3):
        write(CONTAINERD_TOML, kubernetes_config(version))
        before = dump()
        checked(gpuhook("install"))
        assert added_runtime(before, dump()) == {
            "runtime_type": "io.containerd.runc.v2",
            "options.BinaryName": SHIM,
            "options.SystemdCgroup": True,
        }
        checked(gpuhook("uninstall"))
        assert CONTAINERD_TOML.read_text() == kubernetes_config(version)


@generations("containerd")
def test_containerd_files_as_people_save_them(engines, gpuhook):
    engines.add("containerd")
    for way in WAYS:
        original = saved_as(CONTAINERD_TOML, kubernetes_config(2), way)
        # containerd 2 itself cannot read a file with a BOM.
        is_readable = run(*dump_command()).returncode == 0
        assert is_readable or (way, engines.age) == ("bom", "new")
        before = dump() if is_readable else None
        checked(gpuhook("install", "--no-units"))
        assert SHIM in CONTAINERD_TOML.read_text()
        if is_readable:
            after = dump()
            # With no file, containerd lists where it would have looked.
            for table in before, after:
                table.pop(".imports", None)
            assert added_runtime(before, after)["options.BinaryName"] == SHIM, way
        checked(gpuhook("uninstall"))
        assert_restored(CONTAINERD_TOML, original, way)


@generations("containerd")
@pytest.mark.parametrize("pattern", ["/etc/containerd/conf.d/*.toml", "conf.d/*.toml"])
def test_containerd_with_nvidias_drop_in(engines, gpuhook, pattern):
    engines.add("containerd")
    main = f'imports = ["{pattern}"]\n' + kubernetes_config(2)
    nvidias = kubernetes_config(2) + kubernetes_config(2).partition('my-cni"\n')[2].replace(
        "runtimes.runc", "runtimes.nvidia"
    )
    nvidias += '    BinaryName = "/usr/bin/nvidia-container-runtime"\n'
    write(CONTAINERD_TOML, main)
    drop_in = write("/etc/containerd/conf.d/99-nvidia.toml", nvidias)
    before = dump()
    checked(gpuhook("install"))
    changed = {key: value for key, value in dump().items() if before.get(key) != value}
    changed.pop(".imports", None)
    assert SHIM in changed.values() and all(".runtimes.nvidia." in key for key in changed)
    # NVIDIA's toolkit pod deletes its drop-in as it ends, and its runtimes in the main file.
    assert CONTAINERD_TOML.read_text() == main or not pattern.startswith("/")
    drop_in.unlink()
    assert SHIM in dump().values()
    write(drop_in, nvidias)
    checked(gpuhook("uninstall"))
    assert os.listdir(drop_in.parent) == [drop_in.name]
    assert (CONTAINERD_TOML.read_text(), drop_in.read_text()) == (main, nvidias)


@pytest.mark.parts("runc", "containerd")
@pytest.mark.parametrize("engines", ["new"], indirect=True)
def test_containerd_is_left_whole_after_a_migration(engines, gpuhook):
    write(CONTAINERD_TOML, kubernetes_config(2))
    engines.start_containerd()
    before = dump()
    checked(gpuhook("install", "--set-as-default"))
    write(CONTAINERD_TOML, sh("containerd", "config", "migrate"))
    checked(gpuhook("install", "--restore-default"))
    assert added_runtime(before, dump())["options.BinaryName"] == SHIM
    checked(gpuhook("install", "--set-as-default"))
    checked(gpuhook("uninstall"))
    assert dump() == before


@generations("containerd", slow=["old"])
def test_an_uninstall_that_would_leave_the_shim_in_use_is_refused(engines, gpuhook):
    engines.add("containerd")
    write(CONTAINERD_TOML, 'imports = ["/etc/containerd/*.copy"]\n' + kubernetes_config(2))
    checked(gpuhook("install", "--set-as-default"))
    installed = CONTAINERD_TOML.read_text()
    copy = write(CONTAINERD_TOML.with_suffix(".copy"), installed)
    assert f"{copy} would still call gpuhook-runtime" in refusal(gpuhook("uninstall"))
    assert CONTAINERD_TOML.read_text() == installed and product_files()
    copy.write_text("".join(f"# {line}" for line in installed.splitlines(True)))
    checked(gpuhook("uninstall"))


def with_default(name, program=None, version=2):
    table = f"plugins.{CRI[version]}.containerd"
    text = f'[{table}]\ndefault_runtime_name = "{name}"\n'
    entry = f'[{table}.runtimes.{name}]\nruntime_type = "io.containerd.runc.v2"\n'
    return text + (f'{entry}options.BinaryName = "{program}"\n' if program else "")


def assert_refused_until(gpuhook, command, words, mend):
    before = dump()
    assert words in refusal(gpuhook(*command))
    assert dump() == before and product_files()
    mend()
    checked(gpuhook(*command))


@generations("containerd", slow=["old"])
@pytest.mark.parametrize("command", [["uninstall"], ["install", "--restore-default"]], ids=" ".join)
def test_no_default_is_given_back_whose_program_has_gone(host, engines, gpuhook, command):
    engines.add("containerd")
    toolkit = write(host.scratch / "nvidia-container-runtime", "", 0o755)
    name = "nvidia" if command == ["uninstall"] else "legacy"
    write(CONTAINERD_TOML, kubernetes_config(2) + with_default(name, toolkit))
    checked(gpuhook("install", "--set-as-default"))
    toolkit.unlink()

    def take_the_advice():
        text = CONTAINERD_TOML.read_text()
        CONTAINERD_TOML.write_text(text.replace('name = "nvidia"', 'name = "runc"'))

    assert_refused_until(gpuhook, command, f"'{toolkit}', which would not exist", take_the_advice)
    assert [value for key, value in dump().items() if "default_runtime_name" in key] == ["runc"]


@generations("containerd", slow=["old"])
@pytest.mark.parametrize(
    "program",
    [
        "/usr/local/bin/nvidia-container-runtime",
        "nvidia-container-runtime",
        "gpuhook-runtime",
        str(BUNDLE / "compat/nvidia-container-runtime"),
    ],
    ids=["link", "link-on-path", "shim-on-path", "compat"],
)
def test_no_default_is_left_on_a_name_of_the_shims(engines, gpuhook, program):
    engines.add("containerd")
    write(CONTAINERD_TOML, kubernetes_config(2))
    checked(gpuhook("install"))
    installed = CONTAINERD_TOML.read_text()
    write(CONTAINERD_TOML, installed + with_default("mine", program))
    name = os.path.basename(program)
    assert_refused_until(gpuhook, ["uninstall"], name, lambda: write(CONTAINERD_TOML, installed))


@generations("containerd", slow=["old"])
@pytest.mark.parametrize("is_running", [True, False])
def test_a_default_on_the_engines_own_path_is_given_back(host, engines, gpuhook, is_running):
    write(host.scratch / "bin/myrunc", "", 0o755)
    write(CONTAINERD_TOML, original := kubernetes_config(2) + with_default("site", "myrunc"))
    engines.add("containerd")
    if is_running:
        path = f"Environment=PATH={host.scratch}/bin:{SYSTEM_PATH}"
        engines.start_containerd(settings=f"Type=notify\nKillMode=process\n{path}")
    checked(gpuhook("install", "--set-as-default"))
    checked(gpuhook("uninstall"))
    assert CONTAINERD_TOML.read_text() == original


def with_a_drop_in(version):
    write(CONTAINERD_TOML, 'imports = ["/etc/containerd/*.site"]\n' + kubernetes_config(version))
    site = f"version = {version}\n[plugins.{CRI[version]}]\nenable_unprivileged_ports = true\n"
    write(CONTAINERD_TOML.with_suffix(".site"), site)


@pytest.mark.parts("runc", "containerd")
@pytest.mark.parametrize("engines", ["new"], indirect=True)
def test_no_default_in_another_file_is_left_without_its_runtime(engines, gpuhook):
    engines.add("containerd")
    with_a_drop_in(3)
    main = CONTAINERD_TOML.read_text()
    checked(gpuhook("install"))
    write(CONTAINERD_TOML, main + with_default("nvidia", version=3))
    words = f"'nvidia', would be gone; name another default runtime in {CONTAINERD_TOML}"
    assert_refused_until(gpuhook, ["uninstall"], words, lambda: write(CONTAINERD_TOML, main))


@pytest.mark.parts("runc", "containerd")
@pytest.mark.parametrize("engines", ["new"], indirect=True)
def test_a_default_that_a_migration_has_copied_is_spoken_of(engines, gpuhook):
    engines.add("containerd")
    with_a_drop_in(2)
    checked(gpuhook("install", "--set-as-default"))
    write(CONTAINERD_TOML, sh("containerd", "config", "migrate"))
    said = checked(gpuhook("install", "--restore-default")).stdout
    assert f"nvidia stays the default runtime, since {CONTAINERD_TOML} says so" in said
    assert f"{CONTAINERD_TOML} would still call gpuhook-runtime" in refusal(gpuhook("uninstall"))


@generations("containerd", slow=["old"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_an_uninstall_is_not_over_until_the_engine_has_restarted(engines, gpuhook, by_hand):
    engines.start_containerd(settings="Type=notify")
    checked(gpuhook("install", "--set-as-default"))
    checked(engines.ctr_run("--detach", "--null-io", args=SLEEP))
    for _ in range(2):
        assert part(gpuhook("uninstall", "--json"), "containerd")["state"] == "restart-needed"
        assert product_files() == [] and not os.path.exists("/run/cdi/nvidia.yaml")
    assert "gpuhook uninstall --force-restart" in gpuhook("doctor").stdout
    if by_hand:
        sh("systemctl", "restart", "containerd")
    state = part(gpuhook("uninstall", "--json", "--force-restart"), "containerd")["state"]
    assert state == ("unchanged" if by_hand else "restarted")
    assert "Nothing to undo" in checked(gpuhook("uninstall")).stdout


@generations("containerd")
def test_containerd_restarts_around_its_containers(engines, gpuhook):
    write(CONTAINERD_TOML, kubernetes_config(2))
    engines.start_containerd()
    checked(engines.ctr_run("--detach", "--null-io", args=SLEEP))
    tasks, pid = engines.ctr("task", "ls").stdout, engines.main_pid("containerd")
    assert "RUNNING" in tasks

    waiting = gpuhook("install", "--json", "--set-as-default", "--no-restart")
    assert part(waiting, "containerd")["state"] == "restart-needed"
    assert engines.main_pid("containerd") == pid and SHIM not in engines.log("containerd")

    assert part(gpuhook("install", "--json"), "containerd")["state"] == "restarted"
    assert SHIM in engines.log("containerd")
    assert part(gpuhook("install", "--json"), "containerd")["state"] == "unchanged"
    assert part(gpuhook("uninstall", "--json"), "containerd")["state"] == "restarted"
    assert engines.ctr("task", "ls").stdout == tasks


@generations("containerd", slow=["old"])
def test_a_restart_that_would_kill_containers_needs_the_flag(engines, gpuhook):
    engines.start_containerd(settings="Type=notify")
    checked(engines.ctr_run("--detach", "--null-io", args=SLEEP))
    waiting = part(gpuhook("install", "--json"), "containerd")
    assert waiting["state"] == "restart-needed" and "KillMode" in waiting["notes"][-1]
    assert "RUNNING" in engines.ctr("task", "ls").stdout
    forced = part(gpuhook("install", "--json", "--force-restart"), "containerd")
    assert forced["state"] == "restarted"


@generations("containerd", slow=["old"])
def test_an_engine_that_does_not_come_back_is_rolled_back(engines, gpuhook):
    write(CONTAINERD_TOML, kubernetes_config(2))
    allergy = f"ExecStartPre=/bin/sh -c '! grep -q gpuhook {CONTAINERD_TOML}'"
    engines.start_containerd(settings=f"Type=notify\nKillMode=process\n{allergy}")
    assert "as they were, and it runs again" in refusal(gpuhook("install"))
    assert CONTAINERD_TOML.read_text() == kubernetes_config(2)
    checked(engines.ctr("version"))
    assert product_files() == [] and not Path("/var/lib/gpuhook/install.json").exists()


@generations("containerd", slow=["old"])
def test_an_engine_is_not_restarted_on_a_file_that_it_could_not_read(engines, gpuhook):
    engines.start_containerd()
    write(CONTAINERD_TOML, 'version = 2\noom_score = "high"\n')
    waiting = part(gpuhook("install", "--json"), "containerd")
    assert waiting["state"] == "restart-needed" and "even before" in str(waiting["notes"])
    checked(engines.ctr("version"))


@generations("docker")
def test_docker_reloads_files_as_people_save_them(engines, gpuhook):
    checked(gpuhook("install", "--engine", "k3s"))  # Only the links, so that dockerd sees them.
    engines.start_docker()
    name = checked(engines.docker_run("--detach", args=SLEEP)).stdout.strip()
    pid = engines.main_pid("docker")
    other = {"other": {"path": "/usr/bin/runc", "runtimeArgs": ["--debug"]}}
    # Docker 20.10 itself cannot read a file with a BOM.
    for way in [way for way in WAYS if (way, engines.age) != ("bom", "old")]:
        original = saved_as(DAEMON_JSON, json.dumps({"runtimes": other}, indent=2), way)
        result = gpuhook("install", "--json", "--engine", "docker", "--set-as-default")
        assert part(result, "docker")["state"] == "reloaded", way
        info = engines.docker_info()
        assert (info["DefaultRuntime"], info["Runtimes"]["nvidia"]["path"]) == ("nvidia", SHIM)
        checked(gpuhook("uninstall", "--engine", "docker"))
        info = engines.docker_info()
        assert info["DefaultRuntime"] == "runc" and "nvidia" not in info["Runtimes"]
        assert_restored(DAEMON_JSON, original, way)
    assert engines.main_pid("docker") == pid
    checked(engines.docker("exec", name, "true"))


@generations("docker", slow=["old"])
def test_docker_gets_its_default_back_by_a_reload(engines, gpuhook):
    engines.start_docker()
    checked(gpuhook("install", "--engine", "docker", "--set-as-default"))
    assert engines.docker_info()["DefaultRuntime"] == "nvidia"
    checked(gpuhook("install", "--engine", "docker", "--restore-default", "--no-restart"))
    assert engines.docker_info()["DefaultRuntime"] == "nvidia"
    result = gpuhook("install", "--json", "--engine", "docker")
    assert part(result, "docker")["state"] == "reloaded"
    info = engines.docker_info()
    assert (info["DefaultRuntime"], info["Runtimes"]["nvidia"]["path"]) == ("runc", SHIM)
    assert gpuhook("install", "--set-as-default", "--restore-default").returncode == 2
    checked(gpuhook("uninstall"))
    assert not DAEMON_JSON.exists() and "nvidia" not in engines.docker_info()["Runtimes"]


def assert_docker_has_forgotten_the_shim(engines):
    info = engines.docker_info()
    assert info["DefaultRuntime"] == "runc" and not info["Runtimes"].keys() & {"nvidia", "mine"}
    assert not DAEMON_JSON.exists() and product_files() == []
    checked(engines.docker_run("--rm"))


@generations("docker")
def test_a_second_uninstall_reloads_docker_in_earnest(engines, gpuhook):
    engines.start_docker()
    checked(gpuhook("install", "--set-as-default"))
    checked(gpuhook("uninstall", "--engine", "docker", "--no-restart"))
    assert engines.docker_info()["DefaultRuntime"] == "nvidia"
    checked(gpuhook("uninstall", "--engine", "containerd"))
    assert product_files() == [], "an engine that only awaits a restart keeps no links"
    assert part(gpuhook("uninstall", "--json"), "docker")["state"] == "reloaded"
    assert_docker_has_forgotten_the_shim(engines)


@generations("docker")
def test_docker_survives_the_advice_to_remove_a_copy(engines, gpuhook):
    engines.start_docker()
    checked(gpuhook("install", "--engine", "docker"))
    installed = DAEMON_JSON.read_text()
    by_type = {"runtimeType": "io.containerd.runc.v2", "options": {"BinaryName": SHIM}}
    edited = json.loads(installed) | {"default-runtime": "mine"}
    edited["runtimes"]["mine"] = by_type if engines.age == "new" else {"path": SHIM}
    write(DAEMON_JSON, json.dumps(edited))
    sh("systemctl", "restart", "docker")
    assert engines.docker_info()["DefaultRuntime"] == "mine"
    assert "would still call gpuhook-runtime" in refusal(gpuhook("uninstall"))
    write(DAEMON_JSON, installed)
    checked(gpuhook("uninstall"))
    assert_docker_has_forgotten_the_shim(engines)


@generations("docker", slow=["old"])
def test_docker_is_not_restarted_under_its_containers(engines, gpuhook):
    engines.start_docker(unit_settings="Requires=containerd.service")
    name = checked(engines.docker_run("--detach", args=SLEEP)).stdout.strip()
    result = gpuhook("install", "--json")
    assert "would stop 1 running container" in part(result, "docker")["notes"][-1]
    assert "docker.service would restart" in part(result, "containerd")["notes"][-1]
    checked(engines.docker("exec", name, "true"))
    checked(engines.docker("rm", "--force", name))
    assert (
        part(gpuhook("install", "--json", "--engine", "docker"), "docker")["state"] == "restarted"
    )


@pytest.mark.slow
@pytest.mark.parts("runc-1.1.5", "containerd-1.6", "docker-20.10")
@pytest.mark.parametrize("engines", ["old"], indirect=True)
def test_a_reload_that_docker_refuses_is_rolled_back(engines, gpuhook):
    engines.start_docker()
    write(DAEMON_JSON, original := b"\xef\xbb\xbf{}")
    assert "did not take up" in refusal(gpuhook("install", "--engine", "docker"))
    assert DAEMON_JSON.read_bytes() == original
    checked(engines.docker_run("--rm"))


@generations("docker", slow=["old", "new"])
def test_a_flag_that_would_stop_dockerd_is_refused(engines, gpuhook):
    engines.start_docker("--default-runtime=runc")
    assert "--default-runtime" in refusal(gpuhook("install", "--set-as-default"))
    assert not DAEMON_JSON.exists() and not CONTAINERD_TOML.exists()


def test_a_broken_file_stops_everything(engines, gpuhook):
    write(DAEMON_JSON, broken := '{\n  "debug": true\n  "mtu": 1\n}\n')
    said = refusal(gpuhook("install", "--engine", "podman", "--engine", "docker"))
    assert f"{DAEMON_JSON}:3:" in said
    assert DAEMON_JSON.read_text() == broken
    assert product_files() == [] and not Path("/usr/share/containers").exists()


def test_with_no_engine_it_says_so(engines, gpuhook):
    assert "--engine" in refusal(gpuhook("install"))


def test_a_dry_run_is_a_diff_and_changes_nothing(engines, gpuhook):
    write(DAEMON_JSON, original := '{\n  "debug": true\n}\n')
    shown = checked(gpuhook("install", "--engine", "docker", "--dry-run")).stdout
    assert f"--- {DAEMON_JSON}\n" in shown and f'+      "path": "{SHIM}"\n' in shown
    assert DAEMON_JSON.read_text() == original and product_files() == []
    assert not any(map(os.path.exists, ("/var/lib/gpuhook", "/run/cdi", "/run/gpuhook")))


def test_crio_and_k3s_get_drop_ins(engines, gpuhook, host):
    crun = write(host.scratch / "crun", "", 0o755)
    handler = f'[crio.runtime.runtimes.crun]\nruntime_path = "{crun}"\nmonitor_path = "/conmon"\n'
    write("/etc/crio/crio.conf.d/10-crio.conf", handler)
    engine_flags = ("--engine", "crio", "--engine", "k3s")
    checked(gpuhook("install", *engine_flags, "--set-as-default", env={"PATH": SYSTEM_PATH}))
    runtime = tomllib.loads(Path("/etc/crio/crio.conf.d/zz-gpuhook.conf").read_text())["crio"]
    assert runtime["runtime"]["runtimes"]["nvidia"]["monitor_path"] == "/conmon"
    # No runtime is on PATH, so the shim is told of CRI-O's own.
    assert os.readlink("/etc/gpuhook/runtimes/crio/wrapped-runtime") == str(crun)
    k3s = Path("/etc/rancher/k3s/config.yaml.d/zz-gpuhook.yaml")
    assert "\ndefault-runtime: nvidia\n" in k3s.read_text()
    assert Path("/usr/local/bin/nvidia-container-runtime").resolve().is_relative_to(BUNDLE)
    checked(gpuhook("install", *engine_flags, "--restore-default", env={"PATH": SYSTEM_PATH}))
    restored = tomllib.loads(Path("/etc/crio/crio.conf.d/zz-gpuhook.conf").read_text())["crio"]
    assert runtime["runtime"].pop("default_runtime") == "nvidia"
    assert restored == runtime and not k3s.exists()
    checked(gpuhook("uninstall"))
    assert os.listdir("/etc/crio/crio.conf.d") == ["10-crio.conf"] and product_files() == []
    assert not any(map(os.path.exists, ("/etc/rancher", "/etc/gpuhook")))


@generations("containerd", slow=["old"])
def test_random_kills_lose_nothing(engines, gpuhook):
    originals = {DAEMON_JSON: '{"debug": true}', CONTAINERD_TOML: kubernetes_config(2)}
    for path, text in originals.items():
        write(path, text)
    engines.start_containerd()
    install = ("install", "--engine", "docker", "--engine", "containerd", "--set-as-default")
    began = time.monotonic()
    checked(gpuhook(*install))
    span, chance = time.monotonic() - began, random.Random(1)
    for _ in range(8):
        victim = subprocess.Popen(
            [BUNDLE / "bin/gpuhook", *chance.choice([install, ["uninstall"]])],
            stdout=subprocess.DEVNULL,
        )
        time.sleep(chance.uniform(0.3, 1) * span)
        victim.kill()
        victim.wait()
        if chance.random() < 0.5:
            checked(gpuhook(*install))
            assert all(SHIM in path.read_text() for path in originals)
        else:
            checked(gpuhook("uninstall"))
            assert {path: path.read_text() for path in originals} == originals
            assert product_files() == []
        # A restart that the victim asked for goes on without it.
        wait_for(lambda: engines.ctr("version").returncode == 0, "containerd to answer")
