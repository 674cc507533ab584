"""`nvidia-ctk`, as existing scripts call it."""

import json
import os
import tomllib
from pathlib import Path

import pytest

from tests.lab import engines as lab_engines
from tests.lab.base import BUNDLE, checked, write
from tests.lab.engines import CONTAINERD_TOML, DAEMON_JSON
from tests.lab.host import NVIDIA_CONFIG

pytestmark = pytest.mark.labs("v1")
engines = lab_engines.engines
SHIM = str(BUNDLE / "compat/nvidia-container-runtime")


@pytest.fixture
def ctk(gpuhook):
    return lambda line, **options: gpuhook(*line.split(), program="nvidia-ctk", **options)


def test_runtime_configure(engines, ctk, gpuhook):
    assert f'"path": "{SHIM}"' in checked(ctk("runtime configure --dry-run")).stdout
    assert not DAEMON_JSON.exists()
    checked(ctk("runtime configure --runtime=docker --set-as-default=false -cdi.enabled=true"))
    expected = {"runtimes": {"nvidia": {"path": SHIM}}, "features": {"cdi": True}}
    assert json.loads(DAEMON_JSON.read_text()) == expected

    checked(ctk("runtime configure -runtime containerd --nvidia-runtime-name gpu --set-as-default"))
    cri = tomllib.loads(CONTAINERD_TOML.read_text())["plugins"]["io.containerd.grpc.v1.cri"]
    assert cri["containerd"]["default_runtime_name"] == "gpu"
    assert cri["containerd"]["runtimes"]["gpu"]["options"]["BinaryName"] == SHIM

    checked(ctk("runtime configure --runtime=crio --config=/etc/crio/crio.conf.d/99-nvidia.conf"))
    assert SHIM in Path("/etc/crio/crio.conf.d/99-nvidia.conf").read_text()
    checked(ctk("runtime configure --config-mode=oci-hook --oci-hook-path=/etc/containers/h.json"))
    assert json.loads(Path("/etc/containers/h.json").read_text())["stages"] == ["prestart"]

    checked(gpuhook("uninstall"))
    made = ("docker", "containerd", "crio", "containers")
    assert not any(os.path.exists(f"/etc/{name}") for name in made)


def test_cdi(host, ctk):
    host.set_gpus(1)
    checked(ctk("cdi generate --output=/etc/cdi/nvidia.json"))
    assert json.loads(Path("/etc/cdi/nvidia.json").read_text())["kind"] == "nvidia.com/gpu"
    names = [f"nvidia.com/gpu={name}" for name in ("0", host.gpus[0].uuid, "all")]
    assert checked(ctk("cdi list")).stdout.splitlines() == names

    checked(ctk("cdi generate", env={"NVIDIA_CTK_CDI_OUTPUT_FILE_PATH": "/etc/cdi/nvidia.yaml"}))
    twice = checked(ctk("--debug cdi list"))
    assert twice.stdout == "" and "define the same devices" in twice.stderr


@pytest.mark.parametrize("way", ["missing", "empty", "crlf", "bom", "symlink"])
def test_config(host, ctk, containers, way):
    text = "# Ours.\n[nvidia-container-cli]\n  no-cgroups   =  true  # why\n"
    data = {"empty": "", "crlf": text.replace("\n", "\r\n"), "bom": f"\ufeff{text}"}.get(way, text)
    if way == "symlink":
        NVIDIA_CONFIG.parent.mkdir()
        NVIDIA_CONFIG.symlink_to(write(host.scratch / "real", data))
    elif way != "missing":
        write(NVIDIA_CONFIG, data)
    checked(ctk("config --set nvidia-container-cli.no-cgroups=false --in-place"))
    if way not in ("missing", "empty"):
        assert NVIDIA_CONFIG.read_bytes() == data.replace("true", "false").encode()
    assert NVIDIA_CONFIG.is_symlink() == (way == "symlink")
    checked(ctk("config -i --set swarm-resource=GPUS --set disable-require"))
    assert containers.report(env={"GPUS": "1"}).allowed_minors == {host.gpus[1].minor}


def test_system(host, ctk):
    host.remove_nodes()
    host.make_node("/dev/nvidia-uvm", 1, 3)
    assert (
        "would make"
        in checked(ctk("system create-device-nodes --control-devices --dry-run")).stdout
    )
    assert not os.path.exists("/dev/nvidiactl")
    checked(ctk("system create-device-nodes --control-devices"))
    assert os.stat("/dev/nvidia-uvm").st_rdev == os.makedev(host.majors["nvidia-uvm"], 0)

    checked(ctk("system create-dev-char-symlinks"))
    assert len(os.listdir("/dev/char")) == 4
    assert os.path.realpath("/dev/char/195:255") == "/dev/nvidiactl"
    checked(ctk("system create-dev-char-symlinks --create-all"))
    assert os.readlink("/dev/char/195:7") == "/dev/nvidia7"


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("cdi generate --mode=csv", "--mode=csv has no meaning on an ordinary host"),
        ("cdi generate --disable-hook update-ldcache", "--disable-hook is not supported"),
        ("cdi generate --driver-root=/elsewhere", "nvidia-container-cli.root=/elsewhere"),
        ("cdi transform root --from=/a", "cdi transform is not supported"),
        ("runtime configure --runtime=lxc", "--runtime=lxc is not supported"),
        ("runtime configure --no-such-flag", "--no-such-flag"),
        ("config --set no.such=1 -i", "'no.such' is not a setting"),
        ("config --set disable-require=maybe -i", "true or false"),
        ("hook chmod --owner=1", "'--owner=1'"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(ctk, line, named):
    result = ctk(line)
    assert result.returncode == 1 and named in result.stderr
    assert len(result.stderr.splitlines()) == 1 and not NVIDIA_CONFIG.exists()
