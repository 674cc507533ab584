"""The lab itself, with plain runtimes and none of the product."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import nvml, parts, spec, system
from tests.lab.base import DEADLINE, SOURCES, SYSTEM_PATH, LabError, run, sh, wait_for, write
from tests.lab.parts.runtimes import RUNTIMES

CONFINED = ("v1", "v2", "v1-systemd", "v2-systemd")
NETLINK_KOBJECT_UEVENT = 15
one_lab = pytest.mark.labs("v2")

INVENTORY = """
import json, pynvml as n
try:
    n.nvmlInit()
except n.NVMLError as error:
    raise SystemExit(print(error.value))

def describe(index):
    try:
        gpu = n.nvmlDeviceGetHandleByIndex(index)
    except n.NVMLError as error:
        return error.value
    migs = []
    for slot in range(n.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        try:
            mig = n.nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot)
        except (n.NVMLError_NotFound, n.NVMLError_InvalidArgument):
            continue
        ids = n.nvmlDeviceGetGpuInstanceId(mig), n.nvmlDeviceGetComputeInstanceId(mig)
        migs.append([n.nvmlDeviceGetUUID(mig), *ids])
    return {
        "uuid": n.nvmlDeviceGetUUID(gpu),
        "name": n.nvmlDeviceGetName(gpu),
        "minor": n.nvmlDeviceGetMinorNumber(gpu),
        "bus": n.nvmlDeviceGetPciInfo(gpu).busId,
        "capability": n.nvmlDeviceGetCudaComputeCapability(gpu),
        "mig_mode": n.nvmlDeviceGetMigMode(gpu)[0],
        "migs": migs,
    }

