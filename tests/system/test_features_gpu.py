"""Each feature of the GPU, and each layout of a host, with Debian's real driver files."""

import errno
import json
import os
import sys
from pathlib import Path

import pytest

from tests.fuzz.samples import library
from tests.lab import gpus, parts, system
from tests.lab.base import SYSTEM_PATH, run, write
from tests.lab.spec import bind
from tests.lab.ways import (
    DRIVER_DIR,
    EVERY_CAPABILITY,
    LIB,
    both_ways,
    every_way,
    gpu_fixture,  # noqa: F401
    inside,
    link,
    loaded,
    make_read_only,
    output,
    refusal,
    warnings,
    ways,
)

pytestmark = [pytest.mark.labs("v2"), pytest.mark.parts("driver-550-graphics", "image-loaders")]

ENFORCED = "[gpuhook]\nenforce-capabilities = true\n"
MANAGES_MIG = {"NVIDIA_MIG_CONFIG_DEVICES": "all", "NVIDIA_MIG_MONITOR_DEVICES": "all"}
# One library that only this capability brings.
SIGNS = {
    "utility": "libnvidia-ml.so.1",
    "compute": "libcuda.so.1",
    "video": "libnvidia-encode.so.1",
    "graphics": "libEGL_nvidia.so.0",
    "ngx": "libnvidia-ngx.so.1",
}


def assert_loaders_open_the_driver(container, version):
    expected = {
        "egl": ("libEGL_nvidia", "libnvidia-glsi"),
        "vulkan": ("libGLX_nvidia", "libnvidia-glcore", "libnvidia-tls"),
        "opencl": ("libnvidia-opencl",),
    }
    for loader, stems in expected.items():
        opened = output(container, f"loaders {loader}").split()
        assert {f"{DRIVER_DIR}/lib/{stem}.so.{version}" for stem in stems} <= {*opened}


def with_sys_admin(container):
    container.spec["process"]["capabilities"]["bounding"].append("CAP_SYS_ADMIN")
    return container


# Capabilities.


@every_way
@pytest.mark.parametrize("layout", ["debian", "runfile", "rhel"])
def test_the_real_loaders_open_nvidias_libraries(host, gpu, layout):
    host.install(layout=layout, extras=["graphics"])
    container = gpu.start(image="image-loaders", env=EVERY_CAPABILITY)
    assert_loaders_open_the_driver(container, host.version)
    assert loaded(container, f"libnvidia-eglcore.so.{host.version}")
    for plugin in ("gbm/nvidia-drm_gbm.so", "vdpau/libvdpau_nvidia.so.1"):
        assert loaded(container, f"{LIB}/{plugin}").startswith(DRIVER_DIR)
    xorg = "/usr/lib/xorg/modules"
    output(
        container,
        f"""test -s {xorg}/drivers/nvidia_drv.so
        test -s {xorg}/extensions/libglxserver_nvidia.so
        test -s /etc/vulkan/implicit_layer.d/nvidia_layers.json
        grep -q nvidia-drm /usr/share/X11/xorg.conf.d/nvidia-drm-outputclass.conf""",
    )
    assert "/dev/nvidia-modeset" in container.report()["nodes"]
    assert warnings() == []


def test_without_the_driver_the_loaders_open_nothing_of_it(containers):
    script = "loaders egl; loaders vulkan; loaders opencl"
    opened = output(containers.make(image="image-loaders"), script)
    assert "libvulkan" in opened
    assert "nvidia" not in opened


@both_ways
@pytest.mark.parts("driver-535", "driver-535-graphics")
def test_the_other_branch(host, gpu):
    host.install("535", extras=["graphics"])
    host.load("535")
    container = gpu.start(image="image-loaders", env=EVERY_CAPABILITY)
    assert_loaders_open_the_driver(container, host.version)


@every_way
def test_graphics_on_a_read_only_filesystem(host, gpu):
    host.install(extras=["graphics"])
    container = gpu.make(image="image-loaders", env=EVERY_CAPABILITY)
    make_read_only(container)
    assert_loaders_open_the_driver(container.start(), host.version)
    assert warnings() == []


@both_ways
def test_each_capability_brings_its_own_files(host, gpu):
    host.install(extras=["graphics"])
    host.write_config(ENFORCED)
    implied = {"video": {"compute"}, "display": {"graphics"}}
    for capability in (*SIGNS, "display"):
        container = gpu.start(image="image-loaders", env={"NVIDIA_DRIVER_CAPABILITIES": capability})
        present = {name for name, library in SIGNS.items() if loaded(container, library)}
        assert present == {capability, *implied.get(capability, ())} - {"display"}
        assert ("nvidia-modeset" in container.report()["allowed"]) == (capability == "display")


