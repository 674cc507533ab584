"""Images of every layout and in every state. In each, the right libcuda is the one that loads."""

import os
import shutil

import pytest

from tests.fuzz.samples import compat_note, library
from tests.lab import parts, system
from tests.lab.base import SYSTEM_PATH, sh, write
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
    loaded,
    make_read_only,
    output,
    put,
    warnings,
    ways,
)

pytestmark = [pytest.mark.labs("v2"), pytest.mark.parts("driver-535")]

CUDA = {"535": 12020, "550": 12040}
COMPAT = "/usr/local/cuda-12/compat"
GEFORCE = {"name": "NVIDIA GeForce RTX 4090", "brand": 5}
SMI_WORKS = "nvidia-smi --help | grep -q 'NVIDIA System Management Interface'"


def ldconfig(container, *options):
    sh("/sbin/ldconfig", "-r", container.rootfs, *options)


def add_libcuda(container, directory, branch):
    [source] = (parts.path(f"driver-{branch}") / "root").rglob(f"libcuda.so.{branch}*")
    put(container, f"{directory}/{source.name}", source.read_bytes())
    link(container, f"{directory}/libcuda.so.1", source.name)
    link(container, f"{directory}/libcuda.so", "libcuda.so.1")
    return inside(container, f"{directory}/{source.name}")


def add_compat(container, branch):
    """As in CUDA's images, behind a chain of absolute links."""
    link(container, "/usr/local/cuda", "/etc/alternatives/cuda")
    link(container, "/etc/alternatives/cuda", "/usr/local/cuda-12")
    return add_libcuda(container, COMPAT, branch)


def add_library(container, directory, name="libown.so.1"):
    """One that really loads: glibc's libutil, under another soname."""
    template = inside(container, f"{LIB}/libutil.so.1").read_bytes()
    put(container, f"{directory}/{name}", template.replace(b"libutil.so.1", name.encode() + b"\0"))


def use_driver(host, branch):
    host.install(branch)
    host.load(branch)


def assert_works(container, host):
    report = container.start().report()
    assert report.cuda_version == host.driver.cuda_version
    assert report.present_minors == report.allowed_minors == {host.gpus[0].minor}
    output(container, SMI_WORKS)


def as_rhel(container):
    system.remove(inside(container, "/usr/lib64"))
    shutil.move(inside(container, LIB), inside(container, "/usr/lib64"))
    put(container, "/etc/ld.so.conf.d/rhel.conf", "/usr/lib64\n")
    ldconfig(container)
    return "/usr/lib64"


def as_unmerged_ubuntu(container):
    inside(container, "/lib").unlink()
    shutil.move(inside(container, LIB), inside(container, LIB.removeprefix("/usr")))
    ldconfig(container)
    return LIB


def without_etc(container):
    system.remove(inside(container, "/etc"))
    return LIB


def as_distroless(container):
    for path in ("/etc/ld.so.cache", "/etc/ld.so.conf", "/etc/ld.so.conf.d", "/usr/sbin", "/var"):
        system.remove(inside(container, path))
    return LIB


@every_way
@pytest.mark.parametrize("shape", [as_rhel, as_unmerged_ubuntu, without_etc, as_distroless])
def test_layouts(host, gpu, shape):
    container = gpu.make(user=(1000, 1000))
    directory = shape(container)
    assert_works(container, host)
    assert loaded(container, f"{directory}/libcuda.so.1").startswith(DRIVER_DIR)
    assert warnings() == []


@every_way
@pytest.mark.parts("image-musl")
def test_musl_starts_and_its_loader_finds_the_driver(gpu):
    container = gpu.make(image="image-musl")
    put(container, "/etc/ld-musl-x86_64.path", "/lib:/opt/lib\n")
    container.start().delete()
    container.start()
    listed = output(container, "cat /etc/ld-musl-x86_64.path").split()
    assert (listed[0], listed[-2:]) == (f"{DRIVER_DIR}/lib", ["/lib", "/opt/lib"])
    assert len(listed) == len({*listed})
    loader = "/lib/ld-musl-x86_64.so.1 --preload libcuda.so.1 --list"
    found = container.exec(*loader.split(), f"{DRIVER_DIR}/lib/libnvidia-ml.so.1").stdout
    assert f"libcuda.so.1 => {DRIVER_DIR}/lib/libcuda.so.1" in found
    assert "this image uses musl" in warnings()[0]


