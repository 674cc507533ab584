"""Bad input fails the start with one line that names it, and leaves the host as it was."""

import json
import os
from pathlib import Path

import pytest

from tests.lab.base import sh
from tests.lab.host import NVIDIA_CONFIG, product_processes

pytestmark = pytest.mark.labs("v2")


def host_state():
    """Everything that a start could touch, apart from gpuhook's own store and caches."""
    listing = sh("find", "/dev", "/etc", "/run", "/sys/fs/cgroup", "-xdev", "-printf", "%p %y %l\n")
    ours = ("/run/gpuhook", "/run/lab", "/run/runc")
    paths = sorted(line for line in listing.splitlines() if not line.startswith(ours))
    return paths, Path("/proc/self/mountinfo").read_text()


def only_line(result):
    assert result.returncode == 1
    # runc warns that this lab has no memory controller.
    (line,) = (line for line in result.stderr.splitlines() if "oom kill count" not in line)
    assert "internal error" not in line
    return line


@pytest.mark.labs("v1", "v2")
@pytest.mark.parametrize("via", ["hook", "shim"])
@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            {"NVIDIA_VISIBLE_DEVICES": "8"},
            "device error: 8: unknown device; this host has GPUs 0 to 7",
        ),
        ({"NVIDIA_VISIBLE_DEVICES": "0,GPU-1234"}, "GPU-1234: unknown device"),
        ({"NVIDIA_VISIBLE_DEVICES": "-1"}, "-1: unknown device"),
        ({"NVIDIA_VISIBLE_DEVICES": "acme.com/gpu=0"}, "acme.com/gpu=0: unresolvable CDI device"),
        ({"NVIDIA_VISIBLE_DEVICES": "0," * 2000}, "over 1024 devices"),
        (
            {"NVIDIA_REQUIRE_CUDA": "cuda>=12.6 brand=tesla,driver<536"},
            "unsatisfied condition: cuda>=12.6 (NVIDIA_REQUIRE_CUDA), since cuda is 12.4",
        ),
        (
            {"NVIDIA_REQUIRE_DRIVER": "driver=550"},
            "driver=550 (NVIDIA_REQUIRE_DRIVER), since driver is 550.",
        ),
        ({"CUDA_VERSION": "13.0.1"}, "cuda>=13.0 (CUDA_VERSION), since cuda is 12.4"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request(containers, via, env, message):
    container = containers.make(gpus="0", env=env, via=via)
    container.spec["process"]["env"] += [f"{name}={value}" for name, value in env.items()]
    before = host_state()
    result = container.run("echo", "started")
    assert message in only_line(result)
    assert not result.stdout
    assert host_state() == before
    assert not list(container.upper.rglob("*gpuhook*"))
    if via == "shim":
        assert json.loads((container.bundle / "config.json").read_text()) == container.spec
    assert message in Path("/run/gpuhook/events.jsonl").read_text()


def test_an_unknown_capability(containers):
    result = containers.run(gpus="0", env={"NVIDIA_DRIVER_CAPABILITIES": "compute,none"})
    assert "unsupported capability 'none'" in only_line(result)


def test_a_container_cannot_write_to_the_terminal_through_an_error(containers, gpuhook):
    bundle = containers.make(gpus="\x1b]0;title\x07\nfake\u202e").write_spec()
    result = gpuhook("prestart", input=json.dumps({"pid": 1, "bundle": str(bundle)}))
    assert only_line(result).isprintable()
    assert r"\x1b]0;title\x07\nfake\u202e: unknown device" in result.stderr


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("", "the state on stdin is not valid JSON"),
        ('{"pid": 1,', "line 1 column 11"),
        ("[]", "the state on stdin is not a JSON object"),
        ('{"pid": 1}', "the state's bundle is None"),
        ('{"pid": "1", "bundle": "/"}', "the state's pid is '1'"),
        ('{"pid": 1, "bundle": "/nowhere"}', "cannot read /nowhere/config.json: No such file"),
        ("[" * 100_000, "nested too deeply"),
        (" " * (17 << 20), "larger than the limit of 16 MiB"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_state(gpuhook, state, message):
    assert message in only_line(gpuhook("prestart", input=state))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda spec: json.dumps(spec)[:-9], "config.json is not valid JSON"),
        (lambda spec: spec.pop("root") and None, "config.json: root is missing"),
        (
            lambda spec: spec["process"].update(env="NVIDIA_VISIBLE_DEVICES=0"),
            "process.env must be a list",
        ),
        (
            lambda spec: spec["process"]["env"].append(7),
            "each item of process.env must be a string",
        ),
        (lambda spec: spec["process"]["env"].append("NVIDIA_VISIBLE_DEVICES"), "has no '='"),
        (lambda spec: spec["root"].update(path="gone"), "gone' is not a directory"),
        (lambda spec: None, "process 1 has the host's mount namespace"),
    ],
)
def test_a_bad_spec(containers, gpuhook, change, message):
    container = containers.make(gpus="0")
    text = change(container.spec)
    bundle = container.write_spec()
    if text:
        (bundle / "config.json").write_text(text)
    before = host_state()
    result = gpuhook("prestart", input=json.dumps({"pid": 1, "bundle": str(bundle)}))
    assert message in only_line(result)
    assert host_state() == before


def test_a_missing_libcuda(host, containers):
    os.unlink(host.driver.find("libcuda.so.5"))
    assert f"libcuda.so.{host.version} is missing" in only_line(containers.run(gpus="0"))
    utility = {"NVIDIA_DRIVER_CAPABILITIES": "utility"}
    assert containers.report(gpus="0", env=utility).allowed_minors == {3}


@pytest.mark.parametrize("via", ["hook", "shim"])
def test_a_bad_config_stops_only_gpu_containers(host, containers, via):
    host.write_config('\n[nvidia-container-cli]\nno-cgroups = "yes"\n', NVIDIA_CONFIG)
    line = only_line(containers.run(gpus="0", via=via))
    assert f"{NVIDIA_CONFIG}:3: nvidia-container-cli.no-cgroups is 'yes'" in line
    assert containers.run(via=via).returncode == 0
    assert not product_processes()


def test_a_named_config_must_exist(gpuhook):
    assert "cannot read /none.toml" in only_line(gpuhook("--config", "/none.toml", "info"))


@pytest.mark.parametrize(
    ("args", "status"), [([], 2), (["start"], 2), (["-x"], 2), (["poststop"], 0)]
)
def test_the_hook_exits_as_nvidias_does(gpuhook, args, status):
    assert gpuhook(*args, program="nvidia-container-runtime-hook").returncode == status


@pytest.mark.parametrize("via", ["hook", "shim"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda spec: spec["root"].update(path="/"), "root.path is the host's root"),
        (lambda spec: spec["linux"].update(namespaces=[]), "has no mount namespace"),
    ],
)
def test_a_container_that_shares_the_hosts_files(containers, gpuhook, via, change, message):
    container = containers.make(gpus="0")
    change(container.spec)
    bundle, before = container.write_spec(), host_state()
    if via == "hook":
        result = gpuhook("prestart", input=json.dumps({"pid": 1, "bundle": str(bundle)}))
    else:
        result = gpuhook("create", "-b", bundle, container.id, program="gpuhook-runtime")
    assert message in only_line(result)
    assert host_state() == before