@every_way
def test_only_the_hook_goes_by_the_variable_unless_it_is_enforced(host, gpu):
    host.install(extras=["graphics"])
    env = {"NVIDIA_DRIVER_CAPABILITIES": "utility"}
    assert bool(loaded(gpu.start(env=env), SIGNS["video"])) == (gpu.via != "hook")
    host.write_config(ENFORCED)
    assert not loaded(gpu.start(env=env), SIGNS["video"])


@every_way
@pytest.mark.parts("driver-550-compat32", "driver-550-optix")
def test_32_bit_libraries_and_optix(host, gpu):
    host.install(extras=["graphics", "compat32", "optix"])
    container = gpu.start(image="image-loaders", env=EVERY_CAPABILITY)
    narrow = "/usr/lib/i386-linux-gnu"
    listing = f"{narrow}/ld-linux.so.2 --preload libcuda.so.1 --list {narrow}/libm.so.6"
    assert f"libcuda.so.1 => {DRIVER_DIR}/lib32/libcuda.so.1" in output(container, listing)
    assert container.report().cuda_version == host.driver.cuda_version
    assert loaded(container, "libnvoptix.so.1")
    output(container, "test -s /usr/share/nvidia/nvoptix.bin")


@both_ways
def test_icd_files_that_name_an_absolute_path(host, gpu):
    host.install(layout="rhel", extras=["graphics"])
    for name in ("nvidia_icd.json", "10_nvidia.json", "nvidia.icd"):
        path = host.driver.find(name)
        text = path.read_text().replace('"libGLX', '"/usr/lib64/libGLX')
        text = text.replace('"libEGL_nvidia.so.0', f'"/usr/lib64/libEGL_nvidia.so.{host.version}')
        write(path, f"/usr/lib64/{text}" if name.endswith(".icd") else text)
    container = gpu.start(image="image-loaders", env=EVERY_CAPABILITY)
    assert_loaders_open_the_driver(container, host.version)


@both_ways
def test_debians_xorg_files_when_its_alternatives_select_mesa(host, gpu):
    host.install(extras=["graphics"])
    for path in Path("/etc/alternatives").glob("glx--*"):
        path.unlink()
    script = """test -s /usr/share/X11/xorg.conf.d/nvidia-drm-outputclass.conf
        test -s /usr/lib/xorg/modules/drivers/nvidia_drv.so"""
    output(gpu.make(env=EVERY_CAPABILITY), script)


@pytest.fixture
def drm(host):
    """GPU i has card i+1 and render node 128+i."""
    devices = Path("/sys/bus/pci/devices")
    system.mount("lab", devices, "tmpfs")
    host.cleanups.callback(system.unmount_beneath, devices)
    for one in host.gpus:
        for prefix, minor in (("card", one.index + 1), ("renderD", one.index + 128)):
            (devices / one.bus_id / "drm" / f"{prefix}{minor}").mkdir(parents=True)
            host.make_node(f"/dev/dri/{prefix}{minor}", host.majors["unrelated"], minor)


@every_way
@pytest.mark.usefixtures("drm")
def test_only_the_chosen_gpus_drm_nodes(host, gpu):
    container = gpu.make(gpus="2,5", env=EVERY_CAPABILITY)
    for minor in (3, 4, 130, 131):
        host.make_node(inside(container, f"/probe/drm{minor}"), host.majors["unrelated"], minor)
    report = container.start().report()
    nodes = {path.removeprefix("/dev/dri/") for path in report["nodes"] if "/dri/" in path}
    assert nodes == {"card3", "renderD130", "card6", "renderD133"}
    assert [name for name in report["allowed"] if "drm" in name] == ["drm130", "drm3"]
    by_path = f"/dev/dri/by-path/pci-{host.gpus[2].bus_id}"
    resolved = output(container, f"realpath {by_path}-card {by_path}-render").split()
    assert resolved == ["/dev/dri/card3", "/dev/dri/renderD130"]
    assert len(output(container, "ls /dev/dri/by-path").split()) == 4
    profile = output(container, "cat /etc/nvidia/nvidia-application-profiles-rc.d/*")
    mask = 1 << host.gpus[2].minor | 1 << host.gpus[5].minor
    assert f'"EGLVisibleDGPUDevices", {mask:#x}]' in profile
    if gpu.via == "shim":
        assert "--finish" not in (container.bundle / "config.json").read_text()


