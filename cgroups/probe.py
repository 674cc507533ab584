"""Ask the kernel what a cgroup may open. access(2) consults the filter and never the driver."""

import errno
import os
import stat
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from cgroups import bpf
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
    with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir="/dev") as nodes:
        for number, rule in enumerate(rules):
            _make_node(f"{nodes}/{number}", rule)
        members = os.open(f"{directory}/cgroup.procs", os.O_WRONLY)
        reader, writer = os.pipe()
        child = os.fork()
        if child == 0:
            try:
                os.write(members, b"0")
                verdicts = (_may_use(f"{nodes}/{number}", one) for number, one in enumerate(rules))
                os.write(writer, bytes(verdicts))
            finally:
                os._exit(0)
        os.close(members)
        os.close(writer)
        with open(reader, "rb") as pipe:
            answers = pipe.read()
        os.waitpid(child, 0)
    if len(answers) != len(rules):
        raise CgroupError(errno.EIO, "cannot join this cgroup to test it", directory)
    return [rule for rule, allowed in zip(rules, answers, strict=True) if not allowed]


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
