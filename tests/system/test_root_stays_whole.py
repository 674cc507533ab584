"""The driver is whole inside a container, and the root keeps what it had."""

import json
import os
from pathlib import Path

import pytest

from tests.lab import libnvidia_container, parts, system
from tests.lab.base import checked, run, sh, write
from tests.lab.containers import Containers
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
    output,
    put,
    refusal,
    warnings,
    ways,
)
from tests.system.test_features_images import (
    COMPAT,
    CUDA,
    SMI_WORKS,
    add_compat,
    add_libcuda,
    ldconfig,
    use_driver,
)

pytestmark = [pytest.mark.labs("v2"), pytest.mark.parts("driver-535", "driver-550-graphics")]
ICD = "vulkan/icd.d/nvidia_icd.json"
PROFILE = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"


def on_the_root_of(first, second):
    second.spec["root"]["path"] = str(first.rootfs)
    return second


@every_way
def test_the_library_directory_is_whole_by_itself_and_from_outside(host, gpu):
    host.install(extras=["graphics"])
    container = gpu.start(env=EVERY_CAPABILITY)
    loader = f"/lib64/ld-linux-x86-64.so.2 --inhibit-cache --library-path {LIB} --list"
    listed = output(container, f"{loader} {LIB}/libEGL_nvidia.so.0")
    assert f"=> {LIB}/libnvidia-glsi.so.{host.version}" in listed
    root = Path(f"/proc/{container.pid}/root")
    chain = [os.readlink(f"{root}{LIB}/libcuda.{ending}") for ending in ("so", "so.1")]
    assert chain == ["libcuda.so.1", f"libcuda.so.{host.version}"]
    links = [path for path in container.upper.rglob("*") if path.is_symlink()]
    assert len(links) > 30
    assert [path for path in links if not (root / path.relative_to(container.upper)).exists()] == []
    libcuda = host.driver.find("libcuda.so.5")
    assert os.path.getsize(f"{root}{LIB}/libcuda.so.1") == libcuda.stat().st_size


@every_way
def test_nvidias_toolkit_can_start_the_root_afterwards(host, gpu):
    host.install(extras=["graphics"])
    container = gpu.start(env=EVERY_CAPABILITY)
    container.delete()
    assert libnvidia_container.refusals(container.rootfs, host.driver) == []

    plain = on_the_root_of(container, Containers(host).make()).start()
    assert "No such file" in plain.report()["cuda"]["error"]
    assert plain.exec("nvidia-smi").returncode == 127
    put(container, "/opt/nvidia-smi", "#!/bin/sh\necho own\n", 0o755)
    assert output(plain, "PATH=/usr/bin:/opt nvidia-smi") == "own\n"
    plain.delete()
    system.remove(inside(container, DRIVER_DIR))
    assert "nvidia-smi" in libnvidia_container.refusals(container.rootfs, host.driver)


def test_what_lies_beneath_the_driver_is_quiet_under_ldconfig(host, containers):
    container = containers.start(gpus="0")
    container.delete()
    assert checked(run("/sbin/ldconfig", "-r", container.rootfs)).stderr == ""
    assert "libcuda" not in sh("/sbin/ldconfig", "-r", container.rootfs, "-p")


@every_way
@pytest.mark.parametrize("was_started", [False, True])
def test_a_file_volume_wins(host, gpu, was_started):
    host.install(extras=["graphics"])
    file = write(host.scratch / "theirs", "#!/bin/sh\necho theirs\n", 0o755)
    places = ["/usr/bin/nvidia-smi", f"/etc/{ICD}", "/etc/OpenCL/vendors/nvidia.icd"]
    container = gpu.make(env=EVERY_CAPABILITY, mounts=[bind(file, place) for place in places])
    if was_started:
        on_the_root_of(container, gpu.make(env=EVERY_CAPABILITY)).start().delete()
    assert container.start().report().cuda_version == host.driver.cuda_version
    assert output(container, "; ".join(places)).split() == ["theirs"] * 3
    assert output(container, f"{DRIVER_DIR}/bin/{SMI_WORKS}; echo ours") == "ours\n"


def manifests_in(container, pattern):
    """What each file that has something in it says."""
    script = f"for f in /etc/{pattern} /usr/share/{pattern}; do test ! -s $f || tr -d '\\n' <$f"
    return [line for line in output(container, f"{script}; echo; done").split("\n") if line]


