"""What each engine's configuration becomes, and what is left after an uninstall."""

import json
import os
import random
import signal
import tomllib
from contextlib import nullcontext
from functools import partial

import pytest

from hook.config import Config
from hook.engines import containerd, crio, daemons, disk, docker, hooks_d, own
from hook.engines.base import Edit, Engine, Options
from hook.engines.change import plan_install, plan_uninstall
from hook.engines.edit import lookup
from hook.engines.edit.document import Document
from hook.engines.install_record import InstallRecord
from hook.engines.transaction import Transaction
from hook.errors import ConfigError

SHIM = "/opt/gpuhook/bin/gpuhook-runtime"
PLAIN, AS_DEFAULT = Options(SHIM), Options(SHIM, set_as_default=True)
RESTORING = Options(SHIM, restore_default=True)
CRI = {1: "cri", 2: '"io.containerd.grpc.v1.cri"', 3: '"io.containerd.cri.v1.runtime"'}
RUNC_TYPE = "io.containerd.runc.v2"


def toml(text, path="config.toml"):
    return Document(path, text.encode(), "toml")


def kubernetes_config(version):
    return f"""# Ours.
version = {version}
[plugins.{CRI[version]}.containerd.runtimes.runc]
  runtime_type = "{RUNC_TYPE}"
  pod_annotations = ["a.*"]
  [plugins.{CRI[version]}.containerd.runtimes.runc.options]
    BinaryName = "/usr/bin/crun"
    SystemdCgroup = true # the kubelet's
[plugins.{CRI[version]}.cni]
  bin_dir = "/opt/cni"
"""


def configured(*texts, options=PLAIN, major=2):
    notes = []
    documents = [toml(text, str(index)) for index, text in enumerate(texts)]
    runtime = containerd.own_runtime(documents, options, major)
    edit = containerd.configure(documents, options, major, notes)
    table = tomllib.loads(edit.after.decode())
    return edit, lookup(table, edit.runtimes.table), runtime, notes


@pytest.mark.parametrize("version", [1, 2, 3])
def test_containerd_inherits_the_default_runtime(version):
    edit, runtimes, runtime, notes = configured(kubernetes_config(version))
    assert runtimes["nvidia"] == {
        "runtime_type": RUNC_TYPE,
        "pod_annotations": ["a.*"],
        "options": {"SystemdCgroup": True, "BinaryName": SHIM},
    }
    assert edit.runtimes.table[1] == CRI[version].strip('"')
    remaining = iter(edit.after.splitlines())
    assert all(line in remaining for line in edit.before.splitlines())
    assert (runtime, notes) == ("/usr/bin/crun", [])


@pytest.mark.parametrize(("major", "version", "names"), [(1, 2, 2), (None, 2, 2), (2, 3, 1)])
def test_containerd_with_no_settings_keeps_runc_and_warns(major, version, names):
    edit, runtimes, _, notes = configured("", major=major)
    assert tomllib.loads(edit.after.decode())["version"] == version
    assert [*runtimes] == ["runc", "nvidia"][-names:]
    assert "SystemdCgroup" in notes[0]


def test_containerd_does_not_inherit_from_kata():
    text = kubernetes_config(2) + (
        f'[plugins.{CRI[2]}.containerd]\ndefault_runtime_name = "kata"\n'
        f'runtimes.kata.runtime_type = "io.containerd.kata.v2"\n'
    )
    text = text.replace("runtimes.kata.", f"[plugins.{CRI[2]}.containerd.runtimes.kata]\n")
    _, runtimes, _, _ = configured(text)
    assert runtimes["nvidia"]["runtime_type"] == RUNC_TYPE
    assert runtimes["nvidia"]["options"]["SystemdCgroup"] is True


@pytest.mark.parametrize(("major", "systemd_cgroup"), [(1, None), (2, True)])
def test_containerd_edits_the_import_that_would_win(major, systemd_cgroup):
    nvidias = (
        f"version = 2\n[plugins.{CRI[2]}.containerd.runtimes.nvidia.options]\n"
        'BinaryName = "/usr/bin/nvidia-container-runtime"\n'
    )
    edit, runtimes, _, _ = configured(kubernetes_config(2), nvidias, "oom_score = 1", major=major)
    assert edit.path == "1"
    assert runtimes["nvidia"]["options"]["BinaryName"] == SHIM
    assert runtimes["nvidia"]["options"].get("SystemdCgroup") is systemd_cgroup


def test_containerd_refuses_a_version_from_the_future():
    with pytest.raises(ConfigError, match=r"0:2: .*versions 1 to 4"):
        configured("\nversion = 5\n")


