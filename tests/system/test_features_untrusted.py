"""Images that cannot be trusted, and the rules in docs/security.md. The host is the lab's copy."""

import ctypes
import errno
import json
import os
import struct
import subprocess
import threading
from pathlib import Path

import pytest

from tests.lab import parts, system
from tests.lab.base import SYSTEM_PATH, wait_for, write
from tests.lab.containers import product_program
from tests.lab.host import product_processes
from tests.lab.ways import (
    DRIVER_DIR,
    EVERY_CAPABILITY,
    LIB,
    every_way,
    gpu_fixture,  # noqa: F401
    inside,
    link,
    make_read_only,
    output,
    put,
    refusal,
    ways,
)

pytestmark = pytest.mark.labs("v2")

both_ways = ways(slow_on_old_kernel=False)

SECRET = "/host-only-text"
ENV = {**EVERY_CAPABILITY, "LD_LIBRARY_PATH": "/opt/lib"}
# Every kind of path that is read or written in a root. None lies inside another of its group.
PATHS = {
    "files": f"""
        /etc/ld.so.cache /etc/ld.so.conf /etc/ld.so.conf.d/00-gpuhook.conf
        /etc/ld.so.conf.d/libc.conf /etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf
        {DRIVER_DIR} {LIB}/libcuda.so.1 {LIB}/gbm/nvidia-drm_gbm.so /usr/bin/nvidia-smi
        /usr/local/bin/nvidia-smi /opt/lib/libnvidia-cfg.so.1 /usr/local/lib/libown.so.1
        /usr/local/cuda/compat/libcuda.so.999.1.1 /usr/local/cuda/compat/libcuda.so.1
        /var/run/nvidia-persistenced/socket /usr/lib/ld-musl-x86_64.so.1
    """,
    "parents": f"""
        /etc/ld.so.conf.d /etc/nvidia {LIB}/gbm /usr/lib/firmware/nvidia /usr/local/cuda/compat
        /usr/local/bin /usr/local/lib /opt/lib /var/run/nvidia-persistenced /tmp/nvidia-mps
    """,
    "tops": "/usr/local /usr/lib/firmware /opt /var /tmp",
    "etc": "/etc",
}


class Canary:
    """A directory of the host, which nothing may open, change or mount on."""

    def __init__(self, host):
        self.path = host.scratch / "canary"
        for name in ("file", "ld.so.cache", "00-gpuhook.conf", "libcuda.so.1", "nvidia-smi"):
            write(self.path / name, SECRET)
        libc = ctypes.CDLL(None)
        self._events = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        host.cleanups.callback(os.close, self._events)
        assert libc.inotify_add_watch(self._events, bytes(self.path), 0xFFF) >= 0

    def is_untouched(self):
        try:
            os.read(self._events, 4096)
        except BlockingIOError:
            return not any(str(self.path) in point for point in system.mount_points())
        return False


@pytest.fixture
def canary(host):
    return Canary(host)


def make_huge(path):
    with path.open("wb") as file:
        file.truncate(1 << 36)


TRAPS = {
    "link to a directory": lambda path, out: path.symlink_to(out),
    "link to a file": lambda path, out: path.symlink_to(out / "file"),
    "climbing link": lambda path, out: path.symlink_to(f"{'../' * 20}{out}/new"),
    "link through proc": lambda path, out: path.symlink_to(f"/proc/self/root{out}"),
    "loop": lambda path, _: path.symlink_to(path.name),
    "fifo": lambda path, _: os.mkfifo(path),
    "device": lambda path, _: system.make_node(path, 1, 5),
    "huge file": lambda path, _: make_huge(path),
}