@every_way
def test_an_images_own_manifests_neither_hide_ours_nor_double_it(host, gpu):
    host.install(extras=["graphics"])
    container = gpu.make(env=EVERY_CAPABILITY)
    own = [
        put(container, "/usr/share/vulkan/icd.d/nvidia_icd.x86_64.json", "old"),
        put(container, "/etc/glvnd/egl_vendor.d/50_nvidia.json", "old"),
        put(container, "/usr/share/glvnd/egl_vendor.d/10_nvidia.json", "old"),
    ]
    link(container, f"/etc/{ICD}", "/usr/share/vulkan/icd.d/nvidia_icd.x86_64.json")
    put(container, "/usr/share/vulkan/icd.d/lvp_icd.json", "mesa")
    for _ in range(2):
        mesa, vulkan = manifests_in(container.start(), "vulkan/icd.d/*")
        [egl] = manifests_in(container, "glvnd/egl_vendor.d/*")
        assert (mesa, "libGLX_nvidia" in vulkan, "libEGL_nvidia" in egl) == ("mesa", True, True)
        container.delete()
    assert [path.read_text() for path in own] == ["old"] * 3


@both_ways
def test_a_manifest_is_wherever_a_loader_or_a_variable_looks(host, gpu):
    host.install(extras=["graphics"])
    container = gpu.make(env={**EVERY_CAPABILITY, "VK_DRIVER_FILES": f"/etc/{ICD}"})
    unread = [
        "/usr/local/share/glvnd/egl_vendor.d/10_nvidia.json",
        "/usr/share/OpenCL/vendors/nvidia.icd",
    ]
    for path in (f"/usr/share/{ICD}", *unread):
        put(container, path, "old")
    ours = [
        f"/etc/{ICD}",
        f"/usr/share/{ICD}",
        unread[0].replace("/local", ""),
        "/etc/OpenCL/vendors/nvidia.icd",
    ]
    output(container, "; ".join(f"grep -q 'lib.*nvidia' {path}" for path in ours))


@both_ways
def test_a_manifest_on_a_volume_is_not_doubled(host, gpu):
    host.install(extras=["graphics"])
    file = write(host.scratch / "theirs", "theirs")
    container = gpu.make(env=EVERY_CAPABILITY, mounts=[bind(file, f"/usr/share/{ICD}")])
    on_the_root_of(container, gpu.make(env=EVERY_CAPABILITY)).start().delete()
    assert manifests_in(container.start(), "vulkan/icd.d/*") == ["theirs"]


@every_way
@pytest.mark.parametrize("directory", [LIB, "/opt/driver"])
def test_an_images_own_libcuda_loads_again_without_a_gpu(host, gpu, directory):
    container = gpu.make()
    add_libcuda(container, directory, "535")
    put(container, "/etc/ld.so.conf.d/own.conf", f"{directory}\n")
    ldconfig(container)
    link(container, f"{LIB}/libnvidia-ml.so.1", "/mnt/later/libnvidia-ml.so.1")
    link(container, "/usr/bin/nvidia-smi", "/bin/true")
    owned = [f"{directory}/libcuda.so.1", f"{LIB}/libnvidia-ml.so.1", "/usr/bin/nvidia-smi"]
    before = [os.readlink(inside(container, path)) for path in owned]
    for _ in range(2):
        assert container.start().report().cuda_version == CUDA["550"]
        output(container, f"{SMI_WORKS}; test -s {LIB}/libnvidia-ml.so.1")
        container.delete()
    assert [os.readlink(inside(container, path)) for path in owned] == before
    assert on_the_root_of(container, Containers(host).make()).report().cuda_version == CUDA["535"]


@every_way
def test_containers_on_one_root_keep_their_own_egl_profiles(host, gpu):
    first = gpu.start(gpus="0", env=EVERY_CAPABILITY)
    second = on_the_root_of(first, gpu.make(gpus="5", env=EVERY_CAPABILITY)).start()
    for container, index in (first, 0), (second, 5):
        assert f"{1 << host.gpus[index].minor:#x}]" in output(container, f"cat {PROFILE}")
    assert json.loads(inside(first, PROFILE).read_text()) == {}