@both_ways
@pytest.mark.parametrize("state", ["old", "compat", "cut short", "empty", "noise"])
def test_states_of_the_cache(host, gpu, state):
    container = gpu.make()
    add_library(container, "/usr/local/lib")
    ldconfig(container, "-c", state if state in ("old", "compat") else "new")
    cache = inside(container, "/etc/ld.so.cache")
    damage = {"cut short": cache.read_bytes()[:100], "empty": b"", "noise": b"\xa5" * 9999}
    if state in damage:
        cache.write_bytes(damage[state])
    assert_works(container, host)
    assert container.report()["cuda"]["path"] == f"{DRIVER_DIR}/lib/libcuda.so.1"
    if state not in damage:
        assert loaded(container, "libown.so.1") == "/usr/local/lib/libown.so.1"


@both_ways
@pytest.mark.parametrize("has_cache", [True, False])
def test_the_same_copy_of_a_library_loads_with_and_without_a_gpu(gpu, has_cache):
    found = []
    for gpus in (None, "0"):
        container = gpu.make(gpus=gpus)
        for directory in ("/usr/local/lib", LIB):
            add_library(container, directory)
        ldconfig(container)
        if not has_cache:
            inside(container, "/etc/ld.so.cache").unlink()
        found.append(loaded(container.start(), "libown.so.1"))
    assert found == [f"{'/usr/local/lib' if has_cache else LIB}/libown.so.1"] * 2


@every_way
def test_an_image_that_counts_on_the_toolkit_to_run_ldconfig(containers, gpu):
    plain, container = containers.make(), gpu.make()
    for one in (plain, container):
        add_library(one, "/opt/own/lib")
        put(one, "/etc/ld.so.conf.d/own.conf", "# Ours\r\n/opt/own/lib/ \r\n")
    assert loaded(plain.start(), "libown.so.1") is None
    for _ in range(2):
        assert loaded(container.start(), "libown.so.1") == "/opt/own/lib/libown.so.1"
        container.delete()


# Roots that cannot be written.


@every_way
@pytest.mark.parametrize("userns", [False, True])
def test_a_root_on_a_read_only_filesystem(host, gpu, userns):
    host.make_socket("persistenced")
    hosts, data = (
        write(host.scratch / "hosts", "ours\n", 0o666),
        write(host.scratch / "data/x", "x"),
    )
    mounts = [bind(hosts, "/etc/hosts"), bind(data.parent, "/usr/src", "ro")]
    container = gpu.make(mounts=mounts, userns=userns)
    inside(container, "/etc/ld.so.cache").unlink()
    put(container, "/etc/hosts", "")
    make_read_only(container)
    assert_works(container, host)
    assert container.report()["cuda"]["path"] == f"{DRIVER_DIR}/lib/libcuda.so.1"
    script = "test -S /var/run/nvidia-persistenced/socket; cat /usr/src/x; echo more >>/etc/hosts"
    assert output(container, script) == "x"
    assert hosts.read_text() == "ours\nmore\n"
    for directory in ("/usr/bin", "/etc", "/var/run", "/usr/src"):
        assert "Read-only" in container.exec("touch", f"{directory}/new").stderr
    assert not [point for point in system.mount_points() if f"{container.rootfs}/" in point]
    assert warnings() == []


@both_ways
@pytest.mark.parametrize("runtime", ["runc-rc93", "crun"])
def test_a_read_only_filesystem_under_other_runtimes(host, gpu, runtime):
    container = gpu.make(runtime=runtime, read_only=True)
    make_read_only(container)
    assert_works(container, host)


@both_ways
def test_a_read_only_filesystem_that_takes_no_overlay(host, gpu):
    """The kernel stacks at most two filesystems."""
    container = gpu.make(mounts=[bind(write(host.scratch / "issue", "ours"), "/etc/issue")])
    (empty := host.scratch / "empty").mkdir()
    system.mount("lab", container.rootfs, "overlay", options=f"lowerdir={container.rootfs}:{empty}")
    assert container.start().report().cuda_version == host.driver.cuda_version
    assert (
        output(container, f"PATH=$PATH:/dev/.gpuhook/driver/bin; {SMI_WORKS}; cat /etc/issue")
        == "ours"
    )
    assert "Read-only file system" in warnings()[0]


# Volumes.


