"""Many starts at once, many updates, and kills at random moments."""

import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cgroups
from cgroups import bpf
from tests.lab import system
from tests.lab.base import LabError, checked, run, sh, wait_for
from tests.lab.containers import product_program
from tests.lab.host import product_processes
from tests.lab.ways import make_by

WAYS = ("hook", "shim", "cdi")
STORE = Path("/var/lib/gpuhook")


def sizes(quick, full):
    return pytest.mark.parametrize("count", [quick, pytest.param(full, marks=pytest.mark.slow)])


def filters(container):
    """The size of each filter on the container, and of its scope's DeviceAllow."""
    cgroup = cgroups.locate(container.pid)
    found = [len(sh("systemctl", "show", "-p", "DeviceAllow", container.unit).splitlines())]
    for level in cgroup.levels():
        if cgroup.version == 1:
            found.append(len(Path(level, "devices.list").read_text()))
            continue
        with bpf.open_cgroup(level) as fd:
            for program in map(bpf.open_program, bpf.attached(fd)[0]):
                with program:
                    found.append(len(bpf.dump(program)))
    return sorted(found)


@pytest.mark.labs("v1-systemd", "v2-systemd")
@pytest.mark.parts("crun")
@sizes(10, 1000)
def test_updates_and_reloads_deny_nothing_and_grow_nothing(lab, containers, gpuhook, count):
    """The control for these events is in test_survival."""
    checked(gpuhook("refresh"))
    ways = [(via, "runc") for via in WAYS] + [("shim", "crun")] * lab.startswith("v2")
    watched = [make_by(containers, via, "0", runtime=runtime).watch(3, 4) for via, runtime in ways]
    # Each has GPU 0 only by `attach`, and has lost GPU 1 by `detach`.
    for via in WAYS:
        changed = make_by(containers, via, "1").start()
        checked(gpuhook("attach", changed.id, "--device=0"))
        checked(gpuhook("detach", changed.id, "--device=1"))
        watched.append(changed.watch_from_now(3, 4))

    def disturb():
        for container in watched:
            # With no controller in this lab, the list is what an update can carry on v2.
            container.update(resources={"devices": container.spec["linux"]["resources"]["devices"]})
        sh("systemctl", "daemon-reload")

    disturb()
    before = [filters(container) for container in watched]
    for _ in range(count):
        disturb()
    assert [filters(container) for container in watched] == before
    for container in watched:
        counts = container.counts()
        print(f"{count} updates and reloads: {counts}")
        assert (counts.denials, counts.wrongful) == (0, 0)


@contextlib.contextmanager
def repeatedly(action, pause):
    stop = threading.Event()

    def loop():
        while not stop.wait(pause):
            action()

    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(loop)
        try:
            yield
        finally:
            stop.set()
        done.result()