def test_crio_copies_the_default_handler():
    packaged = toml(
        '[crio.runtime]\ndefault_runtime = "crun"\n[crio.runtime.runtimes.crun]\n'
        'runtime_path = "/usr/libexec/crio/crun"\nruntime_root = "/run/crun"\n'
        'monitor_path = "/usr/libexec/crio/conmon"\nplatform_runtime_paths = {"a/b" = "/c"}\n'
    )
    drop_in = toml("")
    model = crio.model_of([packaged], AS_DEFAULT)
    assert model["runtime_path"] == "/usr/libexec/crio/crun"
    crio.configure(model, drop_in, AS_DEFAULT)
    assert tomllib.loads(drop_in.text)["crio"]["runtime"] == {
        "default_runtime": "nvidia",
        "runtimes": {
            "nvidia": {
                "runtime_path": SHIM,
                "runtime_type": "oci",
                "runtime_root": "/run/crun",
                "monitor_path": "/usr/libexec/crio/conmon",
            }
        },
    }


def test_a_hooks_entry_that_is_taken_over_keeps_its_conditions():
    when = {"annotations": {"gpu": "yes"}}
    nvidias = {"version": "1.0.0", "hook": {"path": "/x"}, "when": when, "stages": ["prestart"]}
    edit = hooks_d.entry(Document("f", json.dumps(nvidias).encode(), "json"), "/g")
    entry = json.loads(edit.after)
    assert (entry["when"], entry["hook"]["path"]) == (when, "/g")
    assert entry["hook"]["env"][0].startswith("PATH=/")


class DockerFile(Engine):
    """Docker's file, and no daemon."""

    name = "docker"
    builtin_default = docker.Docker.builtin_default

    def plan(self, options):
        document = disk.read_document(self.config_file, "json")
        docker.configure(document, options)
        return [Edit.of(document, docker.RUNTIMES)]


class ContainerdFile(Engine):
    name = "containerd"

    def plan(self, options):
        return [containerd.configure(containerd.load(self.config_file), options, 1, [])]


class Site:
    def __init__(self, directory, kind):
        self.path, self.state, self.kind = directory / "etc/config", str(directory / "state"), kind

    def write(self, data):
        self.path.parent.mkdir(exist_ok=True)
        self.path.write_bytes(data)

    def read(self):
        return self.path.read_bytes() if self.path.exists() else None

    def edit(self, key, value):
        document = disk.read_document(str(self.path), "json" if self.kind is DockerFile else "toml")
        document.put(key, value)
        self.write(document.to_bytes())

    def install(self, options=AS_DEFAULT):
        record = InstallRecord(self.state)
        change = plan_install(self.kind(str(self.path)), options, record)
        Transaction(change, record, "safe").run()
        return change.state

    def uninstall(self):
        record = InstallRecord(self.state)
        if self.kind.name in record.parts:
            Transaction(plan_uninstall(self.kind(), record), record, "safe").run()


@pytest.fixture
def docker_site(tmp_path):
    return Site(tmp_path, DockerFile)


SAVED = {
    "empty": lambda text: b"",
    "blank": lambda text: b" \r\n\n",
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "spaced": lambda text: ("\n\t" + text.replace("\n", "  \n\n ").rstrip()).encode(),
}
SAMPLES = {DockerFile: '{\n  "debug": true\n}\n', ContainerdFile: kubernetes_config(2)}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("kind", SAMPLES)
def test_a_linked_file_comes_back_byte_for_byte(tmp_path, kind, saved):
    site, real = Site(tmp_path, kind), tmp_path / "real"
    real.write_bytes(original := SAVED[saved](SAMPLES[kind]))
    real.chmod(0o640)
    site.path.parent.mkdir()
    site.path.symlink_to("../real")
    assert [site.install(PLAIN), site.install(), site.install()][1:] == ["written", "unchanged"]
    assert SHIM.encode() in real.read_bytes()
    site.uninstall()
    assert real.read_bytes() == original
    assert site.path.is_symlink() and real.stat().st_mode & 0o777 == 0o640
    assert not os.listdir(site.state)


def test_a_missing_file_and_its_directory_go_again(docker_site):
    docker_site.install()
    assert json.loads(docker_site.read())["default-runtime"] == "nvidia"
    docker_site.uninstall()
    assert not docker_site.path.parent.exists()


