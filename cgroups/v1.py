"""Device rules on cgroup v1."""

from __future__ import annotations

import os

from cgroups.rules import CgroupError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from cgroups.location import Cgroup
    from cgroups.rules import Rule

GUARD = "gpuhook-guard"


def allow(cgroup: Cgroup, rules: Sequence[Rule]) -> None:
    # A child may only be given what its parent has.
    for directory in cgroup.levels():
        fd = os.open(f"{directory}/devices.allow", os.O_WRONLY)
        try:
            for rule in rules:
                _write(fd, rule, directory)
        finally:
            os.close(fd)


def withdraw(cgroup: Cgroup, rules: Sequence[Rule]) -> None:
    """The kernel takes them from every child too."""
    fd = os.open(f"{cgroup.levels()[0]}/devices.deny", os.O_WRONLY)
    try:
        for rule in rules:
            os.write(fd, str(rule).encode())
    finally:
        os.close(fd)


def _write(fd: int, rule: Rule, directory: str) -> None:
    try:
        # The kernel takes one rule from each write, and drops the rest.
        os.write(fd, str(rule).encode())
    except PermissionError as error:
        raise CgroupError(
            error.errno, f"cannot allow {rule}: allow it in the parent cgroup first", directory
        ) from None


def guard(cgroup: Cgroup) -> None:
    """systemd denies everything for a moment on each reload, unless the cgroup has a child.

    The runtime and systemd remove the child with the cgroup.
    """
    if cgroup.scope == cgroup.path:
        try:
            os.mkdir(f"{cgroup.scope}/{GUARD}", 0o755)
        except FileExistsError:
            pass