@both_ways
def test_modeset_is_loaded_for_a_container_that_draws(host, gpu):
    host.load(dependents=["nvidia_uvm"])
    os.unlink("/dev/nvidia-modeset")
    calls = host.scratch / "modprobe-calls"
    modprobe = write("/usr/local/sbin/modprobe", f'#!/bin/sh\necho "$@" >>{calls}\n', 0o755)
    host.cleanups.callback(modprobe.unlink)
    gpu.report()
    assert not calls.exists()
    report = gpu.report(env={"NVIDIA_DRIVER_CAPABILITIES": "display"})
    assert calls.read_text() == "-b nvidia-modeset\n"
    assert report["nodes"]["/dev/nvidia-modeset"]["minor"] == gpus.MODESET_MINOR
    assert "nvidia-modeset" in report["allowed"]


# MIG.


@every_way
def test_a_mig_device_by_index_and_uuid(host, gpu):
    migs = host.partition(1, 3)
    for name in ("1:2", migs[2].uuid):
        report = gpu.report(gpus=name)
        assert report.present_minors == report.allowed_minors == {host.gpus[1].minor}
        assert report.allowed_caps == {*migs[2].caps}
        caps = {node["minor"] for path, node in report["nodes"].items() if "-caps/" in path}
        assert caps == {*migs[2].caps}


@both_ways
def test_a_gpu_that_is_partitioned_anew_is_seen_at_once(host, gpu):
    [before] = host.partition(1, [(1, 0)])
    assert gpu.report(gpus="1:0").allowed_caps == {*before.caps}
    [after] = host.partition(1, [(2, 1)], nodes=False)
    for name in ("1:0", after.uuid, f"MIG-{host.gpus[1].uuid}/2/1", "all"):
        assert gpu.report(gpus=name, userns=True).allowed_caps == {*after.caps}
    assert "unknown device" in refusal(gpu.make(gpus=before.uuid))
    assert gpu.report(gpus="1").allowed_caps == set()


@ways("hook")
def test_mig_nodes_that_cannot_be_made_fail_the_start(host, gpu):
    host.write_config("[nvidia-container-cli]\nload-kmods = false")
    [mig] = host.partition(1, 1, nodes=False)
    assert f"nvidia-cap{mig.caps[0]}" in refusal(gpu.make(gpus="1:0", userns=True))


@ways("hook")
def test_procfs_shows_only_its_mig_device(host, gpu):
    host.partition(1, [(1, 0), (2, 0)])
    tree = f"/proc/driver/nvidia/capabilities/gpu{host.gpus[1].minor}/mig"
    found = output(gpu.make(gpus="1:1"), "find /proc/driver/nvidia/capabilities -type f").split()
    assert sorted(found) == [f"{tree}/gi2/access", f"{tree}/gi2/ci0/access"]


@both_ways
@pytest.mark.labs("v1", "v2")
def test_managing_mig_reaches_instances_that_are_made_later(host, gpu):
    host.partition(1, 1)
    container = with_sys_admin(gpu.make(gpus="1", env=MANAGES_MIG)).start()
    [_, later] = host.partition(1, 2, nodes=False)
    report, minor = container.report(), host.gpus[1].minor
    own = range(gpus.cap_minor(minor, 0), gpus.cap_minor(minor + 1, 0))
    assert report.allowed_caps == {gpus.CONFIG_CAP, gpus.MONITOR_CAP, *own}
    assert {f"/dev/nvidia-caps/nvidia-cap{cap}" for cap in later.caps} <= {*report["nodes"]}


@both_ways
@pytest.mark.labs("v2", "v2-systemd")
def test_monitoring_every_gpu_is_not_configuring(gpu):
    container = gpu.make(gpus="all", env={"NVIDIA_MIG_MONITOR_DEVICES": "all"})
    allowed = with_sys_admin(container).report().allowed_caps
    assert allowed == set(range(gpus.MONITOR_CAP, gpus.cap_minor(8, 0)))


@both_ways
def test_who_may_manage_mig(host, gpu):
    host.partition(1, 1)
    assert "needs CAP_SYS_ADMIN" in refusal(gpu.make(env=MANAGES_MIG))
    assert "whole GPUs" in refusal(with_sys_admin(gpu.make(gpus="1:0", env=MANAGES_MIG)))


# Other devices.