@pytest.mark.parametrize("again", [False, True])
def test_after_an_edit_only_our_part_goes(docker_site, again):
    nvidias = {"nvidia": {"path": "nvidia-container-runtime", "args": []}}
    docker_site.write(json.dumps({"runtimes": nvidias}, indent=2).encode())
    docker_site.install(PLAIN if again else AS_DEFAULT)
    docker_site.edit(("mtu",), 9000)
    if again:
        docker_site.install()
    docker_site.uninstall()
    assert docker_site.read() == json.dumps({"runtimes": nvidias, "mtu": 9000}, indent=2).encode()


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("kind", SAMPLES)
def test_restoring_the_default_leaves_a_plain_install(tmp_path, kind, saved):
    site = Site(tmp_path, kind)
    site.write(original := SAVED[saved](SAMPLES[kind]))
    site.install(PLAIN)
    plain = restored = site.read()
    if kind is DockerFile:
        # A reload keeps the last default where the file names none.
        document = disk.read_document(str(site.path), "json")
        document.put(("default-runtime",), "runc")
        restored = document.to_bytes()
    assert site.install(RESTORING) == "unchanged"
    site.install(AS_DEFAULT)
    assert site.install(PLAIN) == "unchanged" and site.read() != plain
    site.install(RESTORING)
    if kind is DockerFile:
        assert json.loads(site.read()) == json.loads(plain) | {"default-runtime": "runc"}
    assert site.read().split() == restored.split()
    assert site.install(RESTORING) == "unchanged"
    site.uninstall()
    assert site.read() == original


@pytest.mark.parametrize(
    ("original", "options", "by_hand", "restored"),
    [
        ("crun", AS_DEFAULT, None, "crun"),
        ("nvidia", AS_DEFAULT, None, "nvidia"),
        ("crun", AS_DEFAULT, "runsc", "runsc"),
        ("crun", PLAIN, "nvidia", "nvidia"),
    ],
)
def test_only_a_default_of_our_making_is_restored(
    docker_site, original, options, by_hand, restored
):
    docker_site.write(json.dumps({"default-runtime": original}).encode())
    docker_site.install(options)
    docker_site.edit(("mtu",), 9000)
    if by_hand:
        docker_site.edit(("default-runtime",), by_hand)
    docker_site.install(RESTORING)
    assert json.loads(docker_site.read()) == {
        "default-runtime": restored,
        "runtimes": {"nvidia": {"path": SHIM}},
        "mtu": 9000,
    }


def test_a_default_set_by_hand_stays_the_users_when_the_shim_moves(docker_site):
    docker_site.install(AS_DEFAULT)
    docker_site.install(RESTORING)
    docker_site.edit(("default-runtime",), "nvidia")
    for _ in range(2):
        docker_site.install(Options("/usr/bin/gpuhook-runtime", restore_default=True))
        assert json.loads(docker_site.read())["default-runtime"] == "nvidia"


@pytest.mark.parametrize("then", [[], [RESTORING], [Options("/usr/bin/gpuhook-runtime")]])
@pytest.mark.parametrize(("old", "new"), [(1, 2), (1, 3), (2, 3)])
def test_our_part_is_followed_into_a_later_config_version(tmp_path, old, new, then):
    site = Site(tmp_path, ContainerdFile)
    site.write(kubernetes_config(old).encode())
    site.install()
    text = site.read().decode().replace(f"version = {old}", f"version = {new}")
    site.write(text.replace(f"plugins.{CRI[old]}", f"plugins.{CRI[new]}").encode())
    for options in then:
        site.install(options)
    assert (b"default_runtime_name" in site.read()) == (then != [RESTORING])
    site.uninstall()
    assert tomllib.loads(site.read().decode()) == tomllib.loads(kubernetes_config(new))


@pytest.mark.parametrize("wraps", ["crun", "runc"])
def test_crio_gets_its_default_back_only_if_no_container_is_lost(tmp_path, monkeypatch, wraps):
    for name in ("crun", "runc"):
        (tmp_path / name).touch(0o755)
    main = tmp_path / "crio.conf"
    main.write_text(f'[crio.runtime.runtimes.crun]\nruntime_path = "{tmp_path}/crun"\n')
    monkeypatch.setattr(own, "RUNTIMES_DIRECTORY", str(tmp_path))
    engine = crio.Crio(str(main), takes_hooks=False)
    settings = Config().replace(runtimes=(str(tmp_path / wraps),))
    [edit] = engine.plan(Options(SHIM, set_as_default=True, settings=settings))
    disk.write(engine.drop_in, edit.after, is_link=False)
    monkeypatch.setattr(engine, "shims_in_use", lambda: [SHIM])
    with nullcontext() if wraps == "crun" else pytest.raises(ConfigError, match="stop them first"):
        assert engine.plan(Options(SHIM, restore_default=True, settings=settings))


