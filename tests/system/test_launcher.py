"""The launcher's shortcuts agree with Python, and a start imports only what it may."""

import json
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.lab.base import BUNDLE, CHECKOUT, LabError, checked, run, write
from tests.lab.ways import make_by

pytestmark = pytest.mark.labs("v2")
seeded = settings(
    max_examples=400,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
CONFIGS = (
    None,
    'swarm-resource = "SWARM_GPU"',
    "accept-nvidia-visible-devices-as-volume-mounts = true",
    '[nvidia-container-runtime]\nruntimes = ["absent", "crun", "runc"]',
)


@pytest.fixture
def shortcuts_only(host):
    """The launchers with no Python behind them: they answer by a shortcut or not at all."""
    shutil.copytree(BUNDLE / "bin", host.scratch / "hollow/bin")
    return host.scratch / "hollow/bin"


def took_shortcut(result):
    return "the bundle is damaged" not in result.stderr


def mostly(usual, *others):
    return st.sampled_from([usual] * 4 * len(others) + list(others))


@st.composite
def spec_texts(draw):
    requests = (
        "NVIDIA_VISIBLE_DEVICES=0",
        "NVIDIA_VISIBLE_DEVICES",
        "CUDA_VERSION=9",
        "SWARM_GPU=0",
    )
    by_mount = {"source": "/dev/null", "destination": "/var/run/nvidia-container-devices/0"}
    process = {"env": draw(mostly(["A=<b>"], None, {}, [1], *([one] for one in requests)))}
    spec = {
        "process": draw(mostly(process, None, [])),
        "root": draw(mostly({"path": "rootfs"}, None, "x")),
        "mounts": draw(mostly([{"destination": "/a"}], [by_mount], [[]], 0)),
        draw(mostly("other", "gpuhook", "root")): draw(
            mostly({}, [1.5e-3, -0.0, True], "\\\n\u00e9")
        ),
    }
    text = json.dumps(spec, indent=draw(st.sampled_from([None, 1])))
    for plain, escaped in draw(
        mostly([], [("V", r"\u0056"), ("G", r"\u0047")], [("-d", r"\u002dd")], [("/", r"\/")])
    ):
        text = text.replace(plain, escaped)
    at = draw(st.integers(0, len(text)))
    return (
        text[:at]
        + draw(mostly("", ",", '"', "0", "\0", "\\", " "))
        + text[at + draw(mostly(0, 1)) :]
    )


@st.composite
def argument_lists(draw):
    leading = [
        "--debug",
        "--root=create",
        "--log create",
        "--systemd-cgroup",
        "-root x",
        "--lo x",
        "--",
        "-v",
    ]
    verbs = ["create", "create", "run", "restore", "update", "state", "exec", "delete"]
    trailing = [
        "--bundle gpu",
        "--bundle=plain",
        "-b plain",
        "-b=gpu",
        "-bgpu",
        "--bundle=",
        "-d",
        "--bundle",
    ]
    trailing += [
        "--pid-file --bundle",
        "--config ../gpu/config.json",
        "-f x",
        "--no-pivot",
        "--",
        "id",
    ]
    trailing += ["--resources=-", "--memory 5", "--bun gpu"]
    words = [
        *draw(st.lists(st.sampled_from(leading), max_size=2)),
        draw(st.sampled_from(verbs)),
        *draw(st.lists(st.sampled_from(trailing), max_size=3)),
    ]
    return " ".join(words).split()


def set_config(host, gpuhook, text):
    Path("/etc/gpuhook/config.toml").unlink(missing_ok=True)
    if text:
        host.write_config(text)
        gpuhook("info")  # Any full run leaves the summary that the launcher reads.


@pytest.mark.parametrize("config", CONFIGS)
def test_the_shims_shortcut_agrees_with_python(host, gpuhook, shortcuts_only, config):
    set_config(host, gpuhook, config)
    for name in ("runc", "crun"):
        write(host.scratch / name, '#!/bin/sh\necho "$0" "$_GPUHOOK_WRAPPED"; cat', 0o755)
    options = {"cwd": host.scratch, "input": "{}"}
    env = {"PATH": f"{host.scratch}:/usr/bin:/bin"}
    asks = json.dumps({"process": {"env": ["NVIDIA_VISIBLE_DEVICES=99"]}})
    write(host.scratch / "gpu/config.json", asks)
    taken = []

    @settings(seeded, max_examples=200)
    @given(argument_lists(), spec_texts())
    def agree(args, text):
        paths = [write(host.scratch / name, text) for name in ("config.json", "plain/config.json")]
        short = run(shortcuts_only / "gpuhook-runtime", *args, env=env, **options)
        if took_shortcut(short):
            taken.append(args)
            # The launcher leaves a call from under another shim to Python.
            nested = {**env, "_GPUHOOK_WRAPPED": "other"}
            full = run(BUNDLE / "bin/gpuhook-runtime", *args, env=nested, **options)
            assert (full.returncode, full.stdout, full.stderr) == (0, short.stdout, "")
            assert [path.read_text() for path in paths] == [text, text]

    agree()
    assert sum("create" in args for args in taken) > 5


@pytest.mark.parametrize("config", CONFIGS[:3])
def test_the_hooks_shortcut_agrees_with_python(host, gpuhook, shortcuts_only, config):
    set_config(host, gpuhook, config)
    sound = json.dumps({"id": "a", "pid": 1, "bundle": str(host.scratch)})
    odd = [
        sound.replace(*change) for change in (("/", r"\/"), ("1,", "0,"), ("1,", "1.0,"), ("}", ""))
    ]
    asks = {"process": {"env": ["NVIDIA_VISIBLE_DEVICES=0"]}, "root": {"path": "/"}}
    decoy, real = {"bundle": str(host.scratch)}, str(host.scratch / "gpu")
    write(f"{real}/config.json", json.dumps(asks))
    odd += [
        json.dumps({"annotations": decoy, "pid": 1, "bundle": real}),
        json.dumps({"pid": 1, "bundle": real, "annotations": decoy}),
    ]
    taken = []

    @seeded
    @given(mostly(sound, *odd), spec_texts())
    def agree(state, text):
        write(host.scratch / "config.json", text)
        short = run(shortcuts_only / "gpuhook", "prestart", input=state)
        if took_shortcut(short):
            # With process 1 as the container, any request would be refused.
            full = gpuhook("prestart", "-debug", input=state)
            assert short.returncode == 0
            # No runtime runs a hook for what it cannot parse, so the shortcut does not look.
            assert full.returncode == 0 or re.search("input error: .*(spec|hook)$", full.stderr)
            if not full.returncode:
                taken.append(text)

    agree()
    assert len(taken) > 10


@pytest.mark.parametrize("via", ["hook", "shim"])
@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_a_container_with_no_gpu_starts_no_python(containers, shortcuts_only, via, runtime):
    program = shortcuts_only / ("gpuhook" if via == "hook" else "gpuhook-runtime")
    container = containers.start(via=via, program=program, runtime=runtime, env={"A": "<b>"})
    assert container.state()["status"] == "running"
    with pytest.raises(LabError):
        containers.start(gpus="0", via=via, program=program, runtime=runtime)


@pytest.mark.labs("v1-systemd", "v2", "v2-systemd")
@pytest.mark.parametrize("via", ["hook", "shim", "cdi"])
def test_a_warm_start_imports_only_the_listed_modules(host, containers, gpuhook, via):
    """The listed Python modules are inside the launcher, so the copy has no others to import."""
    host.write_config("[gpuhook]\nwait-seconds = 1")
    checked(gpuhook("refresh"))
    assert make_by(containers, via, "0").report().allowed_minors == {3}
    listed = (CHECKOUT / "packaging/bundle/start-modules.txt").read_text().split()

    def unlisted(directory, names):
        package = Path(directory).relative_to(BUNDLE).parts[1:]
        prefix = "" if "lib-dynload" in package else "".join(f"{part}." for part in package)
        extensions = [name for name in names if ".cpython-" in name or ".abi3." in name]
        unwanted = [name for name in extensions if prefix + name.partition(".")[0] not in listed]
        return [*unwanted, *(name for name in names if name.endswith(".pyc"))]

    copy = shutil.copytree(BUNDLE, host.scratch / "lean", ignore=unlisted, symlinks=True)
    program = copy / "bin" / ("gpuhook" if via == "hook" else "gpuhook-runtime")
    container = make_by(containers, via, "0,1", program=program)
    if via == "cdi":
        container.spec["hooks"]["createRuntime"][0]["path"] = f"{copy}/compat/nvidia-cdi-hook"
    inits = len(host.nvml.inits)
    assert container.report().allowed_minors == {3, 4}
    assert len(host.nvml.inits) == inits
    assert "No module named" in run(copy / "bin/gpuhook", "info").stderr