@both_ways
@pytest.mark.parametrize(
    "place", ["/etc", "/etc/ld.so.cache", "/var/run", DRIVER_DIR, "/usr/lib/firmware"]
)
def test_a_volume_is_never_written_to_or_mounted_on(host, gpu, place):
    host.make_socket("persistenced")
    file = write(host.scratch / "volume/file", "theirs")
    source = file if place.endswith(".cache") else file.parent
    container = gpu.make(mounts=[bind(source, place, "rshared")])
    container.spec["linux"]["rootfsPropagation"] = "rshared"
    assert_works(container, host)
    # Only its versioned name finds this one, in the cache or else by a link.
    private = container.exec("probe", "dlopen", f"libnvidia-pkcs11-openssl3.so.{host.version}")
    assert "libcrypto.so.3: cannot open" in private.stdout
    assert (os.listdir(file.parent), file.read_text()) == (["file"], "theirs")
    assert output(container, f"cat {place}{'/file' * source.is_dir()}") == "theirs"
    assert not [point for point in system.mount_points() if point.startswith(str(file.parent))]


@both_ways
def test_links_of_the_image_into_a_volume(host, gpu):
    host.make_socket("persistenced")
    (volume := host.scratch / "volume").mkdir()
    container = gpu.make(mounts=[bind(volume, "/data")])
    inside(container, "/data").mkdir()
    link(container, "/var/run/nvidia-persistenced", "/data/sockets")
    assert_works(container, host)
    container.delete()
    link(container, "/etc", "/data")
    assert_works(container, host)
    assert os.listdir(volume) == []


@both_ways
@pytest.mark.parametrize("dev", ["the host's", "the image's"])
def test_a_dev_that_is_no_tmpfs_of_its_own(host, gpu, dev):
    container = gpu.make()
    mounts = [one for one in container.spec["mounts"] if not one["destination"].startswith("/dev")]
    container.spec["mounts"] = mounts + [bind("/dev", "/dev")] * (dev == "the host's")
    before = sorted(os.listdir("/dev"))
    report = container.start().report()
    assert report.allowed_minors == {host.gpus[0].minor} <= report.present_minors
    assert report.cuda_version == host.driver.cuda_version
    assert sorted(os.listdir("/dev")) == before


@ways("hook")
def test_the_hook_twice(host, gpu):
    container = gpu.make()
    container.spec["hooks"]["createRuntime"] = container.spec["hooks"]["prestart"]
    assert_works(container, host)
    assert container.report()["cuda"]["path"].startswith(DRIVER_DIR)
    assert warnings() == []


# Drivers in the image.


@every_way
@pytest.mark.parametrize("read_only", [False, True])
def test_an_image_with_its_own_older_driver(host, gpu, read_only):
    env = {"LD_LIBRARY_PATH": f"/opt/driver:{LIB}", "PATH": f"/opt/driver:{SYSTEM_PATH}"}
    container = gpu.make(env=env)
    own = [add_libcuda(container, directory, "535") for directory in (LIB, "/opt/driver")]
    for directory in ("/usr/bin", "/opt/driver"):
        own.append(put(container, f"{directory}/nvidia-smi", "#!/bin/sh\necho old\n", 0o755))
    link(container, "/usr/local/bin/nvidia-smi", "/bin/true")
    link(container, f"{LIB}/libnvidia-ml.so.1", "libnvidia-ml.so.535.1")
    ldconfig(container)
    sizes = [path.stat().st_size for path in own]
    if read_only:
        make_read_only(container)
    assert_works(container, host)
    output(container, f"true; PATH={SYSTEM_PATH}; {SMI_WORKS}; /usr/bin/{SMI_WORKS}")
    assert loaded(container, "libnvidia-ml.so.1").endswith(host.version)
    assert [path.lstat().st_size for path in own] == sizes


@every_way
@pytest.mark.parametrize("library_path", ["", LIB])
def test_an_image_with_another_toolkits_empty_files(host, gpu, library_path):
    container = gpu.make(env={"LD_LIBRARY_PATH": library_path})
    for stem, version in (("libcuda", "535.1"), ("libnvidia-ml", host.version)):
        put(container, f"{LIB}/{stem}.so.{version}", "")
        link(container, f"{LIB}/{stem}.so.1", f"{stem}.so.{version}")
    put(container, "/usr/bin/nvidia-smi", "", 0o755)
    assert_works(container, host)
    assert loaded(container, "libnvidia-ml.so.1").endswith(host.version)


