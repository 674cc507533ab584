"""info, list and configure, under our name and under NVIDIA's."""

import json
import os

import pytest

from hook.cdi import management
from hook.config import Config
from tests.lab.base import LabError, checked, write
from tests.lab.containers import product_program

pytestmark = pytest.mark.labs("v2")


@pytest.fixture
def nvidia_cli(gpuhook):
    return lambda *args: gpuhook(*args, program="nvidia-container-cli")


def with_cli_hook(containers, host, command):
    """A container whose hook runs `command`, as LXC and `ctr --gpus` do, with $pid and $rootfs."""
    container = containers.make(via="none")
    script = f"""#!/bin/sh
        pid=$(sed 's/.*"pid": *\\([0-9]*\\).*/\\1/') rootfs={container.rootfs}
        exec {command} >{host.scratch}/said"""
    path = write(host.scratch / "hook", script, 0o755)
    container.spec["hooks"] = {"prestart": [{"path": str(path), "env": ["PATH=/usr/bin:/bin"]}]}
    return container


def test_info(host, gpuhook):
    document = json.loads(checked(gpuhook("info", "--json")).stdout)
    assert document["driver"] == {"version": host.version, "cuda": "12.4", "root": "/"}
    fields = ("index", "minor", "uuid", "bus_id")
    assert [[gpu[name] for name in fields] for gpu in document["gpus"]] == [
        [getattr(gpu, name) for name in fields] for gpu in host.gpus
    ]
    table = checked(gpuhook("info")).stdout.splitlines()
    for gpu, row in zip(host.gpus, table[-8:], strict=True):
        assert row.split()[:2] == [str(gpu.index), str(gpu.node)]
        assert gpu.uuid in row


def test_nvidias_info_layouts(host, nvidia_cli):
    host.set_gpus(1, name="Tesla T4", brand=2, capability=(7, 5))
    (gpu,) = host.gpus
    assert checked(nvidia_cli("info", "--csv")).stdout == (
        f"NVRM version,CUDA version\n{host.version},12.4\n\n"
        "Device Index,Device Minor,Model,Brand,GPU UUID,Bus Location,Architecture\n"
        f"0,{gpu.minor},Tesla T4,Tesla,{gpu.uuid},0000{gpu.bus_id},7.5\n"
    )
    assert checked(nvidia_cli("-k", "--user", "info")).stdout == (
        f"NVRM version:   {host.version}\nCUDA version:   12.4\n\n"
        f"Device Index:   0\nDevice Minor:   {gpu.minor}\nModel:          Tesla T4\n"
        f"Brand:          Tesla\nGPU UUID:       {gpu.uuid}\nBus Location:   0000{gpu.bus_id}\n"
        "Architecture:   7.5\n"
    )
    assert nvidia_cli("--version").stdout.startswith("cli-version: ")


def test_list(host, gpuhook, nvidia_cli):
    host.make_socket("persistenced")
    listing = json.loads(checked(gpuhook("list", "--json", "-d", "1", "-c", "utility")).stdout)
    assert listing["devices"] == ["/dev/nvidiactl", "/dev/nvidia4"]
    assert str(host.driver.find("libnvidia-ml.so.5")) in listing["libraries"]
    assert not any("libcuda" in path for path in listing["libraries"])
    assert listing["ipcs"] == ["/run/nvidia-persistenced/socket"]

    everything = json.loads(gpuhook("list", "--json").stdout)
    kinds = ("devices", "binaries", "libraries", "ipcs", "firmwares")
    lines = checked(nvidia_cli("list")).stdout.splitlines()
    assert lines == [path for kind in kinds for path in everything[kind]]
    assert all(map(os.path.exists, lines))
    assert nvidia_cli("list", "-b").stdout.splitlines() == everything["binaries"]
    assert nvidia_cli("list", "--device=1").stdout.splitlines()[-1] == "/dev/nvidia4"
    assert nvidia_cli("list", "--ipcs", "--no-persistenced").stdout == ""


@pytest.mark.labs("v1", "v2")
@pytest.mark.parametrize(
    ("program", "args"),
    [
        ("gpuhook", "configure --json -d 2 -d 4 --require 'cuda>=12'"),
        (
            "nvidia-container-cli",
            "--load-kmods configure --ldconfig=@/sbin/ldconfig --device=2,4 --compute --utility "
            "--require='cuda>=12'",
        ),
    ],
)
def test_configure(host, containers, program, args):
    command = f"{product_program(program)} {args} --pid=$pid $rootfs"
    report = with_cli_hook(containers, host, command).report()
    assert report.present_minors == report.allowed_minors == {5, 7}
    assert report.cuda_version == 12040
    said = (host.scratch / "said").read_text()
    if program == "gpuhook":
        assert [gpu["index"] for gpu in json.loads(said)["plan"]["gpus"]] == [2, 4]
    else:
        assert said == ""