@both_ways
def test_imex_channels(host, gpu):
    def channels(**options):
        return [name for name in gpu.report(**options)["allowed"] if name.startswith("channel")]

    env = {"NVIDIA_IMEX_CHANNELS": "0, 2"}
    host.write_config("[features]\ndisable-imex-channel-creation = true")
    assert "channel0 does not exist" in refusal(gpu.make(env=env))
    host.write_config("[features]\nignore-imex-channel-requests = true")
    assert channels(env=env) == []
    host.write_config("accept-nvidia-visible-devices-as-volume-mounts = true")
    assert channels(env=env) == ["channel0", "channel2"]
    assert channels(env={"NVIDIA_IMEX_CHANNELS": "all"}) == channels() == []
    mount = bind("/dev/null", "/var/run/nvidia-container-devices/imex/3")
    assert channels(mounts=[mount]) == ["channel3"]
    output(gpu.make(env=env), "test -c /dev/nvidia-caps-imex-channels/channel2")


@both_ways
def test_gds_mofed_gdrcopy_and_nvswitch(host, gpu):
    nodes = {
        "GDS": ["/dev/nvidia-fs0", "/dev/nvidia-fs1"],
        "MOFED": ["/dev/infiniband/rdma_cm", "/dev/infiniband/uverbs0"],
        "GDRCOPY": ["/dev/gdrdrv"],
        "NVSWITCH": ["/dev/nvidia-nvswitch0", "/dev/nvidia-nvswitchctl"],
    }
    gpu.report(env={"NVIDIA_GDRCOPY": "enabled"})
    assert warnings() == ["NVIDIA_GDRCOPY is enabled, but the host has no /dev/gdrdrv*"]
    every = [*(path for paths in nodes.values() for path in paths), "/dev/infiniband/umad0"]
    extras = [write("/etc/cufile.json", "{}"), write("/run/udev/data/b8:0", "E:x\n").parents[1]]
    host.cleanups.callback(system.remove, *every, *extras)
    for feature in (*nodes, "NOTHING"):
        container = gpu.make(env={f"NVIDIA_{feature}": "enabled"})
        for minor, path in enumerate(every, 1):
            for place in (path, inside(container, f"/probe/other{minor}")):
                host.make_node(place, host.majors["unrelated"], minor)
        allowed = [name for name in container.start().report()["allowed"] if "other" in name]
        assert [every[int(name[5:]) - 1] for name in allowed] == nodes.get(feature, [])
        files = ["/etc/cufile.json", "/run/udev/data/b8:0"]
        present = container.exec("ls", *every, *files).stdout.split()
        assert present == nodes.get(feature, []) + files * (feature == "GDS")


@every_way
def test_the_daemons_sockets_are_the_hosts_own(host, gpu):
    sockets = [host.make_socket(name) for name in ("persistenced", "fabricmanager", "mps")]
    container = gpu.make()
    link(container, "/var/run", "/run")
    container.start()
    for path in sockets:
        assert os.path.samefile(f"/proc/{container.pid}/root{path}", path)


@both_ways
def test_an_mps_directory_that_is_a_link_is_not_mounted(host, gpu):
    os.symlink(write(host.scratch / "private/secret", "").parent, "/tmp/nvidia-mps")
    output(gpu.make(), "test ! -e /tmp/nvidia-mps")


# Hosts.


@every_way
def test_nodes_of_a_group_and_a_user_who_is_not_root(host, gpu):
    node = host.gpus[0].node
    os.chown(node, 0, 44)
    os.chmod(node, 0o660)
    container = gpu.start(user=(1000, 1000))
    seen = container.report()["nodes"][node]
    assert (seen["mode"], seen["uid"], seen["gid"]) == (0o660, 1000 * (gpu.via == "cdi"), 44)
    if gpu.via == "shim":
        assert "44" in Path(f"/proc/{container.pid}/status").read_text().split("Groups:")[1].split()
    else:
        assert any("--group-add 44" in warning for warning in warnings())


@both_ways
def test_the_root_group_is_named_and_never_added(host, gpu):
    os.chmod(host.gpus[0].node, 0o660)
    status = Path(f"/proc/{gpu.start(user=(1000, 1000)).pid}/status").read_text()
    assert "0" not in status.split("Groups:")[1].partition("\n")[0].split()
    assert "--group-add 0" in warnings()[0]


@every_way
def test_a_driver_root_with_the_nodes_still_in_dev(host, gpu):
    host.uninstall()
    host.install(layout="runfile", root="/run/nvidia/driver", extras=["graphics"])
    host.write_config('[nvidia-container-cli]\nroot = "/run/nvidia/driver"')
    container = gpu.start(image="image-loaders", env=EVERY_CAPABILITY)
    assert container.report().allowed_minors == {host.gpus[0].minor}
    assert_loaders_open_the_driver(container, host.version)
    output(container, f"test -s /lib/firmware/nvidia/{host.version}/gsp_ga10x.bin")