@every_way
@pytest.mark.parts("driver-550-graphics")
def test_a_committed_container_has_no_empty_libraries_and_runs_on_another_driver(host, gpu):
    host.install(extras=["graphics"])
    first = gpu.start(env=EVERY_CAPABILITY)
    first.delete()
    files = [path for path in first.upper.rglob("*") if not path.is_symlink() and path.is_file()]
    assert files
    assert all(0 < path.stat().st_size < 100_000 for path in files)

    use_driver(host, "535")
    second, plain = gpu.make(), Containers(host).make()
    for container in (second, plain):
        sh("cp", "--archive", "--remove-destination", f"{first.upper}/.", container.rootfs)
    assert_works(second, host)
    assert ".so.550" not in output(second, "ldconfig -p")
    assert plain.report().cuda_version is None


# CUDA forward compatibility.


@every_way
@pytest.mark.parametrize("library_path", ["", "/usr/local/cuda/compat"])
@pytest.mark.parametrize(
    ("ours", "theirs", "traits", "winner"),
    [("535", "550", {}, "550"), ("550", "535", {}, "550"), ("535", "550", GEFORCE, "535")],
    ids=["newer", "older", "geforce"],
)
def test_compat_wins_only_where_it_is_newer_and_can_work(
    host, gpu, ours, theirs, traits, winner, library_path
):
    host.set_gpus(2, **traits)
    use_driver(host, ours)
    container = gpu.make(env={"LD_LIBRARY_PATH": library_path})
    add_compat(container, theirs)
    put(container, "/etc/ld.so.conf.d/000_cuda.conf", f"{COMPAT}\n")
    ldconfig(container)
    assert container.start().report().cuda_version == CUDA[winner]


@both_ways
def test_compat_is_judged_anew_at_each_start(host, gpu):
    use_driver(host, "535")
    container = gpu.make()
    add_compat(container, "550")
    assert container.start().report().cuda_version == CUDA["550"]
    output(container, "ldconfig")
    assert container.report().cuda_version == CUDA["550"]
    container.delete()
    host.write_config("[features]\ndisable-cuda-compat-lib-hook = true")
    assert container.start().report().cuda_version == CUDA["535"]


@both_ways
def test_compat_outlasts_a_restart_with_our_links_on_the_library_path(host, gpu):
    use_driver(host, "535")
    container = gpu.make(env={"LD_LIBRARY_PATH": LIB})
    add_compat(container, "550")
    assert container.start().report().cuda_version == CUDA["550"]
    container.delete()
    assert container.start().report().cuda_version == CUDA["550"]


@both_ways
@pytest.mark.parametrize("place", ["/usr/local/cuda", "/usr/local/cuda/compat"])
def test_compat_that_a_volume_hides_is_not_used(host, gpu, place):
    use_driver(host, "535")
    volume = host.scratch / "empty"
    volume.mkdir()
    container = gpu.make(mounts=[bind(volume, place)])
    add_compat(container, "550")
    assert container.start().report().cuda_version == CUDA["535"]


@both_ways
def test_a_newer_compat_that_the_user_puts_on_the_path_is_left_alone(host, gpu):
    use_driver(host, "535")
    container = gpu.make(env={"LD_LIBRARY_PATH": "/opt/compat"})
    add_libcuda(container, "/opt/compat", "550")
    assert container.report().cuda_version == CUDA["550"]


@both_ways
@pytest.mark.parametrize(
    ("version", "note", "wins"),
    [
        ("550.999.01", compat_note([535, 550]), True),
        ("550.1.01", compat_note([550]), False),
        ("580.1.01", compat_note([535, 570]), False),
        ("580.1.01", '{"Driver": [550', False),
    ],
    ids=["same branch", "older", "branch not listed", "damaged"],
)
def test_the_compat_librarys_own_note_decides(gpu, version, note, wins):
    container = gpu.make()
    directory = "/usr/local/cuda/compat"
    put(container, f"{directory}/libcuda.so.{version}", library("libcuda.so.1", note=note))
    link(container, f"{directory}/libcuda.so.1", f"libcuda.so.{version}")
    cached = output(container, "ldconfig -p | grep libcuda.so.1").split()[-1]
    assert cached == f"{directory if wins else f'{DRIVER_DIR}/lib'}/libcuda.so.1"
