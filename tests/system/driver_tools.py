"""What the tests of the driver's states and commands share."""

import contextlib
import errno
import fcntl
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.lab import parts, system
from tests.lab.base import sh, wait_for, write
from tests.lab.containers import product_program
from tests.lab.host import product_processes

RUN = Path("/run/gpuhook")
STORE = Path("/var/lib/gpuhook/store")
DRIVER_ROOT = "/run/nvidia/driver"
NEXT_VERSION = "570.86.15"
# For a deadline that a test must never reach.
NEVER = 3600

both_ways = pytest.mark.parametrize("via", ["hook", "shim"])


def configure(host, **settings):
    lines = [f"{key.replace('_', '-')} = {json.dumps(value)}\n" for key, value in settings.items()]
    host.write_config("[gpuhook]\n" + "".join(lines))


def events(kind):
    path = RUN / "events.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [event for event in map(json.loads, lines) if event["kind"] == kind]


def messages(kind):
    return "\n".join(event["msg"] for event in events(kind))


def named(name):
    """The pids of the product's processes that `ps` calls so."""
    found = []
    for pid in product_processes():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text() == f"{name}\n":
                found.append(pid)
    return found


def await_quiet():
    wait_for(lambda: not product_processes(), "the product's processes to end")


def assert_gets(report, host, *indices):
    assert report.present_minors == report.allowed_minors == {host.gpus[i].minor for i in indices}


def assert_untouched(container):
    report = container.report()
    assert not report["nodes"]
    assert not report["allowed"]
    assert report.cuda_version is None
    assert not (container.upper / "etc/ld.so.cache").exists()


def refusal(containers, **options):
    result = containers.run(**options)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return events("refusal")[-1]["msg"]


def in_background(host, function):
    pool = ThreadPoolExecutor(1)
    host.cleanups.callback(pool.shutdown, wait=False)
    return pool.submit(function)


def waiting_start(host, containers, **options):
    """The future report of a container that is now waiting for the driver."""
    container = containers.make(**options)
    future = in_background(host, container.report)

    def is_waiting():
        assert not future.done(), future.result()
        return any(event["container"] == container.id for event in events("wait"))

    wait_for(is_waiting, "the start to wait")
    return future


def spawn(host, *command, **options):
    process = subprocess.Popen([str(word) for word in command], **options)
    host.cleanups.callback(process.wait)
    host.cleanups.callback(process.kill)
    return process


def spawn_gpuhook(host, *args):
    return spawn(host, product_program("gpuhook"), *args, stdout=subprocess.PIPE, text=True)


def unable_to_unload(code=errno.ENOENT):
    """`gpuhook`, for a simulated module: beneath it is this machine's own kernel.

    Each unload fails with `code`. By default that is a kernel's answer to one who may unload.
    Needs the part `no-unloading`.
    """
    wrapper = (parts.path("no-unloading") / "no-unloading", code)
    command = ("/usr/bin/setpriv", "--bounding-set=-sys_module", *wrapper)
    return [*map(str, command), str(product_program("gpuhook"))]


def hold(host, node, stubborn=False):
    """A process with `node` open. A stubborn one ignores SIGTERM."""
    script = "trap '' TERM; " * stubborn + f"exec 3<{node}; echo; exec sleep 86400"
    process = spawn(host, "sh", "-ec", script, stdout=subprocess.PIPE)
    with process.stdout:
        assert process.stdout.readline()
    comm = Path(f"/proc/{process.pid}/comm")
    wait_for(lambda: comm.read_text() == "sleep\n", "the holder to settle")
    return process


def use_driver_container(host, branch="550"):
    host.uninstall()
    host.install(branch, root=DRIVER_ROOT)


@contextlib.contextmanager
def closed_gate():
    RUN.mkdir(exist_ok=True)
    with (RUN / "driver-change.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cover(host, directory):
    """An empty tmpfs over a directory of the kernel's, until the reset."""
    system.mount("lab", directory, "tmpfs")
    host.cleanups.callback(system.unmount_beneath, Path(directory))
    return Path(directory)


def pci_devices(host):
    devices = Path("/sys/bus/pci/devices")
    if not os.path.ismount("/sys/bus"):
        cover(host, "/sys/bus")
    devices.mkdir(parents=True, exist_ok=True)
    return devices


def fall_off_the_bus(host, index):
    write(pci_devices(host) / host.gpus[index].bus_id / "config", b"\xff" * 64)


def answer(result, status=0):
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads(result.stdout)


def findings(gpuhook, status=None):
    """By the doctor's check, what is not well, as one text."""
    result = gpuhook("doctor", "--json", "--timeout", "600")
    report = answer(result, result.returncode if status is None else status)
    assert report["healthy"] == (result.returncode == 0)
    found = {}
    for it in report["findings"]:
        if it["status"] != "ok":
            line = f"{it['status']}: {it['message']} => {it['remedy']}\n"
            found[it["check"]] = found.get(it["check"], "") + line
    return found


@pytest.fixture(name="kernel_log")
def kernel_log_fixture(host):
    """A file in place of the lab's /dev/kmsg."""
    file, device = write(host.scratch / "kmsg", ""), Path("/dev/kmsg")
    if not device.exists():
        device.touch()
        host.cleanups.callback(device.unlink)
    system.mount(file, device, flags=system.MS_BIND)
    host.cleanups.callback(sh, "umount", "--lazy", device)
    return file
