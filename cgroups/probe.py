"""Ask the kernel what a cgroup may open. access(2) consults the filter and never the driver."""

import errno
import os
import stat
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from cgroups import bpf
from cgroups._native import ffi, lib
from cgroups.location import Cgroup
from cgroups.rules import CgroupError, Rule

_SCRATCH_PREFIX = "gpuhook-probe-"


def denied(cgroup: Cgroup, rules: Sequence[Rule]) -> list[Rule]:
    if not all(rule.is_one_device() for rule in rules):
        raise ValueError("each rule must name one device")
    if cgroup.version == 1:
        return _denied_inside(cgroup.path, rules)
    while True:
        with bpf.open_cgroup(cgroup.path) as fd, ExitStack() as stack:
            ids, _ = bpf.attached(fd, inherited=True)
            try:
                programs = [stack.enter_context(bpf.open_program(one)) for one in set(ids)]
            except CgroupError as error:
                if error.errno == errno.ENOENT:
                    continue  # A filter was swapped meanwhile.
                raise
            return denied_by(programs, cgroup.mount, rules)


def denied_by(programs: Sequence[int], mount: str, rules: Sequence[Rule]) -> list[Rule]:
    """Try the filters on a cgroup of our own: joining a paused container's would freeze us."""
    _remove_abandoned(mount)
    scratch = f"{mount}/{_SCRATCH_PREFIX}{os.getpid()}"
    os.makedirs(scratch, exist_ok=True)
    try:
        with bpf.open_cgroup(scratch) as fd:
            for program in programs:
                bpf.attach(fd, program)
        return _denied_inside(scratch, rules)
    finally:
        os.rmdir(scratch)


def _remove_abandoned(mount: str) -> None:
    for name in os.listdir(mount):
        owner = name.removeprefix(_SCRATCH_PREFIX)
        if owner != name and not os.path.exists(f"/proc/{owner}"):
            with suppress(OSError):
                os.rmdir(f"{mount}/{name}")


def _denied_inside(directory: str, rules: Sequence[Rule]) -> list[Rule]:
    with bpf.Handle(os.open(f"{directory}/cgroup.procs", os.O_WRONLY)) as members:
        reader, writer = os.pipe()
        child = os.fork()
        if child == 0:
            code = errno.EIO
            try:
                with open(writer, "wb") as pipe:
                    pipe.write(_try_as_member(members, rules))
                code = 0
            except OSError as error:
                code = error.errno or code
            finally:
                os._exit(code)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answers = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code or len(answers) != len(rules):
        code = code if code > 0 else errno.EIO
        raise CgroupError(code, f"cannot test this cgroup: {os.strerror(code)}", directory)
    return [rule for rule, allowed in zip(rules, answers, strict=True) if not allowed]


def _try_as_member(members: int, rules: Sequence[Rule]) -> bytes:
    # Not in /dev: a runtime that is copying its nodes fails when one goes away.
    if lib.enter_hidden_tmpfs():
        raise OSError(ffi.errno, os.strerror(ffi.errno))
    for number, rule in enumerate(rules):
        _make_node(str(number), rule)
    os.write(members, b"0")
    return bytes(_may_use(str(number), rule) for number, rule in enumerate(rules))


def _make_node(path: str, rule: Rule) -> None:
    kind = stat.S_IFCHR if rule.kind == "c" else stat.S_IFBLK
    os.mknod(path, kind | 0o600, os.makedev(rule.major or 0, rule.minor or 0))


def _may_use(node: str, rule: Rule) -> bool:
    if "m" in rule.access:
        try:
            _make_node(f"{node}.made", rule)
        except PermissionError:
            return False
    mode = os.R_OK * ("r" in rule.access) | os.W_OK * ("w" in rule.access)
    return not mode or os.access(node, mode)
