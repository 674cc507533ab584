"""CDI specs: ours, kept fresh, and NVIDIA's, whose hooks we serve. Podman is the engine."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from tests.lab import engines as lab_engines
from tests.lab import spec as lab_spec
from tests.lab import system
from tests.lab.base import CHECKOUT, checked, run, sh, wait_for, write
from tests.lab.engines import generations, report_of
from tests.lab.nvidia_spec import nvidias_edits, write_nvidias_spec
from tests.lab.ways import warnings

pytestmark = pytest.mark.labs("v1-systemd")
engines = lab_engines.engines
SPEC = Path("/run/cdi/nvidia.yaml")
LIB = "/usr/lib/x86_64-linux-gnu"


def names(spec):
    return [device["name"] for device in spec["devices"]]


def generated(gpuhook, *flags):
    return yaml.safe_load(checked(gpuhook("cdi", "generate", *flags)).stdout)


def refreshed(gpuhook):
    return json.loads(checked(gpuhook("refresh", "--json")).stdout)


def test_names_and_versions(host, gpuhook):
    host.set_gpus(2, mig_capable=True)
    migs = host.partition(1, 2)
    spec = generated(gpuhook)
    assert (spec["kind"], spec["cdiVersion"]) == ("nvidia.com/gpu", "0.5.0")
    assert names(spec) == ["0", host.gpus[0].uuid, "1:0", migs[0].uuid, "1:1", migs[1].uuid, "all"]
    assert host.version not in json.dumps(spec)
    assert spec["containerEdits"]["hooks"][0]["env"]

    spec = generated(gpuhook, "--device-name-strategy=type-index", "--no-all-device")
    assert (spec["cdiVersion"], names(spec)) == ("0.3.0", ["gpu0", "mig1:0", "mig1:1"])
    spec = generated(gpuhook, "--device-name-strategy=index", "--device-id=1:1", "--class=a.b")
    assert (spec["cdiVersion"], names(spec)) == ("0.6.0", ["1:1", "all"])


def test_refresh_writes_only_what_changed(host, gpuhook):
    nvidias = write(SPEC, "cdiVersion: 0.5.0\n")
    host.remove_nodes()
    first = refreshed(gpuhook)
    assert (first["spec"], first["store"]) == ("written", f"/var/lib/gpuhook/store/{host.version}")
    assert Path("/dev/nvidia-modeset").is_char_device() and "nvidia-modeset" in SPEC.read_text()
    inode = SPEC.stat().st_ino
    assert refreshed(gpuhook)["spec"] == "unchanged" and SPEC.stat().st_ino == inode

    host.set_gpus(2)
    assert refreshed(gpuhook)["spec"] == "written"
    listed = json.loads(checked(gpuhook("cdi", "list", "--json")).stdout)
    assert len(listed["devices"]) == 5 and listed["problems"] == []

    host.unload()
    without = refreshed(gpuhook)
    assert (without["driver"], without["spec"]) == ("absent", "skipped") and SPEC.exists()
    checked(gpuhook("uninstall"))
    assert nvidias.read_text() == "cdiVersion: 0.5.0\n"


def test_install_works_before_there_is_a_driver(host, engines, gpuhook):
    host.unload()
    host.uninstall()
    said = checked(gpuhook("install", "--engine", "containerd")).stdout
    assert "skipped: there is no NVIDIA driver" in said
    assert "gpuhook-runtime" in lab_engines.CONTAINERD_TOML.read_text() and not SPEC.exists()


@pytest.mark.parts("driver-535")
def test_the_units_follow_the_driver(host, engines, gpuhook):
    store = Path("/var/lib/gpuhook/store")
    checked(gpuhook("install", "--engine", "podman"))
    units = [f"/etc/systemd/system/gpuhook-refresh.{kind}" for kind in ("service", "path")]
    assert sh("systemctl", "is-enabled", "gpuhook-refresh.service") == "enabled\n"
    # A lab has no sysinit.target for them to wait for.
    for unit in units:
        drop_in = write(f"{unit}.d/lab.conf", "[Unit]\nDefaultDependencies=no\n")
        host.cleanups.callback(shutil.rmtree, drop_in.parent, ignore_errors=True)
    assert checked(run("systemd-analyze", "verify", *units)).stderr == ""
    sh("systemctl", "daemon-reload")
    sh("systemctl", "start", "gpuhook-refresh.path")

    SPEC.unlink()  # As a boot does.
    sh("systemctl", "start", "gpuhook-refresh.service")
    assert len(names(yaml.safe_load(SPEC.read_text()))) == 17

    host.set_gpus(1)
    host.load("535")
    host.install("535")  # Runs ldconfig, as a package does.
    wait_for(lambda: len(names(yaml.safe_load(SPEC.read_text()))) == 3, "the spec to follow")
    assert [name for name in os.listdir(store) if name[0] != "."] == [host.version]


@generations("podman", slow=["old"])
def test_a_node_keeps_its_group_and_a_user_without_it_is_told(host, engines, gpuhook):
    engines.start_podman()
    node = host.gpus[0].node
    os.chown(node, 0, 44)
    os.chmod(node, 0o660)
    refreshed(gpuhook)
    flags = ("--user=1000:1000", "--device=nvidia.com/gpu=0")
    seen = report_of(engines.podman_run(*flags, "--group-add=44"))["nodes"][node]
    assert (seen["gid"], warnings()) == (44, [])
    assert report_of(engines.podman_run(*flags)).allowed_minors == {host.gpus[0].minor}
    (warning,) = warnings()
    assert "other users cannot open" in warning and "--group-add 44" in warning


@generations("podman", slow=["old"])
def test_a_stale_spec_never_gives_another_device(host, engines, gpuhook):
    engines.start_podman()
    host.set_gpus(8, mig_capable=True)
    old = host.partition(1, 2)[1]
    refreshed(gpuhook)
    report = report_of(engines.podman_run("--device", "nvidia.com/gpu=1:1"))
    assert (report.allowed_minors, report.allowed_caps) == ({host.gpus[1].minor}, {*old.caps})

    host.partition(1, 0)
    host.partition(1, 2)
    assert "out of date" in engines.podman_run("--device", f"nvidia.com/gpu={old.uuid}").stderr
    two, three = host.gpus[2:4]
    two.minor, three.minor = three.minor, two.minor
    host.load()
    assert "out of date" in engines.podman_run("--device", f"nvidia.com/gpu={two.uuid}").stderr


@generations("podman", slow=["old"])
def test_other_devices_have_specs_of_their_own(host, engines, gpuhook):
    engines.start_podman()
    refreshed(gpuhook)
    assert "no node for gds" in gpuhook("cdi", "generate", "--mode=gds").stderr
    paths = {
        "gds": "/dev/nvidia-fs0",
        "mofed": "/dev/infiniband/uverbs0",
        "gdrcopy": "/dev/gdrdrv",
        "nvswitch": "/dev/nvidia-nvswitchctl",
    }
    host.cleanups.callback(system.remove, *paths.values(), write("/etc/cufile.json", "{}"))
    for mode, path in paths.items():
        host.make_node(path, host.majors["unrelated"], 0)
        checked(gpuhook("cdi", "generate", f"--mode={mode}", f"--output=/etc/cdi/{mode}.yaml"))
        (device,) = generated(gpuhook, f"--mode={mode}")["devices"]
        assert [node["path"] for node in device["containerEdits"]["deviceNodes"]] == [path]
    checked(gpuhook("cdi", "generate", "--mode=imex", "--device-id=1,2", "-o", "/etc/cdi/i.yaml"))

    def report(*names):
        return report_of(engines.podman_run(*(f"--device=nvidia.com/{name}" for name in names)))

    extras = {"unrelated", "channel1", "channel2"}
    assert not extras & {*report("gpu=0")["allowed"]}
    with_extras = report("gpu=0", "gds=all", "imex-channel=2")
    assert extras & {*with_extras["allowed"]} == {"unrelated", "channel2"}
    assert (with_extras.allowed_minors, with_extras.cuda_version) == ({3}, 12040)


@generations("podman", slow=["old"])
def test_the_image_gains_nothing_by_its_environment(host, engines, gpuhook):
    engines.start_podman()
    refreshed(gpuhook)
    other = host.gpus[5]
    claims = [f"GPUHOOK_CDI_NVIDIA{other.minor}={other.uuid}", "NVIDIA_IMEX_CHANNELS=0"]
    flags = ["--device", "nvidia.com/gpu=2", *(f"--env={claim}" for claim in claims)]
    report = report_of(engines.podman_run(*flags, "--read-only", "--user=1000"))
    assert report.allowed_minors == {host.gpus[2].minor} and "channel0" not in report["allowed"]
    assert report.cuda_version == 12040
    assert "out of date" in engines.podman_run(*flags, "-e", "GPUHOOK_CDI_NVIDIACTL=all").stderr
    renamed = f"--device={host.gpus[3].node}:{other.node}"
    assert "is not the host's" in engines.podman_run(*flags, renamed).stderr
    assert "cuda>=99" in engines.podman_run(*flags, "-e", "NVIDIA_REQUIRE_CUDA=cuda>=99").stderr


@generations("podman", slow=["old", "new"])
def test_rootless_podman(host, engines, gpuhook):
    engines.start_podman()
    checked(gpuhook("install", "--hook"))
    os.utime("/usr/bin")  # Now the store must be checked, and this user cannot write there.
    for flags in ["--device", "nvidia.com/gpu=2"], ["-e", "NVIDIA_VISIBLE_DEVICES=2"]:
        report = report_of(engines.rootless_podman_run(*flags))
        assert (report.present_minors, report.cuda_version) == ({host.gpus[2].minor}, 12040)


@generations("podman", slow=["old", "new"])
def test_a_spec_from_a_python_install(host, engines):
    """With no bundle there is no nvidia-cdi-hook, and the spec calls the command line."""
    engines.start_podman()
    start = f"import sys; sys.path[:0] = [{str(CHECKOUT)!r}]; import hook.main; hook.main.main()"
    sh(write(host.scratch / "bin/gpuhook", f"#!{sys.executable}\n{start}\n", 0o755), "refresh")
    assert f"{host.scratch}/bin/gpuhook" in SPEC.read_text()
    report = report_of(engines.podman_run("--device", "nvidia.com/gpu=2"))
    assert (report.allowed_minors, report.cuda_version) == ({host.gpus[2].minor}, 12040)


@generations("podman", slow=["old"])
def test_an_existing_spec_of_nvidias_keeps_working(host, engines):
    engines.start_podman()
    gpu = host.gpus[2]
    write_nvidias_spec(host, "/etc/cdi/nvidia.yaml", [gpu])
    report = report_of(engines.podman_run("--device", "nvidia.com/gpu=2"))
    assert (report.allowed_minors, report.cuda_version) == ({gpu.minor}, 12040)


def with_nvidias_edits(host, containers, program=("nvidia-cdi-hook",), **options):
    mounts, hooks = nvidias_edits(host, program)
    binds = [lab_spec.bind(source, target, "ro") for source, target in mounts]
    container = containers.make(via="none", mounts=binds, devices=[host.gpus[2].node], **options)
    container.spec["hooks"] = {"createContainer": hooks}
    return container


@pytest.mark.labs("v2")
@pytest.mark.parametrize(
    ("runtime", "program", "userns"),
    [
        ("runc", ["nvidia-cdi-hook"], False),
        ("runc-1.1.5", ["nvidia-ctk", "hook"], False),
        ("crun", ["nvidia-cdi-hook"], False),
        ("runc", ["nvidia-cdi-hook"], True),
    ],
)
def test_each_of_nvidias_verbs(host, containers, runtime, program, userns):
    container = with_nvidias_edits(host, containers, program, runtime=runtime, userns=userns)
    if userns:
        # Its mapped root cannot read this.
        container.write_spec().joinpath("config.json").chmod(0o600)
        container.write_spec = lambda: container.bundle
    container.start()
    assert container.report().cuda_version == 12040

    def said(command):
        return checked(container.exec("sh", "-c", command)).stdout.strip()

    assert json.loads(said("probe dlopen libcuda.so"))["file"].endswith(host.version)
    assert said("readlink /dev/dri/by-path/pci-card; stat -c %a /dev/dri") == "../card0\n750"
    assert "ModifyDeviceFiles: 0" in said("cat /proc/driver/nvidia/params")
    assert f"{1 << host.gpus[2].minor:#x}]" in said("cat /etc/nvidia/*/10-container.conf")
    if not userns:
        said("ldconfig")
        assert container.report().cuda_version == 12040


@pytest.mark.labs("v2")
@pytest.mark.parts("driver-535")
@pytest.mark.parametrize(
    ("host_branch", "image_branch", "case", "cuda"),
    [
        ("535", "550", "", 12040),
        ("550", "535", "", 12040),
        ("535", "550", "geforce", 12020),
        ("535", "550", "geforce, known", 12020),
        ("535", "550", "another's geforce", 12040),
        ("535", "550", "disabled", 12020),
        ("535", "550", "disabled, but for the image", 12020),
    ],
)
def test_the_newer_libcuda_wins_where_it_can_work(
    host, containers, gpuhook, host_branch, image_branch, case, cuda
):
    if "geforce" in case:
        host.gpus[0 if "another" in case else 2].name = "NVIDIA GeForce RTX 4090"
    if "disabled" in case:
        host.write_config("[features]\ndisable-cuda-compat-lib-hook = true")
    source = host.install(image_branch, root="/run/other").find("libcuda.so.5")
    host.install(host_branch)
    host.load(host_branch)
    if "known" in case:
        checked(gpuhook("info"))
    # runc hands a hook with no env of its own the container's.
    env = {"NVIDIA_CTK_CONFIG_FILE_PATH": str(write(host.scratch / "empty.toml", ""))}
    container = with_nvidias_edits(host, containers, env=env if "image" in case else {})
    compat = container.rootfs / "usr/local/cuda/compat"
    write(compat / source.name, source.read_bytes())
    (compat / "libcuda.so.1").symlink_to(source.name)
    assert container.report().cuda_version == cuda


@pytest.mark.labs("v2")
def test_the_verbs_stay_inside_the_root(host, containers):
    outside = host.scratch / "outside"
    outside.mkdir()
    container = with_nvidias_edits(host, containers)
    shutil.rmtree(container.rootfs / "etc/ld.so.conf.d")
    for name in "ld.so.conf.d", "nvidia":
        (container.rootfs / "etc" / name).symlink_to(outside)
    assert container.report().cuda_version == 12040
    assert os.listdir(outside) == []
    assert len(os.listdir(container.rootfs / outside.relative_to("/"))) == 2
