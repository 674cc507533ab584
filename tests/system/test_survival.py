"""GPU access through updates and reloads. The table in docs/access.md is what is expected."""

import itertools
import re
import shutil
from pathlib import Path

import pytest

from tests.lab.base import CHECKOUT, LabError, run, sh, wait_for
from tests.lab.parts.runtimes import RUNTIMES
from tests.lab.spec import cgroup_version
from tests.system import live_rule

GRANTED, OTHER = 3, 4  # The minors of GPUs 0 and 1.
EVENTS = ("update", "update with list", "pause", "systemd")
ROW_NAMES = {
    "runc-rc93": "runc 1.0.0-rc93",
    "runc-1.1.5": "runc 1.1.5",
    "runc": "runc, newest",
    "crun-1.21": "crun 1.21",
    "crun": "crun, newest",
}
shares = itertools.cycle((512, 1024))


@pytest.fixture(scope="module")
def host(shared_host):
    """One host for all cells: in a guest, building the store again costs more than a cell."""
    shared_host.reset()
    with shared_host.cleanups:
        yield shared_host


def documented(runtime, systemd):
    """By way and event: "holds", "lost" or "refused"."""
    key = f"| {ROW_NAMES[runtime]} | v{cgroup_version()} | {'systemd' if systemd else 'cgroupfs'} |"
    text = (CHECKOUT / "docs/access.md").read_text()
    (row,) = (line.removeprefix(key) for line in text.splitlines() if line.startswith(key))
    table = {}
    for way, cell in zip(("shim", "hook", "control"), row.split("|"), strict=False):
        table[way] = dict.fromkeys(EVENTS, "lost" if "from the start" in cell else "holds")
        for outcome, letters in re.findall(r"(lost|refused) on ([ULPS, ]+)", cell):
            for letter in re.findall("[ULPS]", letters):
                table[way][EVENTS["ULPS".index(letter)]] = outcome
    return table


def make(containers, way, **options):
    via = "none" if way == "control" else way
    container = containers.make(gpus="0", via=via, **options)
    if way == "control":
        container.spec["hooks"] = {"prestart": [live_rule.hook(GRANTED)]}
    return container


def update(container, with_list):
    changes = [{"cpu": {"shares": next(shares)}}, {"cpu": {"cpus": "0"}}]
    if Path("/sys/fs/cgroup/memory/tasks").exists() or cgroup_version() == 2:
        changes.append({"memory": {"limit": next(shares) << 20, "swap": -1}})
    # containerd sends the list that it stored, without what a hook or shim added.
    stored = {"devices": container.spec["linux"]["resources"]["devices"]} if with_list else {}
    for change in changes:
        container.update(resources={**change, **stored})
        container.counts()


def systemctl(*args):
    sh("systemctl", *args)
    # daemon-reexec returns before the new systemd has applied its units again.
    wait_for(lambda: run("systemctl", "show", "-p", "Version").returncode == 0, "systemd")


def disturb(container, event):
    if event == "pause":
        container.pause()
        container.resume()
    elif event == "systemd":
        for _ in range(3):
            systemctl("daemon-reload")
        systemctl("daemon-reexec")
        if container.unit:
            set_property = ("set-property", "--runtime", container.unit)
            systemctl(*set_property, "TasksMax=500")
            # On a scope with no list, this would be an order to deny every other device.
            if "strict" in sh("systemctl", "show", "-p", "DevicePolicy", container.unit):
                systemctl(*set_property, "DeviceAllow=/dev/null rw")
    else:
        update(container, with_list=event == "update with list")


def outcome_of(container, event, way):
    try:
        disturb(container, event)
        outcome = "holds"
    except LabError as error:
        if "updating device access list not supported" not in str(error):
            raise
        outcome = "refused"
    counts = container.counts()
    assert counts.wrongful == 0 or way == "control"
    if container.counts().denials > counts.denials:
        return "lost"
    return "denied for a moment" if counts.denials else outcome


def cells():
    """Each runtime and cgroup driver, in the cheapest labs that can show each event.

    Only a guest has controllers on v2, and on v1 the memory controller, from which crun takes
    its cgroup's path under systemd.
    """
    for runtime, systemd in itertools.product(RUNTIMES, (False, True)):
        needs_guest = systemd and runtime.startswith("crun")
        places = [("v2-systemd", EVENTS[2:], ()), ("vm-v2", EVENTS[:2], ())]
        if needs_guest:
            places.append(("vm-v1", EVENTS, ()))
        else:
            places += [("v1-systemd", EVENTS, ()), ("vm-v1", EVENTS[:2], [pytest.mark.slow])]
        for lab, events, marks in places:
            name = f"{lab}-{runtime}-{'systemd' if systemd else 'cgroupfs'}"
            yield pytest.param(
                runtime, systemd, events, id=name, marks=[pytest.mark.labs(lab), *marks]
            )


@pytest.mark.labs("v1-systemd", "v2-systemd", "vm-v2", "vm-v1")
@pytest.mark.parametrize(("runtime", "systemd", "events"), list(cells()))
def test_matrix(containers, runtime, systemd, events):
    seen = {}
    for way in ("shim", "hook", "control"):
        seen[way] = {}
        container = None
        for event in events:
            if not container:
                shutil.rmtree("/dev/char", ignore_errors=True)
                container = make(containers, way, runtime=runtime, systemd=systemd)
                container.watch(GRANTED, OTHER)
            seen[way][event] = outcome_of(container, event, way)
            if seen[way][event] not in ("holds", "refused"):
                container = container.delete()
        if container:
            container.delete()
    expected = documented(runtime, systemd)
    assert seen == {way: {event: expected[way][event] for event in events} for way in expected}