def test_the_default_is_restored_in_a_file_that_is_no_longer_the_one_to_edit(tmp_path):
    site = Site(tmp_path, ContainerdFile)
    site.write(b'imports = ["*.toml"]\n' + kubernetes_config(2).encode())
    site.install()
    site.path.with_name("later.toml").write_text(kubernetes_config(2))
    site.install(RESTORING)
    assert b"default_runtime_name" not in site.read()


def test_nothing_is_left_that_would_stop_the_engine(docker_site):
    docker_site.install(PLAIN)
    docker_site.edit(("default-runtime",), "nvidia")
    docker_site.edit(("runtimes", "nvidia", "runtimeArgs"), ["--debug"])
    docker_site.edit(("runtimes", "runsc", "path"), "/runsc")
    docker_site.uninstall()
    assert json.loads(docker_site.read()) == {"runtimes": {"runsc": {"path": "/runsc"}}}


def test_a_runtime_that_the_user_has_repointed_stays(docker_site):
    docker_site.install(PLAIN)
    docker_site.edit(("runtimes", "nvidia", "path"), "/theirs")
    docker_site.uninstall()
    assert json.loads(docker_site.read()) == {"runtimes": {"nvidia": {"path": "/theirs"}}}


def test_containerd_keeps_later_comments_and_settings(tmp_path):
    site = Site(tmp_path, ContainerdFile)
    site.write(original := kubernetes_config(2).encode())
    site.install()
    site.write(site.read() + (later := b"# Mine.\n[debug]\nlevel = 'info'\n"))
    site.uninstall()
    assert site.read() == original + later


def test_containerd_keeps_runc_once_another_runtime_needs_it(tmp_path):
    site = Site(tmp_path, ContainerdFile)
    site.install()
    runtimes = ("plugins", CRI[2].strip('"'), "containerd", "runtimes")
    site.edit((*runtimes, "kata", "runtime_type"), "kata")
    site.uninstall()
    table = tomllib.loads(site.read().decode())
    assert table["version"] == 2
    assert lookup(table, runtimes[:-1]) == {
        "runtimes": {"runc": {"runtime_type": RUNC_TYPE}, "kata": {"runtime_type": "kata"}}
    }


def test_a_failed_check_rolls_back(docker_site):
    class Fussy(DockerFile):
        def config_problem(self, options):
            return "no shims here" * (SHIM.encode() in docker_site.read())

    docker_site.write(b"{ }")
    docker_site.kind = Fussy
    with pytest.raises(daemons.EngineError, match="no shims here; its files are as they were"):
        docker_site.install()
    assert docker_site.read() == b"{ }" and not os.listdir(docker_site.state)


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1, "parts": {"a": 1}}', '{"format": 2}'])
def test_a_bad_record_changes_nothing(docker_site, text):
    docker_site.install()
    installed = docker_site.read()
    with open(f"{docker_site.state}/install.json", "w") as record:
        record.write(text)
    with pytest.raises(ConfigError, match=r"install\.json is (damaged|from a newer)"):
        docker_site.uninstall()
    assert docker_site.read() == installed


def killed_at(step, action):
    """Run `action` in a child that gets SIGKILL before its `step`th change to the disk."""
    if pid := os.fork():
        status = os.waitpid(pid, 0)[1]
        assert status in (0, signal.SIGKILL)
        return status != 0
    steps = iter(range(step, -1, -1))

    def fused(call):
        def step(*args, **named):
            return call(*args, **named) if next(steps) else os.kill(os.getpid(), signal.SIGKILL)

        return step

    for name in ("write", "rename", "unlink", "mkdir", "rmdir", "fchmod"):
        setattr(os, name, fused(getattr(os, name)))
    try:
        action()
    except BaseException:
        os._exit(1)
    os._exit(0)


@pytest.mark.parametrize("original", [None, b'{"debug": true}\r\n'])
def test_a_kill_at_any_step_is_recoverable(docker_site, original):
    if original:
        docker_site.write(original)
    installs = [partial(docker_site.install, one) for one in (AS_DEFAULT, PLAIN, RESTORING)]
    actions = [*installs, docker_site.uninstall]
    chance, kills = random.Random(5), 0
    for _ in range(40):
        for _ in range(3):
            kills += killed_at(chance.randrange(14), chance.choice(actions))
            assert docker_site.read() == original or SHIM.encode() in docker_site.read()
        if chance.random() < 0.5:
            docker_site.install(RESTORING)
            assert json.loads(docker_site.read()).get("default-runtime", "runc") == "runc"
        docker_site.uninstall()
        assert docker_site.read() == original
        assert [*docker_site.path.parent.glob(".*")] == []
    assert kills > 40
