"""Let a process's cgroup open more devices, on cgroup v1 and v2, and make that last.

    cgroup = cgroups.locate(pid)
    cgroups.allow(cgroup, [cgroups.Rule("c", 195, 0, "rw")])

The names in `__all__` are public. The submodules are internal.
"""

from __future__ import annotations

from cgroups.location import Cgroup, hierarchy, locate
from cgroups.rules import CgroupError, Rule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

__all__ = [
    "Cgroup",
    "CgroupError",
    "Rule",
    "allow",
    "denied",
    "guard",
    "hierarchy",
    "locate",
    "permits",
    "permitted",
    "set_grant",
]


def allow(
    cgroup: Cgroup,
    rules: Sequence[Rule],
    *,
    policy: Sequence[Rule] | None = None,
    guard: bool = True,
) -> None:
    """Add `rules` to the cgroup's policy, and to its systemd scope's. Repeating it adds nothing.

    `policy` is the list that the runtime was given. It is used only on v2, when the kernel
    withholds the runtime's program. `guard` keeps systemd from resetting a v1 cgroup.
    """
    if not all(rule.allow and rule.is_one_device() for rule in rules):
        raise ValueError("each rule must allow one device")
    if cgroup.unit:
        from cgroups import systemd

        with systemd.Scope(cgroup.unit) as scope:
            if scope.filters_devices():
                if guard and cgroup.version == 1:
                    from cgroups import v1

                    # First, since changing a property resets the cgroup too.
                    v1.guard(cgroup)
                scope.allow(rules)
    if cgroup.version == 1:
        from cgroups import v1

        v1.allow(cgroup, rules)
    else:
        from cgroups import v2

        v2.allow(cgroup, rules, policy)


def guard(cgroup: Cgroup) -> None:
    """Only keep systemd from resetting a v1 cgroup, whose scope has its rules already."""
    if cgroup.unit and cgroup.version == 1:
        from cgroups import v1

        v1.guard(cgroup)


def set_grant(
    cgroup: Cgroup,
    rules: Sequence[Rule],
    withheld: Sequence[Rule],
    *,
    policy: Sequence[Rule] | None = None,
    guard: bool = True,
) -> None:
    """As `allow`, and take the devices of `withheld` away, whoever allowed them.

    No other device is denied at any moment. `withheld` replaces that of an earlier call, and only
    another call lifts it. On v1 a wildcard cannot be split, so ask `denied` whether it worked.
    """
    if not all(rule.is_one_device() for rule in withheld):
        raise ValueError("each rule must name one device")
    allow(cgroup, rules, policy=policy, guard=guard)
    if cgroup.unit and withheld:
        from cgroups import systemd

        with systemd.Scope(cgroup.unit) as scope:
            scope.withdraw(withheld)
    if cgroup.version == 1:
        from cgroups import v1

        v1.withdraw(cgroup, withheld)
    else:
        from cgroups import v2

        v2.veto(cgroup, withheld)


def denied(cgroup: Cgroup, rules: Sequence[Rule]) -> list[Rule]:
    """Those of `rules` that the kernel would refuse now. No device is opened."""
    from cgroups import probe

    return probe.denied(cgroup, rules)


def permits(policy: Sequence[Rule], rule: Rule) -> bool:
    """Whether an OCI device list allows the one device of `rule`."""
    return bool(permitted(policy, [rule]))


def permitted(policy: Sequence[Rule], rules: Sequence[Rule]) -> list[Rule]:
    """Those of `rules` whose one device an OCI device list allows, in one pass over each."""
    # For each pattern and access, the last rule that decides it: its place, and its verdict.
    verdicts: dict[object, tuple[int, bool]] = {}
    accesses = {rule.access for rule in rules}
    for place, one in enumerate(policy):
        for access in accesses:
            asked, given = {*access}, {*one.access}
            if asked <= given if one.allow else (asked & given or len(given) == len("rwm")):
                verdicts[one.kind, one.major, one.minor, access] = place, one.allow
    return [
        rule
        for rule in rules
        if max(
            verdicts.get((kind, major, minor, rule.access), (-1, False))
            for kind in (rule.kind, "a")
            for major in (rule.major, None)
            for minor in (rule.minor, None)
        )[1]
    ]