@both_ways
def test_nodes_under_a_root_of_their_own(host, gpu):
    host.remove_nodes()
    minor = host.gpus[0].minor
    host.make_node(host.scratch / f"dev/nvidia{minor}", gpus.NVIDIA_MAJOR, minor, 0o606)
    host.write_config(f'[gpuhook]\ndev-root = "{host.scratch}"')
    report = gpu.report()
    assert report.allowed_minors == {minor}
    assert report["nodes"][f"/dev/nvidia{minor}"]["mode"] == 0o606


@every_way
def test_egl_platforms_with_versions_of_their_own(host, gpu):
    soname = "libnvidia-egl-wayland.so.1"
    platform = "/usr/share/egl/egl_external_platform.d/10_nvidia_wayland.json"
    host.cleanups.callback(write(platform, "{}").unlink)
    for version in ("1.10", "1.19"):
        path = write(f"{LIB}/{soname}.{version}", library(soname) + version.encode())
        try:
            script = f"test -s {platform}; tail -c 4 {LIB}/{soname}"
            assert output(gpu.make(env=EVERY_CAPABILITY), script) == version
        finally:
            path.unlink()


@both_ways
def test_with_no_store_the_files_are_mounted_one_by_one(host, gpu):
    host.install(extras=["graphics"])
    host.write_config('[gpuhook]\nstore = "/proc/nowhere"')
    container = gpu.start(image="image-loaders", env=EVERY_CAPABILITY)
    assert_loaders_open_the_driver(container, host.version)
    assert not [
        path
        for path in container.upper.rglob("*.so*")
        if path.is_file() and not path.stat().st_size
    ]


@pytest.mark.parametrize("userns", [False, True])
@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_the_shim_forbids_making_nodes(containers, runtime, userns):
    """The simulated driver is not in a container's own /proc, so an earlier hook puts it there."""
    container = containers.make(gpus="0", via="shim", runtime=runtime, userns=userns)
    driver = inside(container, "/proc/driver")
    script = f"mount -t tmpfs lab {driver}; mkdir {driver}/nvidia; cd {driver}/nvidia"
    script += "; cp /proc/driver/nvidia/params ."
    early = {"path": "/bin/sh", "args": ["sh", "-ec", script], "env": [f"PATH={SYSTEM_PATH}"]}
    container.spec["hooks"] = {"createContainer": [early]}
    # The namespace's root cannot read this.
    (container.write_spec() / "config.json").chmod(0o600)
    reading = ["sh", "-c", "cat /proc/driver/nvidia/params; echo >/proc/driver/nvidia/params"]
    container.spec["process"]["args"] = reading
    (container.bundle / "config.json").write_text(json.dumps(container.spec))
    result = container.runtime("run", "--bundle", container.bundle, container.id)
    assert "ModifyDeviceFiles: 0\n" in result.stdout, result.stderr
    assert "Read-only file system" in result.stderr
    assert "ModifyDeviceFiles: 1\n" in Path("/proc/driver/nvidia/params").read_text()


def test_what_we_make_is_labelled_where_selinux_is_on(host, containers, gpuhook):
    """Only the sign of SELinux is there. No policy judges the labels."""
    bundle = containers.make(gpus="0", via="shim").write_spec()
    stand_in = write(host.scratch / "bin/runc", "#!/bin/sh\n", 0o755)
    system.mount("lab", "/sys/fs", "tmpfs")
    try:
        write("/sys/fs/selinux/enforce", "1")
        args = ("create", "--bundle", bundle, "name")
        result = gpuhook(*args, program="gpuhook-runtime", env={"PATH": str(stand_in.parent)})
    finally:
        run("umount", "/sys/fs")
    assert result.returncode == 0, result.stderr
    [view] = Path("/var/lib/gpuhook/store").glob("*/views/*")
    for path in ("/run/gpuhook/params", view, view / "bin/nvidia-smi", view / "lib/libcuda.so.1"):
        label = os.getxattr(path, "security.selinux", follow_symlinks=False)
        assert b":container_ro_file_t:" in label


@pytest.mark.parts("old-kernel")
def test_the_old_kernel_really_lacks_the_new_calls():
    """Without this, every case that ends in 4.18 could pass for nothing."""
    script = "import ctypes; c = ctypes.CDLL(None, use_errno=True)\n"
    script += "for n in 428, 429, 437, 442: c.syscall(n, -1, 0, 0, 0, 0); print(ctypes.get_errno())"
    python = (sys.executable, "-c", script)
    assert str(errno.ENOSYS) not in run(*python).stdout.split()
    refused = run(parts.path("old-kernel") / "old-kernel", errno.ENOSYS, *python)
    assert refused.stdout.split() == [str(errno.ENOSYS)] * 4