def set_traps(container, paths, trap, canary):
    for path in (inside(container, path) for path in paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        system.remove(path)
        TRAPS[trap](path, canary.path)


def test_the_canary_notices_a_read_and_a_write(canary):
    assert canary.is_untouched()
    (canary.path / "file").read_text()
    assert not canary.is_untouched()
    (canary.path / "new").touch()
    assert not canary.is_untouched()


@both_ways
@pytest.mark.parametrize("trap", TRAPS)
def test_a_trap_at_every_path(host, gpu, canary, trap):
    host.make_socket("persistenced")
    for group, paths in PATHS.items():
        if group == "parents":
            host.make_socket("mps")  # From here on, the shim leaves the work to its hook.
        container = gpu.make(env=ENV)
        set_traps(container, paths.split(), trap, canary)
        if (group, trap) == ("files", "huge file"):
            assert "is over 256 KiB" in refusal(container)
            for path in ("/etc/ld.so.conf", "/etc/ld.so.conf.d/libc.conf"):
                inside(container, path).unlink()
            assert "ld.so.cache is larger than the limit of 4 MiB" in refusal(container)
            inside(container, "/etc/ld.so.cache").unlink()
        if group == "etc":
            # A runtime may well refuse such an /etc itself, once our work is done.
            assert "gpuhook" not in container.run("true").stderr.replace("gpuhook: warning", "")
        else:
            assert container.report().cuda_version == host.driver.cuda_version, group
        assert canary.is_untouched(), group


@ways("cdi")
def test_traps_by_cdi_and_on_a_read_only_filesystem(host, gpu, canary):
    for group in ("files", "parents", "tops"):
        container = gpu.make(env=ENV)
        set_traps(container, PATHS[group].split(), "link to a directory", canary)
        make_read_only(container)
        assert container.report().cuda_version == host.driver.cuda_version
    assert canary.is_untouched()


@both_ways
@pytest.mark.parts("image-musl")
def test_a_trap_at_musls_path_file(gpu, canary):
    path = "/etc/ld-musl-x86_64.path"
    for trap in TRAPS:
        container = gpu.make(image="image-musl")
        set_traps(container, [path], trap, canary)
        if trap == "huge file":
            assert "larger than the limit" in refusal(container)
        else:
            assert output(container, f"cat {path}").endswith("/lib\n/usr/local/lib\n/usr/lib\n")
    assert canary.is_untouched()


@pytest.mark.parts("old-kernel")
def test_openat2_refused_by_a_seccomp_profile(host, containers, canary):
    """Docker's old default profile says EPERM, where an old kernel says ENOSYS."""
    container = containers.make(gpus="0", env=ENV)
    [hook] = container.spec["hooks"]["prestart"]
    hook["args"] = ["old-kernel", str(errno.EPERM), hook["path"], "prestart"]
    hook["path"] = str(parts.path("old-kernel") / "old-kernel")
    set_traps(container, PATHS["parents"].split(), "link to a directory", canary)
    assert container.report().cuda_version == host.driver.cuda_version
    assert canary.is_untouched()


@both_ways
def test_links_swapped_while_we_work(host, gpu, canary):
    host.make_socket("persistenced")
    container = gpu.make(env=ENV)
    places = [
        "/etc",
        "/usr/local/cuda/compat",
        DRIVER_DIR,
        "/var/run/nvidia-persistenced",
        "/opt/lib",
    ]
    pairs = []
    for place in (inside(container, place) for place in places):
        system.remove(place)
        place.mkdir(parents=True)
        Path(f"{place}.link").symlink_to(canary.path)
        pairs.append((bytes(place), bytes(place) + b".link"))
    done, swaps = threading.Event(), []

    def swap():
        renameat2, here, exchange = ctypes.CDLL(None).renameat2, -100, 2
        while not done.wait(0.0001):
            swaps.extend(renameat2(here, one, here, other, exchange) for one, other in pairs)

    swapper = threading.Thread(target=swap)
    swapper.start()
    try:
        results = [container.run("true") for _ in range(10)]
    finally:
        done.set()
        swapper.join()
    assert swaps.count(0) > 100
    assert canary.is_untouched()
    assert not any("internal error" in result.stderr for result in results)
    assert container.report().cuda_version == host.driver.cuda_version


def test_the_worst_cache_and_chains_of_links_take_bounded_memory(host, containers):
    container = containers.make(gpus="0", via="shim", env={"LD_LIBRARY_PATH": "/chain0"})
    count = 170_000
    start = 48 + 24 * count
    header = b"glibc-ld.so.cache1.1" + struct.pack("<7I", count, 300, 2, 0, 0, 0, 0)
    name = b"libcuda.so." + b"0" * 240 + b"1\0"
    entry = struct.pack("<6I", 0x303, start, start, 0, 0, 0)
    put(container, "/etc/ld.so.cache", header + entry * count + name)
    for number in range(39):
        link(container, f"/chain{number}", f"{'/usr/..' * 500}/chain{number + 1}")
    link(container, "/usr/lib/firmware", "/chain0")
    stand_in = write(host.scratch / "bin/runc", "#!/bin/sh\n", 0o755)
    assert containers.run(gpus="0", via="shim").returncode == 0  # The store is stocked.
    command = [product_program("gpuhook-runtime"), "create", "-b", container.write_spec(), "name"]
    limited = ["/usr/bin/prlimit", f"--data={200 << 20}", "--cpu=20", *command]
    subprocess.run(limited, env={"PATH": str(stand_in.parent)}, check=True, timeout=180)
    # That link has left the root to a hook. Without it, the shim merges the cache itself.
    inside(container, "/usr/lib/firmware").unlink()
    subprocess.run(limited, env={"PATH": str(stand_in.parent)}, check=True, timeout=180)
    assert DRIVER_DIR.encode() in inside(container, "/etc/ld.so.cache").read_bytes()


@every_way
def test_a_hard_link_to_a_file_that_we_replace_keeps_its_content(gpu):
    container = gpu.make()
    other = put(container, "/other", SECRET)
    for path in ("/etc/ld.so.cache", "/etc/ld.so.conf.d/00-gpuhook.conf"):
        inside(container, path).unlink(missing_ok=True)
        os.link(other, inside(container, path))
    assert output(container, "cat /other") == SECRET


@every_way
def test_nothing_of_the_image_or_its_environment_is_run(host, gpu):
    """Paths are the host's here, where our programs would find them."""
    mark, planted = host.scratch / "ran", host.scratch / "planted"
    script = f"#!/bin/sh\ntouch {mark}\n"
    for name in ("sitecustomize.py", "encodings/__init__.py", "json.py"):
        write(planted / name, f"open('{mark}', 'w')\n")
    env = {
        **dict.fromkeys(("PYTHONPATH", "PYTHONHOME", "XDG_RUNTIME_DIR"), planted),
        "PATH": f"{planted}:{SYSTEM_PATH}",
        "LD_DEBUG": "libs",
        "LD_DEBUG_OUTPUT": mark,
    }
    container = gpu.make(env=env)
    for path in ("/usr/sbin/ldconfig", "/usr/sbin/ldconfig.real", "/usr/bin/modprobe"):
        put(container, path, script, 0o755)
        write(planted / Path(path).name, script, 0o755)
    host.write_config(
        '[nvidia-container-cli]\nldconfig = "/sbin/ldconfig"\n'
        "[features]\nallow-ldconfig-from-container = true\n"
    )
    container.create()
    assert DRIVER_DIR.encode() in inside(container, "/etc/ld.so.cache").read_bytes()
    assert not list(host.scratch.glob("ran*"))
    assert not list(container.upper.rglob("ran*"))
    hooks = json.loads((container.bundle / "config.json").read_text())["hooks"]
    for hook in (hook for stage in hooks.values() for hook in stage):
        assert hook["env"]
        assert str(planted) not in str(hook["env"])


@every_way
def test_no_mount_comes_from_the_image_and_nothing_of_ours_stays(host, gpu, canary):
    host.write_config('[nvidia-container-runtime.modes.legacy]\ncuda-compat-mode = "mount"')
    container = gpu.make()
    link(container, "/usr/local/cuda/compat/libcuda.so.999.1.1", canary.path / "file")
    link(container, "/usr/local/cuda/compat/libcuda.so.1", "libcuda.so.999.1.1")
    before = system.mount_points()
    container.start()
    assert system.mount_points() == before
    table = Path(f"/proc/{container.pid}/mountinfo").read_text()
    points = [line.split()[4] for line in table.splitlines()]
    assert [one for one in points if not one.startswith(("/proc", "/dev", "/sys"))] == [
        "/",
        DRIVER_DIR,
        *["/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"] * (gpu.via != "hook"),
    ]
    assert sorted(os.listdir(f"/proc/{container.pid}/fd")) == ["0", "1", "2"]
    assert canary.is_untouched()
    wait_for(lambda: not product_processes(), "our processes to end")


@both_ways
def test_no_mount_reaches_the_host_from_a_shared_root(host, gpu):
    """With no store, each file is mounted inside a directory that is bound from the host."""
    host.write_config('[gpuhook]\nstore = "/proc/nowhere"')
    container = gpu.make()
    container.spec["linux"]["rootfsPropagation"] = "rshared"
    before = system.mount_points()
    assert container.start().report().cuda_version == host.driver.cuda_version
    assert system.mount_points() == before


@every_way
def test_the_hosts_files_cannot_be_changed_from_inside(host, gpu):
    container = gpu.make()
    put(container, "/usr/bin/nvidia-smi", "the image's own")
    container.start()
    for path in ("/usr/bin/nvidia-smi", f"{LIB}/libcuda.so.1", f"{DRIVER_DIR}/lib/new"):
        for change in (f"echo >>{path}", f"touch {path}"):
            assert "Read-only" in container.exec("sh", "-c", change).stderr


@both_ways
def test_a_containers_text_stays_text(gpu):
    assert "\x1b" not in refusal(gpu.make(gpus="\x1b[2J\n$(reboot)"))
    for line in Path("/run/gpuhook/events.jsonl").read_text().splitlines():
        assert json.loads(line)["msg"].isprintable()
    assert gpu.run(env={"LD_LIBRARY_PATH": "/\x1b:/" + "a" * 9000 + ":/b" * 9000}).returncode == 0


@both_ways
@pytest.mark.parts("image-musl")
def test_no_file_of_the_kernel_is_read_for_the_image(gpu):
    """Hooks run as root, and before the runtime masks /proc. What this file holds is copied."""
    container = gpu.make(image="image-musl")
    link(container, "/etc/ld-musl-x86_64.path", "/proc/version")
    listed = output(container, "cat /etc/ld-musl-x86_64.path").splitlines()
    assert listed[-3:] == ["/lib", "/usr/local/lib", "/usr/lib"]
