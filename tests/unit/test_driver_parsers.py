"""The parsers of the kernel's and the driver's text."""

import json
import os
import signal
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hook.doctor import containers, kernel_log
from hook.driver import inventory, kernel, owners, processes, procfs
from hook.driver.inventory import Gpu
from hook.driver.owners import Owner

ID = "0123456789abcdef" * 4
UID = "0f0e6c1a-93a1-4b0e-8a57-1d2c3b4a5f60"
ESCAPED = UID.replace("-", "_")
words = st.text("abcXYZ-_", min_size=1)
versions = st.from_regex(r"[1-9][0-9]{2}(\.[0-9]{1,3}){1,2}", fullmatch=True)
# Near enough to each format to get past its first test.
noise = st.lists(
    st.text(max_size=4)
    | st.sampled_from(
        [
            *" \n:/-,;.)0²",
            "Device Minor:",
            "4,1,1,-;NVRM: Xid (",
            "pod",
            "9" * 5000,
            ") " + "1 " * 19,
        ]
    )
).map("".join)


@given(noise)
def test_no_text_breaks_a_parser(text):
    assert kernel.parse_version(text) in ("", *text.split())
    assert all(":" not in key for key in kernel.parse_fields(text))
    assert all(name in text for name in kernel.parse_majors(text[:999]))
    assert len(procfs.parse({"0000:01:00.0": text})) <= 1
    assert (owners.parse(text).unit or "") in text
    assert all(path in text for path in processes.parse_maps(text).values())
    assert (processes.parse_stat(text[:999]) or ("", 0))[0] in text
    assert len(kernel_log.parse(text)) <= text.count("NVRM")
    assert containers.parse_refusals(text.encode(), "") == {}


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
    assert inventory.checksum(text) != inventory.checksum(text[:at] + other + text[at + 1 :])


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
    assert processes.parse_stat(f"7 ({name}) S {'0 ' * 18}{started} 0 0\n") == ("S", started)


@given(st.integers(1, 2**47), st.text("ab (c)").map(lambda name: f"/{name}x"))
def test_maps(start, path):
    text = (
        f"{start:08x}-{start + 1:08x} rw-s 00000000 00:05 9     {path}\n1-2 rw-p 0 00:00 0 [heap]"
    )
    assert processes.parse_maps(text) == {f"{start:x}-{start + 1:x}": path}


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
        started = processes.status(child.pid)[1]
        assert not processes.send(child.pid, started - 1, signal.SIGKILL)
        assert processes.send(child.pid, started, signal.SIGTERM)
    assert child.returncode == -signal.SIGTERM
    assert not processes.send(os.getpid(), processes.status(os.getpid())[1], 0)


@pytest.mark.parametrize("has_statx", [True, False])
def test_open_devices(monkeypatch, has_statx):
    if not has_statx:
        monkeypatch.setattr(processes, "_statx", None)
    with open("/dev/full"):
        assert (1, 7) in set(processes.open_devices(os.getpid()))
    assert (1, 7) not in set(processes.open_devices(os.getpid()))


def test_pid_1_gets_no_signal(monkeypatch):
    sent = []
    monkeypatch.setattr(processes, "_send_by_pidfd", lambda _, number: not sent.append(number))
    assert not processes.send(1, processes.status(1)[1], 0)
    assert not sent