@pytest.mark.labs("v1-systemd", "v2-systemd")
@sizes(48, 1000)
def test_starts_under_load(host, containers, gpuhook, count):
    def traces():
        places = ("/sys/fs/cgroup", "/sys/fs/bpf", "/dev", "/run/runc", "/run/systemd/transient")
        paths = run("find", *places, STORE, "/run/gpuhook").stdout.splitlines()
        caches = ("/run/gpuhook/gpus-", "/run/gpuhook/events", "/run/gpuhook/egl-profile-")
        # A cgroup's files, and those of systemd's own units, come and go with the controllers.
        units = (".service", ".socket", ".mount")
        groups = [one for one in paths if one.startswith("/sys/fs/cgroup") and os.path.isdir(one)]
        return {
            *(one for one in paths if not one.startswith((*caches, "/sys/fs/cgroup"))),
            *(one for one in groups if not one.endswith(units)),
            *mount_points(),
            *product_processes(),
        }

    def upset():
        sh("systemctl", "daemon-reload")
        # NVML is asked only when there is no answer on file.
        for answer in Path("/run/gpuhook").glob("gpus-*.json"):
            answer.unlink(missing_ok=True)

    chance = random.Random(7)
    jobs = [
        (chance.sample(host.gpus, chance.randint(2, 4)), chance.choice(WAYS), number % 8 == 0)
        for number in range(count)
    ]
    # The store, the caches and the links in /dev/char belong to the host, and stay.
    checked(gpuhook("refresh"))
    for via in WAYS:
        warm_up = make_by(containers, via, "all").start()
        for verb in ("detach", "attach"):
            checked(gpuhook(verb, warm_up.id, "--device=0"))
        warm_up.delete()
        system.remove(warm_up.bundle)
    before = traces()
    host.nvml.fail(10, times=1)
    host.nvml.fail(10, probability=0.4)
    host.nvml.crash(probability=0.2)
    mounting = threading.Lock()
    programs = set()

    def start(job):
        (spare, *gpus), via, is_changed = job
        with mounting:
            container = make_by(containers, via, ",".join(str(gpu.index) for gpu in gpus))
        container.start()
        if is_changed:
            checked(gpuhook("attach", container.id, f"--device={spare.index}"))
            checked(gpuhook("detach", container.id, f"--device={gpus[0].index}"))
            gpus[0] = spare
        report = container.report()
        cgroup = cgroups.locate(container.pid)
        if cgroup.version == 2:
            with bpf.open_cgroup(cgroup.path) as fd:
                programs.update(bpf.attached(fd)[0])
        container.delete()
        assert not [point for point in mount_points() if point.startswith(f"{container.rootfs}/")]
        system.remove(container.bundle)
        assert report.present_minors == report.allowed_minors == {gpu.minor for gpu in gpus}
        assert report.cuda_version == 12040

    upset()
    with repeatedly(upset, pause=1), ThreadPoolExecutor(32) as pool:
        list(pool.map(start, jobs))
    events = Path("/run/gpuhook/events.jsonl").read_text().splitlines()
    kinds = collections.Counter(json.loads(line)["kind"] for line in events)
    print(f"{count} starts, {len(host.nvml.inits)} NVML initialisations, events {dict(kinds)}")
    assert kinds["nvml-retry"]
    with contextlib.suppress(LabError):
        wait_for(lambda: traces() <= before, "every trace to go", timeout=60)
    assert traces() - before == set()
    wait_for(lambda: not any(map(is_loaded, programs)), "the filters to be freed", timeout=120)


def mount_points():
    return [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()]


def is_loaded(program_id):
    with contextlib.suppress(cgroups.CgroupError), bpf.open_program(program_id):
        return True
    return False


def kill_product():
    for pid in product_processes():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.mark.labs("v2")
@pytest.mark.parametrize("cold", [False, True], ids=["start", "store-build"])
@pytest.mark.parametrize("via", ["hook", "shim", pytest.param("cdi", marks=pytest.mark.slow)])
@sizes(8, 100)
def test_a_kill_at_any_moment_costs_only_that_start(host, containers, gpuhook, via, cold, count):
    if cold:
        # On another filesystem the store is built by copying, which leaves more to cut short.
        host.uninstall()
        host.install(root="/run/nvidia/driver")
    checked(gpuhook("refresh"))
    names = {"hook": "gpuhook", "shim": "gpuhook-runtime", "cdi": "nvidia-cdi-hook"}
    program = str(product_program(names[via]))

    def launch():
        """Starts a container, and returns once gpuhook runs, with its pid."""
        if cold:
            kill_product()
            system.remove(STORE, "/run/gpuhook")
        container = make_by(containers, via, "0", args=["true"])
        command = [*container.command, "run", "-b", container.write_spec(), container.id]
        runtime = subprocess.Popen(command, env=container.env, stderr=subprocess.DEVNULL)
        while runtime.poll() is None and not (pids := running(program)):
            pass
        return container, runtime, pids if runtime.returncode is None else []

    lifetimes = []
    for _ in range(3):
        _, runtime, pids = launch()
        began = time.monotonic()
        while pids and pids[0] in running(program):
            time.sleep(0.001)
        lifetimes.append(time.monotonic() - began)
        assert runtime.wait() == 0

    chance = random.Random(7)
    cut_short = 0
    for _ in range(50 * count):
        if cut_short == count:
            break
        container, runtime, _ = launch()
        time.sleep(chance.uniform(0, sorted(lifetimes)[1]))
        for pid in running(program):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if runtime.wait() == 0:
            lifetimes = [lifetime * 0.95 for lifetime in lifetimes]
            continue
        cut_short += 1
        container.delete()
        container.spec = json.loads((container.bundle / "config.json").read_text())
        report = container.report()  # The same bundle and root, as they were left.
        assert (report.allowed_minors, report.cuda_version) == ({3}, 12040)
        system.remove(container.bundle)
    assert cut_short == count


def running(program):
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/exe") == program:
                found.append(int(pid))
    return found
