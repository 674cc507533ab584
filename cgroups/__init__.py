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

__all__ = ["Cgroup", "CgroupError", "Rule", "allow", "denied", "hierarchy", "locate", "permits"]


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


def denied(cgroup: Cgroup, rules: Sequence[Rule]) -> list[Rule]:
    """Those of `rules` that the kernel would refuse now. No device is opened."""
    from cgroups import probe

    return probe.denied(cgroup, rules)


def permits(policy: Sequence[Rule], rule: Rule) -> bool:
    """Whether an OCI device list allows the one device of `rule`."""
    from cgroups import ebpf

    return ebpf.Program(ebpf.from_policy(policy)).allows(rule)