@every_way
@pytest.mark.parametrize(
    ("hidden", "library_path", "is_found"),
    [(LIB, "", True), ("/usr/lib", "", False), ("/usr/lib", "/dev/.gpuhook/driver/lib", True)],
)
def test_volumes_that_hide_etc_and_the_libraries(host, gpu, hidden, library_path, is_found):
    container = gpu.make(env={"LD_LIBRARY_PATH": library_path})
    for place in ("/etc", hidden):
        copy = host.scratch / Path(place).name
        sh("cp", "--archive", inside(container, place), copy)
        container.spec["mounts"].append(bind(copy, place))
    if is_found:
        assert container.report().cuda_version == host.driver.cuda_version
    else:
        assert "programs could not find libcuda.so.1" in refusal(container)


@every_way
def test_a_daemons_socket_is_not_read_only(host, gpu):
    host.make_socket("persistenced")
    line = output(gpu.make(), "grep persistenced/socket /proc/self/mountinfo")
    assert line.split()[5].startswith("rw,nosuid,nodev,noexec")


@both_ways
def test_the_paths_that_are_written_down_have_no_link_in_them(host, gpu):
    use_driver(host, "535")
    container = gpu.make()
    add_compat(container, "550")
    assert container.start().report()["cuda"]["path"] == f"{COMPAT}/libcuda.so.1"
    assert output(container, "head -1 /etc/ld.so.conf.d/00-gpuhook.conf") == f"{COMPAT}\n"


@both_ways
def test_a_search_path_is_taken_whole_or_refused(host, gpu):
    def path(length):
        return ":".join([*(f"/none/{number}" for number in range(length - 1)), "/opt/driver"])

    container = gpu.make(env={"LD_LIBRARY_PATH": path(300)})
    add_libcuda(container, "/opt/driver", "535")
    assert container.report().cuda_version == CUDA["550"]
    for variable in ("PATH", "LD_LIBRARY_PATH"):
        assert f"{variable} has over 1024" in refusal(gpu.make(env={variable: path(1025)}))
    assert gpu.make(gpus=None, env={"LD_LIBRARY_PATH": path(1025)}).run("true").returncode == 0
    container = gpu.make()
    put(container, "/etc/ld.so.conf.d/many.conf", path(1025).replace(":", "\n"))
    assert "ld.so.conf lists over 1024" in refusal(container)


@ways("shim")
@pytest.mark.parametrize("detour", [DRIVER_DIR, f"{DRIVER_DIR}/lib/.."])
def test_no_link_that_we_change_leads_a_mount_into_a_volume(host, gpu, detour):
    host.make_socket("persistenced")
    (volume := host.scratch / "volume").mkdir()
    container = gpu.make(mounts=[bind(volume, "/data", "rshared")])
    container.spec["linux"]["rootfsPropagation"] = "rshared"
    for directory in ("/a/b/c/d/e", "/a/data", "/data"):
        inside(container, directory).mkdir(parents=True)
    link(container, detour.removesuffix("/.."), "/a/b/c/d" + "/e" * detour.endswith(".."))
    link(container, "/var/run", f"{detour}/../../../data")
    assert container.report().cuda_version == host.driver.cuda_version
    assert os.listdir(volume) == []


# Hosts.


@every_way
@pytest.mark.parametrize("root", ["/", "/opt/kubernetes/bin/nvidia"])
def test_a_driver_laid_out_as_on_gke(host, gpu, root):
    installed = host.install(layout="rhel", root="/opt/source", extras=["graphics"])
    host.uninstall()
    top = Path("/usr/local/nvidia" if root == "/" else root)
    host.cleanups.callback(system.remove, top)
    (top / "vulkan/icd.d").mkdir(parents=True)
    for name in ("lib64", "bin"):
        sh("cp", "--archive", "--link", f"/opt/source/usr/{name}", top)
    sh("cp", installed.find("nvidia_icd"), top / ICD)
    if root != "/":
        host.write_config(f'nvidia-container-cli.root = "{root}"')
    container = gpu.start(env=EVERY_CAPABILITY)
    assert container.report().cuda_version == installed.cuda_version
    output(container, f"{SMI_WORKS}; grep libGLX_nvidia /etc/{ICD}")


@every_way
@pytest.mark.parts("patchelf")
def test_nixos_programs_run_with_the_images_loader(host, gpu):
    program = Path("/usr/lib/nvidia/current/nvidia-smi")
    write(program, program.read_bytes(), 0o755)
    loader = "/nix/store/0123456789abcdef-glibc-2.40/lib/ld-linux-x86-64.so.2"
    sh(parts.path("patchelf") / "bin/patchelf", "--set-interpreter", loader, program)
    output(gpu.make(), SMI_WORKS)
    assert warnings() == []
