"""The cgroups library against the real kernel."""

import errno
import os
from contextlib import contextmanager
from pathlib import Path

import pytest
from cgroups._native import ffi, lib
from hypothesis import given, settings

import cgroups
from cgroups import Rule, bpf, ebpf
from tests import rule_model
from tests.lab.base import checked, sh

pytestmark = pytest.mark.labs("v2")
GPU = Rule("c", 4000, 1)
NULL = Rule("c", 1, 3, "rwm")


@contextmanager
def scratch_cgroup():
    top = cgroups.hierarchy()
    path = f"{top.mount}/scratch"
    os.mkdir(path)
    try:
        with bpf.open_cgroup(path) as fd:
            yield top.at(path), fd
    finally:
        os.rmdir(path)


def attach(fd, policy, flags=bpf.ALLOW_MULTI):
    with bpf.load(ebpf.from_policy(policy)) as program:
        bpf.attach(fd, program, flags)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(rule_model.policies, rule_model.policies, rule_model.grants)
def test_the_kernel_agrees_with_the_model(first, second, grant):
    with scratch_cgroup() as (cgroup, fd):
        for policy in (first, second):
            attach(fd, policy)
        cgroups.allow(cgroup, grant)
        assert cgroups.denied(cgroup, rule_model.REQUESTS) == [
            request
            for request in rule_model.REQUESTS
            if not all(rule_model.allows([*policy, *grant], request) for policy in (first, second))
        ]
        ids = bpf.attached(fd)
        cgroups.allow(cgroup, grant)
        assert bpf.attached(fd) == ids


def test_a_cgroup_with_no_filter_gets_none():
    with scratch_cgroup() as (cgroup, fd):
        cgroups.allow(cgroup, [GPU])
        assert bpf.attached(fd)[0] == []


def test_hundreds_of_devices():
    many = [Rule("c", 4000 + number % 3, number) for number in range(600)]
    with scratch_cgroup() as (cgroup, fd):
        attach(fd, [NULL])
        cgroups.allow(cgroup, many)
        other = Rule("c", 4000, 1)
        assert cgroups.denied(cgroup, [*many, other]) == [other]


@pytest.mark.parametrize("flags", [0, 1], ids=["exclusive", "override"])
def test_a_filter_that_was_attached_alone(flags):
    with scratch_cgroup() as (cgroup, fd):
        attach(fd, [NULL], flags)
        cgroups.allow(cgroup, [GPU])
        assert cgroups.denied(cgroup, [GPU, NULL, Rule("c", 4000, 2)]) == [Rule("c", 4000, 2)]
        assert bpf.attached(fd)[1] == flags


def test_a_filter_that_was_attached_by_a_link():
    with scratch_cgroup() as (cgroup, fd), bpf.load(ebpf.from_policy([NULL])) as program:
        link_create, cgroup_device = 28, 6
        link = lib.bpf(link_create, ffi.new("uint32_t[]", [program, fd, cgroup_device, 0]), 16)
        with bpf.Handle(link):
            assert cgroups.denied(cgroup, [GPU, NULL]) == [GPU]
            cgroups.allow(cgroup, [GPU])
            assert cgroups.denied(cgroup, [GPU, NULL]) == []
            assert len(bpf.attached(fd)[0]) == 1


def test_a_kernel_that_cannot_replace(monkeypatch):
    real = bpf.attach

    def attach_as_linux_5_5(cgroup, program, flags=bpf.ALLOW_MULTI, replacing=0):
        if replacing:
            raise cgroups.CgroupError(errno.EINVAL, "unknown flag")
        real(cgroup, program, flags)

    monkeypatch.setattr(bpf, "attach", attach_as_linux_5_5)
    with scratch_cgroup() as (cgroup, fd):
        attach(fd, [NULL])
        cgroups.allow(cgroup, [GPU])
        assert cgroups.denied(cgroup, [GPU, Rule("c", 4000, 2)]) == [Rule("c", 4000, 2)]
        assert len(bpf.attached(fd)[0]) == 1


def test_a_withheld_filter_is_never_loosened(monkeypatch):
    monkeypatch.setattr(bpf, "dump", lambda program: b"")
    revoked, tun = Rule("c", 4000, 2), Rule("c", 10, 200)
    with scratch_cgroup() as (cgroup, fd):
        attach(fd, [NULL])
        with pytest.raises(cgroups.CgroupError, match="cannot be read back"):
            cgroups.allow(cgroup, [GPU])
        cgroups.allow(cgroup, [GPU], policy=[revoked])
        assert cgroups.denied(cgroup, [GPU, NULL, revoked, tun]) == [revoked, tun]


@pytest.mark.labs("vm-v2")
@pytest.mark.parametrize("hidden", [False, True], ids=["blinded", "withheld"])
def test_a_hardened_kernel(host, containers, gpuhook, hidden):
    for name, value in (
        ("net/core/bpf_jit_harden", "2"),
        ("kernel/kptr_restrict", str(2 * hidden)),
    ):
        setting = Path("/proc/sys", name)
        host.cleanups.callback(setting.write_text, setting.read_text())
        setting.write_text(value)
    container = containers.start(gpus="0", devices=["/dev/nvidia5"], systemd=hidden)
    sh("systemctl", "daemon-reload")
    report = container.report()
    assert report.allowed_minors == {3, 5}
    assert "unrelated" not in report["allowed"]
    checked(container.exec("sh", "-c", "head -c1 /dev/urandom >/dev/null"))


@pytest.mark.labs("v1")
def test_v1_cannot_give_more_than_the_parent_has():
    top = cgroups.hierarchy()
    parent = Path(top.mount, "parent")
    parent.mkdir()
    (parent / "devices.deny").write_text("a")
    (parent / "child").mkdir()
    try:
        with pytest.raises(cgroups.CgroupError, match="allow it in the parent cgroup first"):
            cgroups.allow(top.at(str(parent / "child")), [GPU])
    finally:
        (parent / "child").rmdir()
        parent.rmdir()