@pytest.mark.parametrize(
    ("flag", "present", "allowed"), [("--no-devbind", set(), {3}), ("--no-cgroups", {3}, set())]
)
def test_configure_can_leave_parts_out(host, containers, flag, present, allowed):
    command = f"{product_program('nvidia-container-cli')} configure -cu -d0 {flag} -p $pid $rootfs"
    report = with_cli_hook(containers, host, command).report()
    assert (report.present_minors, report.allowed_minors) == (present, allowed)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("list --device=9", "nvidia-container-cli: device error: 9: unknown device"),
        ("configure -d 0 /", "input error: invalid rootfs directory '/'"),
        ("configure -d 0 rootfs", "input error: invalid rootfs directory 'rootfs'"),
        ("configure -d 0 --pid=999999 /tmp", "there is no process 999999"),
        ("configure -d 0 --pid=1 /tmp", "has the host's mount namespace"),
        ("configure --frobnicate /tmp", "--frobnicate"),
    ],
)
def test_nvidias_errors(nvidia_cli, args, message):
    result = nvidia_cli(*args.split())
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert message in line


@pytest.mark.parts("driver-535")
@pytest.mark.parametrize("program", ["gpuhook configure", "nvidia-container-cli configure -cu"])
def test_configure_obeys_the_settings(host, containers, program):
    newer = host.install("550", root="/run/other").find("libcuda.so.5")
    host.install("535")
    host.load("535")
    name, _, verb = program.partition(" ")

    def cuda_of(flags=""):
        command = f"{product_program(name)} {verb} -d0 {flags} --pid=$pid $rootfs"
        container = with_cli_hook(containers, host, command)
        copy = write(container.rootfs / "usr/local/cuda/compat" / newer.name, newer.read_bytes())
        copy.with_name("libcuda.so.1").symlink_to(copy.name)
        return container.report().cuda_version

    assert cuda_of() == 12040
    with pytest.raises(LabError, match="unsatisfied condition"):
        cuda_of("--require 'cuda>=13'")
    host.write_config("disable-require = true\n[features]\ndisable-cuda-compat-lib-hook = true")
    assert cuda_of("--require 'cuda>=13'") == 12020


def test_a_user_who_cannot_open_every_gpu_does_not_hide_the_others(host, nvidia_cli, gpuhook):
    for gpu in host.gpus[2:]:
        os.chmod(gpu.node, 0o600)
    assert checked(nvidia_cli("--user=65534", "info")).stdout.count("GPU UUID") == 8
    assert len(json.loads(checked(gpuhook("info", "--json")).stdout)["gpus"]) == 8


def test_list_leaves_out_a_node_that_the_host_never_made(nvidia_cli):
    os.unlink("/dev/nvidia-uvm-tools")
    lines = checked(nvidia_cli("list")).stdout.splitlines()
    assert "/dev/nvidia-uvm" in lines and all(map(os.path.exists, lines))


def test_configure_with_the_hosts_dev_does_without_a_node_that_it_lacks(host, containers):
    os.unlink("/dev/nvidia-uvm-tools")
    command = "configure --device=0 --compute --no-cgroups --pid=$pid $rootfs"
    program = product_program("nvidia-container-cli")
    container = with_cli_hook(containers, host, f"{program} {command}")
    mounts = [one for one in container.spec["mounts"] if not one["destination"].startswith("/dev")]
    dev = {"destination": "/dev", "type": "bind", "source": "/dev", "options": ["rbind"]}
    container.spec["mounts"] = [*mounts, dev]
    assert container.report().cuda_version == host.driver.cuda_version
    assert not os.path.exists("/dev/nvidia-uvm-tools")


def test_the_management_spec_takes_no_node_of_an_earlier_driver(host):
    root, uvm = host.scratch / "driver", host.majors["nvidia-uvm"]
    (root / "dev").mkdir(parents=True)
    host.make_node(f"{root}/dev/nvidia-uvm", uvm, 0)
    for name, minor in (("nvidia-uvm", 0), ("nvidia-uvm-tools", 1)):
        os.unlink(f"/dev/{name}")
        host.make_node(f"/dev/{name}", host.majors["unrelated"], minor)
    found = {node.path: node.source for node in management.nodes(Config(), str(root))}
    assert found["/dev/nvidia-uvm"] == f"{root}/dev/nvidia-uvm"
    assert "/dev/nvidia0" in found and "/dev/nvidia-uvm-tools" not in found


def test_holders_are_shown_whatever_the_settings(host, gpuhook):
    host.write_config("not TOML")
    assert gpuhook("info").returncode == 1
    assert "nvidia_uvm" in checked(gpuhook("driver", "holders")).stdout
