"""The parsers of the kernel's and the driver's text."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hook.doctor import containers
from hook.driver import kernel, kernel_log
from hook.driver.gpus import cache, procfs
from hook.driver.gpus.inventory import Gpu
from hook.linux import open_devices, processes
from hook.upgrade import owners
from hook.upgrade.owners import Owner
from tests import damage
from tests.lab.base import CHECKOUT, sh

ID = "0123456789abcdef" * 4
UID = "0f0e6c1a-93a1-4b0e-8a57-1d2c3b4a5f60"
ESCAPED = UID.replace("-", "_")
words = st.text("abcXYZ-_", min_size=1)
versions = st.from_regex(r"[1-9][0-9]{2}(\.[0-9]{1,3}){1,2}", fullmatch=True)
noise = st.text(max_size=4) | st.sampled_from([*" \n:/-,;.)0²", "9" * 30])


@given(damage.text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Apr 8", noise))
def test_a_damaged_version_line(line):
    version = kernel.parse_version(line)
    assert version in ("", *line.split())
    assert version or "550.54.15" not in line.split()


@given(damage.text("Model: \t Tesla T4\nDevice Minor: \t 3\nBus Location: 0000:01:00.0\n", noise))
def test_a_damaged_description_of_a_gpu(text):
    assert all(":" not in key for key in kernel.parse_fields(text))
    [gpu] = procfs.parse({"0000:01:00.0": text})
    assert bool(gpu.fault) == (gpu.minor is None)
    assert gpu.fault or str(gpu.minor) in text
    assert gpu.minor == 3 or "\nDevice Minor: \t 3\n" not in text


@given(damage.text("Character devices:\n195 nvidia\n509 nvidia-uvm\n\nBlock devices:\n", noise))
def test_a_damaged_list_of_majors(text):
    majors = kernel.parse_majors(text)
    assert all(name in text and str(major) in text for name, major in majors.items())
    assert majors.get("nvidia-uvm") == 509 or "\n509 nvidia-uvm\n" not in text


@given(damage.text(f"1:cpu:/\n0::/kubepods-pod{ESCAPED}.slice/crio-{ID}.scope\n", noise))
def test_a_damaged_cgroup_names_no_stranger(text):
    owner = owners.parse(text)
    assert owner.container == ID or not re.search(rf"^0::.*/crio-{ID}\.scope$", text, re.MULTILINE)
    assert all(name in text.replace("_", "-") for name in (owner.container, owner.pod) if name)
    assert (owner.unit or "") in text


MAPS = ("1000-2000 rw-s 0 00:05 9   /dev/nvidia0\n", "3000-4000 r-xp 0 08:01 7   /lib/a b.so\n")


@given(damage.text(MAPS[0], noise))
def test_a_damaged_mapping_hides_no_other(line):
    found = open_devices.parse_maps(f"{line}\n{MAPS[1]}")
    assert found.pop("3000-4000") == "/lib/a b.so"
    assert all(path.startswith("/") and path in line for path in found.values())


@given(damage.text(f"S {'10 ' * 18}4242 0 0", noise.filter(lambda text: ")" not in text)))
def test_a_damaged_status(rest):
    words = rest.split()
    if status := processes.parse_stat(f"7 (sh) {rest}\n"):
        assert (status.state, status.started) == (words[0], int(words[19]))
    else:
        assert not "".join(words[19:20]).isdecimal()


XID = "4,9,2500000,-;NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus\n"


@given(damage.text(XID, noise | st.just("9" * 5000)))
def test_a_damaged_kernel_record_hides_no_other(record):
    *damaged, sound = kernel_log.parse(f"{record}\n{XID}")
    assert sound == kernel_log.Complaint(79, "0000:3b:00.0", 2.5)
    assert len(damaged) <= 1 and all(str(one.xid) in record for one in damaged)


REFUSAL = {"kind": "refusal", "time": "3", "msg": "no GPU", "container": "web"}


@given(
    damage.text(json.dumps(REFUSAL), noise)
    | damage.document(REFUSAL, st.none() | st.integers() | st.lists(noise)).map(json.dumps)
)
def test_a_damaged_event_hides_no_refusal(line):
    last = json.dumps({**REFUSAL, "container": "db"})
    found = containers.parse_refusals(f"{line}\n{last}".encode(), "2")
    assert found["no GPU"][-1] == "db"
    assert sum(map(len, found.values())) <= 1 + ('"refusal"' in line)


@given(versions, st.sampled_from(["x86_64 Kernel Module", "Open Kernel Module for aarch64"]))
def test_the_version_of_either_module(version, flavour):
    line = f"NVRM version: NVIDIA UNIX {flavour}  {version}  Release Build  Tue Apr  8 2025"
    assert kernel.parse_version(line) == version


@pytest.mark.parametrize(
    "word", ["", "550", "12.2.0", "550.", "550.1.2.3", "55\u0660.1", "../550.1"]
)
def test_what_is_no_version(word):
    assert not kernel.is_version(word)


@given(st.dictionaries(words, st.text("abc:0 ").map(str.strip)))
def test_fields(fields):
    assert kernel.parse_fields("".join(f"{k}: \t {v}\n" for k, v in fields.items())) == fields


@given(*[st.dictionaries(words, st.integers(1, 511))] * 2)
def test_only_character_majors(character, block):
    first, second = ("".join(f"{n:3} {k}\n" for k, n in it.items()) for it in (character, block))
    text = f"Character devices:\n{first}\nBlock devices:\n{second}"
    assert kernel.parse_majors(text) == character


@given(st.lists(st.tuples(st.integers(0, 253), st.booleans()), max_size=9))
@pytest.mark.parametrize("key", ["GPU Excluded", "Blacklisted"])
def test_indices_skip_excluded_gpus(key, gpus):
    texts = {
        f"0000:{bus:02x}:00.0": f"Device Minor: {minor}\n{key}: {'Yes' if out else 'No'}\n"
        for bus, (minor, out) in enumerate(gpus)
    }
    kept = [minor for minor, out in gpus if not out]
    assert [(gpu.index, gpu.minor) for gpu in procfs.parse(texts)] == list(enumerate(kept))


@pytest.mark.parametrize(("exclusions", "index"), [(False, 1), (True, None)])
def test_the_index_after_a_silent_gpu_is_not_guessed(monkeypatch, exclusions, index):
    monkeypatch.setattr(procfs, "_has_exclusions", lambda: exclusions)
    silent, after = procfs.parse({"a": "", "b": "Device Minor: 4\nGPU UUID: GPU-????\n"})
    assert silent.fault
    assert after == Gpu(index, 4, "", "b")


@given(st.lists(st.sampled_from(["well", "lost", "dropped"]), min_size=1, max_size=6))
def test_a_usable_gpu_keeps_its_index(fates):
    everyone = [Gpu(n, n, f"GPU-{n}", f"bus{n}") for n in range(len(fates))]
    listed = [gpu for gpu in everyone if fates[gpu.minor] != "dropped"]
    answers = [
        gpu.replace(index=n) if fates[gpu.minor] == "well" else Gpu(n, fault="is lost")
        for n, gpu in enumerate(listed)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(procfs, "gpus", lambda: everyone)
        patch.setattr(kernel, "bus_ids", lambda: [gpu.bus_id for gpu in everyone])
        patch.setattr(procfs, "_is_ours", lambda gpu: True)
        usable = [gpu for gpu in procfs.completed(answers) if not gpu.fault]
    assert usable == [gpu for gpu in everyone if fates[gpu.minor] == "well"]


@given(st.text(min_size=1), st.data())
def test_the_checksum_notices_a_changed_character(text, data):
    at = data.draw(st.integers(0, len(text) - 1))
    other = data.draw(st.sampled_from("0123456789").filter(lambda char: char != text[at]))
    assert cache.checksum(text) != cache.checksum(text[:at] + other + text[at + 1 :])


@pytest.mark.parametrize(
    ("path", "owner"),
    [
        ("/", Owner()),
        ("/system.slice/nvidia-persistenced.service", Owner(unit="nvidia-persistenced.service")),
        (f"/docker/{ID}", Owner(ID)),
        (f"/system.slice/docker-{ID}.scope", Owner(ID, None, f"docker-{ID}.scope")),
        (f"/machine.slice/libpod-{ID}.scope/container", Owner(ID, None, f"libpod-{ID}.scope")),
        (f"/libpod-conmon-{ID}.scope", Owner(unit=f"libpod-conmon-{ID}.scope")),
        (f"/kubepods/burstable/pod{UID}/{ID}", Owner(ID, UID)),
        (f"/kubepods/pod{ID[:32]}/{ID}", Owner(ID, ID[:32])),
        (f"/docker/{'f' * 64}/kubepods/pod{UID}/{ID}", Owner(ID, UID)),
        (f"/kubepods-pod{ESCAPED}.slice/crio-{ID}.scope", Owner(ID, UID, f"crio-{ID}.scope")),
        (f"/kubepods-besteffort-pod{ESCAPED}.slice:cri-containerd:{ID}", Owner(ID, UID)),
        (f"/machine.slice/machine-libpod_pod_{ID}.slice", Owner()),
    ],
)
def test_owners(path, owner):
    assert owners.parse(f"0::{path}\n") == owner
    assert owners.parse(f"3:cpu:/\n2:devices:{path}\n1:name=systemd:{path}\n0::/\n") == owner


@given(st.text(), st.integers(0, 2**63))
def test_a_process_name_cannot_forge_its_status(name, started):
    assert processes.parse_stat(f"7 ({name}) S {'0 ' * 18}{started} 0 0\n") == processes.Status(
        name, "S", started
    )


@given(st.integers(1, 2**47), st.text("ab (c)").map(lambda name: f"/{name}x"))
def test_maps(start, path):
    text = (
        f"{start:08x}-{start + 1:08x} rw-s 00000000 00:05 9     {path}\n1-2 rw-p 0 00:00 0 [heap]"
    )
    assert open_devices.parse_maps(text) == {f"{start:x}-{start + 1:x}": path}


@given(
    st.integers(1, 199),
    st.sampled_from(["PCI:0000:3B:00", "0000:3b:00", "PCI:0000:3b:00 GPU-I:05"]),
)
def test_xids(xid, gpu):
    text = f"4,9,2500000,-,caller=T1;NVRM: Xid ({gpu}): {xid}, pid=1\n SUBSYSTEM=pci\n"
    assert kernel_log.parse(text) == [kernel_log.Complaint(xid, "0000:3b:00.0", 2.5)]
    assert kernel_log.parse(f"{text}4,10,1,-;NVRM: loading NVIDIA UNIX\n") == []


@given(st.text())
def test_only_recent_refusals(message):
    rows = [("refusal", "1"), ("refusal", "3"), ("fallback", "3")]
    lines = [json.dumps({"kind": k, "time": t, "msg": message, "container": t}) for k, t in rows]
    data = "\n".join([*lines, lines[1][:-1], "[]"]).encode()
    assert containers.parse_refusals(data, "2") == {message: ["3"]}


@pytest.mark.parametrize("has_pidfds", [True, False])
def test_a_signal_reaches_only_the_process_that_was_meant(monkeypatch, has_pidfds):
    if not has_pidfds:
        monkeypatch.setattr(processes, "_send_by_pidfd", lambda *_: False)
    with subprocess.Popen(["sleep", "600"]) as child:
        started = processes.status(child.pid).started
        assert not processes.send(child.pid, started - 1, signal.SIGKILL)
        assert processes.send(child.pid, started, signal.SIGTERM)
    assert child.returncode == -signal.SIGTERM
    assert not processes.send(os.getpid(), processes.status(os.getpid()).started, 0)


@pytest.mark.parametrize("has_statx", [True, False])
def test_open_devices(monkeypatch, has_statx):
    if not has_statx:
        monkeypatch.setattr(open_devices, "_statx", None)
    with open("/dev/full"):
        assert (1, 7) in set(open_devices.opened(os.getpid()))
    assert (1, 7) not in set(open_devices.opened(os.getpid()))


def test_pid_1_gets_no_signal():
    """In a PID namespace, where pid 1 is a shell that tells of each signal."""
    send = f"import {processes.__name__} as p"
    send += f"; print(p.send(1, p.status(1).started, {signal.SIGUSR1:d}))"
    script = 'trap "echo signalled" USR1; "$@"; echo done'
    unshare = ["unshare", *["--map-root-user"] * bool(os.geteuid()), "-pf", "--mount-proc"]
    said = sh(*unshare, "sh", "-c", script, "sh", sys.executable, "-c", send, cwd=CHECKOUT)
    assert said.split() == ["False", "done"]