versions = n.nvmlSystemGetDriverVersion(), n.nvmlSystemGetCudaDriverVersion_v2()
gpus = [describe(index) for index in range(n.nvmlDeviceGetCount())]
print(json.dumps({"versions": versions, "gpus": gpus}))
n.nvmlShutdown()
"""


def ask_nvml():
    """The inventory by the real pynvml, or the error code of its initialisation."""
    return json.loads(sh(sys.executable, "-c", INVENTORY))


def follow(link, root):
    while link.is_symlink():
        target = os.readlink(link)
        link = Path(root + target) if target.startswith("/") else link.parent / target
    return link


def fields(path):
    lines = Path(path).read_text().splitlines()
    return {key: value.strip() for key, value in (line.split(":", 1) for line in lines)}


@pytest.mark.labs(*CONFINED, "vm-v2")
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_container_opens_only_what_its_spec_allows(host, containers, runtime):
    gpu = host.gpus[0]
    report = containers.report(via="none", runtime=runtime)
    assert (report["nodes"], report["allowed"], report.cuda_version) == ({}, [], None)

    report = containers.report(via="none", runtime=runtime, devices=[gpu.node])
    assert report["allowed"] == [f"nvidia{gpu.minor}"]
    assert report.present_minors == report.allowed_minors == {gpu.minor}


@pytest.mark.labs(*CONFINED)
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_running_container_can_be_handled(host, containers, runtime):
    container = containers.start(via="none", runtime=runtime, env={"WORD": "hello"})
    assert container.exec("sh", "-c", "echo $WORD; exit 3").stdout == "hello\n"
    cgroup = container.cgroup
    assert str(container.pid) in (cgroup / "cgroup.procs").read_text().split()
    container.pause()
    assert container.state()["status"] == "paused"
    host.reset()
    wait_for(lambda: not cgroup.exists(), "the cgroup to go")


def test_a_privileged_container_opens_everything(containers):
    report = containers.report(via="none", privileged=True)
    assert report.present_minors == set(range(8))
    assert {"unrelated", "nvidiactl", "nvidia79", "nvidia-cap1"} <= set(report["allowed"])


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_container_options(host, containers, runtime):
    def output(script, **options):
        result = containers.run("sh", "-c", script, via="none", runtime=runtime, **options)
        return (result.stdout + result.stderr).strip()

    assert output("id -u; id -g", user=(1000, 44)).split() == ["1000", "44"]
    assert "Read-only" in output("touch /new", read_only=True)
    assert output("touch /new && cat /proc/self/uid_map", userns=True).split()[1] == "100000"
    (host.scratch / "note").write_text("bound")
    assert output("cat /note", mounts=[spec.bind(host.scratch / "note", "/note")]) == "bound"
    node = host.gpus[0].node
    report = containers.report(via="none", runtime=runtime, userns=True, devices=[node])
    assert report.allowed_minors == {host.gpus[0].minor}


@one_lab
@pytest.mark.parametrize("stage", ["prestart", "createRuntime"])
def test_a_hook_is_run_with_the_state(host, containers, stage):
    hook = host.scratch / "hook"
    hook.write_text(f'#!/bin/sh\ncat >"{host.scratch}/$1"\n')
    hook.chmod(0o755)
    container = containers.make(program=hook, stage=stage)
    assert container.run("true").returncode == 0
    assert json.loads((host.scratch / "prestart").read_text())["id"] == container.id


@one_lab
@pytest.mark.parametrize("runtime", ["runc-rc93", "crun"])
def test_a_shim_finds_the_chosen_runtime_as_runc(host, containers, runtime):
    shim = host.scratch / "shim"
    shim.write_text('#!/bin/sh\nexec runc "$@"\n')
    shim.chmod(0o755)
    container = containers.start(via="shim", program=shim, runtime=runtime)
    assert container.report()["allowed"] == []
    sign = {"runc-rc93": "rc93", "crun": "crun version"}[runtime]
    assert sign in container.runtime("--version").stdout


@one_lab
@pytest.mark.parts("image-400")
def test_the_image_has_a_real_loader_cache(containers):
    listing = containers.run("ldconfig", "-p", via="none", image="image-400").stdout
    assert listing.count("=> /lib/x86_64-linux-gnu/libfiller") == 400
    for name, status in ("libfiller0399.so.1", 0), ("libfiller0400.so.1", 1):
        result = containers.run("probe", "dlopen", name, via="none", image="image-400")
        assert result.returncode == status


@one_lab
@pytest.mark.parts("driver-535")
@pytest.mark.parametrize(("branch", "cuda"), [("535", 12020), ("550", 12040)])
def test_the_probe_asks_the_real_libcuda(host, containers, branch, cuda):
    library = host.install(branch).find("libcuda.so")
    report = containers.report(via="none", mounts=[spec.bind(library, "/usr/lib/libcuda.so.1")])
    assert report.cuda_version == host.driver.cuda_version == cuda
    assert report["cuda"]["file"] == "/usr/lib/libcuda.so.1"


@pytest.mark.labs("v1")
def test_the_watch_counts_denials_and_wrongful_opens(host, containers):
    granted, other = host.gpus[:2]
    container = containers.watch(granted.minor, other.minor, via="none", devices=[granted.node])
    assert container.counts()[1:] == (0, 0)
    (container.cgroup / "devices.deny").write_text(f"c 195:{granted.minor} rwm")
    assert container.counts().denials > 0
    (container.cgroup / "devices.allow").write_text(f"c 195:{other.minor} rwm")
    assert container.counts().wrongful > 0


@pytest.mark.labs("v1-systemd", "vm-v1")
def test_the_watch_catches_the_moment_when_systemd_resets_the_rules(host, containers):
    granted, other = host.gpus[:2]
    Path("/dev/char").mkdir()
    Path(f"/dev/char/195:{granted.minor}").symlink_to(granted.node)
    container = containers.watch(granted.minor, other.minor, via="none", devices=[granted.node])

    def reload_is_noticed():
        sh("systemctl", "daemon-reload")
        return container.counts().denials

    wait_for(reload_is_noticed, "a denial")
    assert container.report().allowed_minors == {granted.minor}


@one_lab
@pytest.mark.parametrize("count", [1, 8, 80])
def test_nvml_procfs_and_the_nodes_agree(host, count):
    host.set_gpus(count)
    answer = ask_nvml()
    assert answer["versions"] == [host.version, 12040]
    directories = sorted(Path("/proc/driver/nvidia/gpus").iterdir())
    assert len(directories) == len(list(Path("/dev").glob("nvidia[0-9]*"))) == count
    for index, (gpu, directory) in enumerate(zip(answer["gpus"], directories, strict=True)):
        shown = fields(directory / "information")
        assert (gpu["uuid"], gpu["name"]) == (shown["GPU UUID"], shown["Model"])
        assert gpu["bus"] == f"0000{directory.name.upper()}"
        assert gpu["minor"] == int(shown["Device Minor"]) != index
        assert os.stat(f"/dev/nvidia{gpu['minor']}").st_rdev == os.makedev(195, gpu["minor"])
    uvm = os.major(os.stat("/dev/nvidia-uvm").st_rdev)
    assert f"\n{uvm} nvidia-uvm\n" in Path("/proc/devices").read_text().split("Block")[0]


@one_lab
def test_a_partition_shows_in_nvml_and_procfs(host):
    [old] = host.partition(1, 1)
    migs = host.partition(1, [(1, 0), (2, 3)])
    gpu = ask_nvml()["gpus"][1]
    assert (gpu["mig_mode"], gpu["migs"]) == (1, [[migs[0].uuid, 1, 0], [migs[1].uuid, 2, 3]])
    assert old.uuid != migs[0].uuid
    tree = Path(f"/proc/driver/nvidia/capabilities/gpu{gpu['minor']}/mig")
    assert sorted(os.listdir(tree)) == ["gi1", "gi2"]
    table = Path("/proc/driver/nvidia-caps/mig-minors").read_text().splitlines()
    for name, minor in zip(("gi2/access", "gi2/ci3/access"), migs[1].caps, strict=True):
        assert fields(tree / name)["DeviceFileMinor"] == str(minor)
        assert f"gpu{gpu['minor']}/{name} {minor}" in table
        assert os.minor(os.stat(f"/dev/nvidia-caps/nvidia-cap{minor}").st_rdev) == minor
    host.partition(1, None)
    assert not tree.exists()


@one_lab
def test_nvml_follows_the_module(host):
    before = os.stat("/sys/module/nvidia").st_ino
    host.load("560.35.03")
    assert os.stat("/sys/module/nvidia").st_ino != before
    assert ask_nvml() == nvml.VERSION_MISMATCH
    host.load(initstate="coming")
    assert ask_nvml() == nvml.NOT_LOADED
    host.unload()
    assert ask_nvml() == nvml.NOT_LOADED
    assert "nvidia" not in Path("/proc/devices").read_text()
    assert [init.initstate for init in host.nvml.inits] == ["live", "coming", "absent"]


@one_lab
def test_nvml_fails_as_told(host):
    host.nvml.fail(nvml.TIMEOUT, times=2)
    host.nvml.fail(nvml.UNKNOWN, times=1)
    host.nvml.fail(probability=0)
    host.lose(2)
    assert [ask_nvml() for _ in range(3)] == [nvml.TIMEOUT, nvml.TIMEOUT, nvml.UNKNOWN]
    lost = [gpu == nvml.GPU_IS_LOST for gpu in ask_nvml()["gpus"]]
    assert lost == [index == 2 for index in range(8)]
    host.nvml.crash(call="nvmlDeviceGetUUID")
    assert run(sys.executable, "-c", INVENTORY).returncode == -signal.SIGSEGV


@one_lab
@pytest.mark.parametrize("fault", ["hang", "crawl"])
def test_a_stuck_nvml_ends_when_healed_or_reset(host, fault):
    host.nvml.hang() if fault == "hang" else host.nvml.crawl(3600)
    with subprocess.Popen([sys.executable, "-c", INVENTORY]) as child:
        wait_for(lambda: host.nvml.inits, "the call to start")
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(0.3)
        host.nvml.heal() if fault == "hang" else host.reset()
    assert child.returncode == (0 if fault == "hang" else -signal.SIGKILL)


@one_lab
def test_the_real_nvml_can_be_kept(host):
    host.install(real_nvml=True)
    host.unload()
    assert ask_nvml() == nvml.NOT_LOADED
    assert host.nvml.inits == []


@one_lab
@pytest.mark.parts("driver-550-graphics", "driver-550-compat32")
@pytest.mark.parametrize("root", ["/", "/opt/driver", "/run/nvidia/driver"])
@pytest.mark.parametrize("layout", ["debian", "runfile", "rhel"])
def test_a_driver_is_installed_and_removed(host, layout, root):
    def in_cache():
        return sh("/sbin/ldconfig", "-p", "-C", Path(root, "etc/ld.so.cache"))

    driver = host.install(layout=layout, root=root, extras=["graphics", "compat32"])
    for entry in ("libcuda.so.1 (libc6,x86-64)", "libcuda.so.1 (libc6)", "libEGL_nvidia.so.0 "):
        assert entry in in_cache()
    assert [link for link in driver.links if not follow(link, root).is_file()] == []
    assert Path(root, "usr/bin/nvidia-smi").is_symlink() == (layout == "debian")
    assert Path(root, "lib/firmware/nvidia", host.version, "gsp_ga10x.bin").is_file()
    host.uninstall(root)
    assert "libcuda.so" not in in_cache()
    assert not any(map(os.path.lexists, driver.files + driver.links))


@one_lab
def test_a_reset_undoes_a_test(host):
    library = host.driver.find("libcuda.so")
    size = library.stat().st_size
    store = Path("/var/lib/gpuhook")
    store.mkdir()
    os.link(library, store / "link")
    os.truncate(store / "link", 0)
    config = host.write_config("")
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(address := host.make_socket("persistenced")))
    host.install(root="/run/nvidia/driver")
    host.reset()
    assert library.stat().st_size == size
    assert not any(map(os.path.exists, (store, config, address, "/run/nvidia")))


@one_lab
def test_a_part_must_be_asked_for(monkeypatch):
    monkeypatch.setenv(parts.DECLARED_VARIABLE, "image")
    with pytest.raises(LabError, match=r'parts\("runc"\)'):
        parts.path("runc")


@pytest.mark.labs("vm-v2")
@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_the_guest_has_the_controllers_that_an_update_needs(containers, runtime):
    container = containers.start(via="none", runtime=runtime)
    container.update("--memory", "67108864")
    container.update(resources={"cpu": {"cpus": "1"}})
    assert (container.cgroup / "memory.max").read_text() == "67108864\n"
    assert (container.cgroup / "cpuset.cpus.effective").read_text() == "1\n"


@pytest.mark.labs("vm-v2")
@pytest.mark.parts("kernel-module")
def test_the_kernel_module_is_held_by_open_nodes_and_by_dependents(host, containers):
    module = Path("/sys/module/nvidia")
    host.use_kernel_module()
    host.load(dependents=["nvidia_uvm", "nvidia_modeset", "nvidia_drm"])
    assert (module / "version").read_text() == f"{host.version}\n"
    assert sorted(os.listdir(module / "holders")) == ["nvidia_modeset", "nvidia_uvm"]
    assert os.listdir("/sys/module/nvidia_modeset/holders") == ["nvidia_drm"]
    host.partition(0, 1)
    assert len(ask_nvml()["gpus"][0]["migs"]) == 1
    access = f"/proc/driver/nvidia/capabilities/gpu{host.gpus[0].minor}/mig/gi7/access"
    assert "DeviceFileMinor" in containers.run("cat", access, via="none").stdout

    host.load("535.1.2", dependents=[])
    assert "195 nvidia-frontend" in Path("/proc/devices").read_text()
    with open(host.gpus[0].node):
        assert (module / "refcnt").read_text() == "2\n"
        assert run("rmmod", "nvidia").returncode != 0
    sh("rmmod", "nvidia")
    assert not module.exists() and not Path("/proc/driver/nvidia").exists()


@pytest.mark.labs("vm-v2")
@pytest.mark.parts("kernel-module")
def test_the_kernel_module_can_be_slow_and_sends_uevents(host):
    def await_event(action):
        while not uevents.recv(4096).startswith(action + b"@/module/nvidia\0"):
            pass

    host.use_kernel_module()
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_KOBJECT_UEVENT) as uevents:
        uevents.bind((0, 1))
        uevents.settimeout(DEADLINE)
        host.load(dependents=[], init_seconds=3600, exit_seconds=3600)
        assert host.initstate == "coming"
        host.end_delay()
        await_event(b"add")
        assert host.initstate == "live"
        host.unload(wait=False)
        assert host.initstate == "going"
        host.end_delay()
        await_event(b"remove")


@pytest.mark.labs("vm-v2")
@pytest.mark.parametrize("init", ["plain", "systemd"])
def test_confining_works_with_cgroup_v2_alone_and_files_on_another_filesystem(
    host, containers, init
):
    container = containers.make(via="none", systemd=False, args=["probe", "report"])
    container.spec["root"]["path"] = str(host.scratch / "rootfs")
    sh("cp", "-a", container.rootfs, host.scratch)
    command = [*container.command, "run", "--bundle", container.write_spec(), container.id]
    env = {**container.env, "LAB_PATHS": f"{host.scratch}:{os.environ['LAB_PATHS']}"}
    script = ["sh", "-c", 'touch "$0" && exec "$@"', host.scratch / "written"]
    output = sh(SOURCES / "confine.sh", "v2", init, *script, *command, env=env)
    assert json.loads(output)["allowed"] == []
    assert not (host.scratch / "written").exists()
    assert list(Path("/sys/fs/cgroup").rglob("confine-*")) == []


MACHINES_OWN = (
    "/usr/sbin/dockerd",
    "/usr/sbin/runc",
    "/usr/bin/crun",
    "/usr/bin/conmon",
    "/usr/bin/nvidia-ctk",
    "/usr/local/bin/k3s",
    "/usr/local/bin/containerd-shim-runc-v2",
    "/usr/libexec/crio/crun",
    "/usr/lib/gpuhook/bin/gpuhook",
    "/usr/lib/x86_64-linux-gnu/nvidia/tesla-470/libcuda.so.470.1",
    "/usr/lib/systemd/system/podman.socket",
    "/usr/share/containers/oci/hooks.d/oci-nvidia-hook.json",
    "/usr/share/vulkan/icd.d/nvidia_icd.json",
    "/etc/systemd/system/docker.service.d/override.conf",
    "/etc/udev/rules.d/99-gpuhook.rules",
    "/etc/docker/daemon.json",
    "/etc/containerd/config.toml",
    "/etc/crio/crio.conf",
    "/etc/cdi/nvidia.yaml",
    "/etc/nvidia-container-runtime/config.toml",
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/var/lib/gpuhook/install.json",
)


@pytest.mark.labs("vm-v2")
def test_a_lab_hides_what_the_machine_has_and_leaves_it_there(host):
    """The guest stands for the machine."""
    checkout = Path("/opt/gpuhook/checkout")
    spared = ["/usr/bin/truncate-runc", f"{checkout}/Makefile"]
    for path in map(Path, (*MACHINES_OWN, *spared)):
        new = [one for one in (path, *path.parents) if not os.path.lexists(one)]
        host.cleanups.callback(system.remove, *new[-1:] or [path])
        write(path, "the machine's")
    status = Path("/var/lib/dpkg/status")
    host.cleanups.callback(write, status, packages := status.read_bytes())
    write(status, b"Package: gpuhook\nStatus: install ok installed\n\n" + packages)

    script = f'grep -xE "Package: (gpuhook|dpkg)" {status}; ls -dU "$@" || true'
    command = ["sh", "-c", script, "sh", *MACHINES_OWN, host.driver.find("libcuda.so"), *spared]
    env = {"PATH": SYSTEM_PATH, "LAB_PATHS": str(checkout)}
    seen = sh(SOURCES / "confine.sh", "v2", "plain", *command, env=env)
    assert seen.splitlines() == ["Package: dpkg", *spared]
    assert {Path(path).read_text() for path in MACHINES_OWN} == {"the machine's"}


@pytest.mark.labs(*CONFINED, "vm-v2")
def test_no_engine_or_runtime_is_on_the_path(host):
    names = ("docker", "dockerd", "containerd", "podman", "crio", "k3s", "runc", "crun", "gpuhook")
    assert [path for name in names if (path := shutil.which(name, path=SYSTEM_PATH))] == []
