"""Device rules on cgroup v2.

Any attached filter can veto, so adding one grants nothing: each is replaced by a copy that
asks our rules first. Taking a device away is the reverse: one more filter, which vetoes it.
"""

from __future__ import annotations

import errno
import os

from cgroups import bpf, ebpf
from cgroups.rules import CgroupError, Rule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from cgroups.location import Cgroup

_SYSTEMD_PROGRAM = "sd_devices"
_VETO_PROGRAM = "gpuhook_veto"
_CRUN_PINS = "/sys/fs/bpf/crun"
_ATTEMPTS = 20


def allow(cgroup: Cgroup, rules: Sequence[Rule], policy: Sequence[Rule] | None) -> None:
    for directory in cgroup.levels():
        with bpf.open_cgroup(directory) as fd:
            for attempts_left in reversed(range(_ATTEMPTS)):
                try:
                    _extend_filters(cgroup, fd, rules, policy)
                    break
                except CgroupError as error:
                    # ENOENT: the runtime or systemd swapped a filter while we worked.
                    if error.errno != errno.ENOENT or not attempts_left:
                        raise CgroupError(error.errno, error.strerror, directory) from None


def veto(cgroup: Cgroup, rules: Sequence[Rule]) -> None:
    """Have our own filter deny these devices and no others. With none, it goes."""
    with bpf.open_cgroup(cgroup.path) as fd:
        ids, flags = bpf.attached(fd)
        if rules and ids and not flags & bpf.ALLOW_MULTI:
            raise CgroupError(errno.EPERM, "its device filter admits no second one", cgroup.path)
        if rules:
            denials = [Rule(one.kind, one.major, one.minor, one.access, False) for one in rules]
            code = ebpf.from_policy([Rule("a", None, None, "rwm"), *denials])
            with bpf.load(code, _VETO_PROGRAM) as new:
                bpf.attach(fd, new)
        for program_id in ids:
            try:
                with bpf.open_program(program_id) as old:
                    if bpf.identify(old)[1] == _VETO_PROGRAM:
                        bpf.detach(fd, old)
            except CgroupError as error:
                if error.errno != errno.ENOENT:  # It was swapped meanwhile.
                    raise


def _extend_filters(
    cgroup: Cgroup, fd: int, rules: Sequence[Rule], policy: Sequence[Rule] | None
) -> None:
    ids, flags = bpf.attached(fd)
    for program_id in ids:
        with bpf.open_program(program_id) as old:
            name = bpf.identify(old)[1]
            if name == _VETO_PROGRAM:
                continue
            if cgroup.unit and name == _SYSTEMD_PROGRAM:
                continue  # systemd builds it from DeviceAllow.
            pin = _pin_of(cgroup.unit, program_id)
            # systemd takes a pinned filter that it attached off for the length of each reload,
            # which opens every device. It leaves one that we attached alone.
            take_over = bool(pin) and name != bpf.NAME
            try:
                new = _extended(old, rules, take_over)
            except ebpf.UnreadableError:
                new = _rebuilt(cgroup, old, rules, policy)
            if new is not None:
                with new:
                    bpf.replace(fd, old, new, flags)
                    if pin:
                        _replace_pin(pin, new)


def _extended(old: int, rules: Sequence[Rule], always: bool) -> bpf.Handle | None:
    code = bpf.dump(old)
    program = ebpf.Program(code)
    if missing := [rule for rule in rules if not program.allows(rule)]:
        return bpf.load(ebpf.prepend(missing, code))
    return bpf.load(code) if always else None


def _rebuilt(
    cgroup: Cgroup, old: int, rules: Sequence[Rule], policy: Sequence[Rule] | None
) -> bpf.Handle | None:
    """Write the filter anew from the runtime's list, where a hardened kernel hides the old one.

    The old one is asked about each device first, so that the new one allows no more than it did.
    """
    from cgroups import probe

    candidates = [*(policy or ()), *_runtime_defaults()]
    samples = {rule: _sample(rule) for rule in candidates if rule.allow}
    refused = probe.denied_by([old], cgroup.mount, [*rules, *samples.values()])
    if not any(rule in refused for rule in rules):
        return None
    if policy is None:
        raise CgroupError(
            errno.EACCES,
            "the device filter cannot be read back, and its rules are not known; "
            "put the devices in the container's spec, as the runtime shim does",
        )
    kept = [rule for rule in candidates if samples.get(rule) not in refused]
    return bpf.load(ebpf.from_policy([*kept, *rules]))


def _sample(rule: Rule) -> Rule:
    """One device that `rule` covers. For a wildcard it is a number that no driver has."""
    major = 4095 if rule.major is None else rule.major
    minor = 1048575 if rule.minor is None else rule.minor
    return Rule(rule.kind.replace("a", "c"), major, minor, rule.access)


def _runtime_defaults() -> list[Rule]:
    """What runc or crun, in some version, adds to every container's list."""
    null_zero_full_random = [(1, minor) for minor in (3, 5, 7, 8, 9)]
    terminals = [(5, 0), (5, 1), (5, 2), (136, None)]
    tun = (10, 200)
    return [
        *(Rule(kind, None, None, "m") for kind in "cb"),
        *(Rule("c", *numbers, "rwm") for numbers in (*null_zero_full_random, *terminals, tun)),
    ]


def _pin_of(unit: str, program_id: int) -> str:
    """crun hands systemd a pinned program, which systemd attaches again on each reload."""
    path = f"{_CRUN_PINS}/{unit.replace('.', '_')}"
    if not os.path.isfile(path):
        return ""
    with bpf.open_pin(path) as pinned:
        return path if bpf.identify(pinned)[0] == program_id else ""


def _replace_pin(path: str, new: int) -> None:
    temporary = f"{path}_{os.urandom(4).hex()}"
    bpf.pin(new, temporary)
    os.rename(temporary, path)
