"""Whose a process is: its container, pod and unit, as its cgroup tells."""

import re

from hook.record import Record

# conmon's scope bears its container's id, and is outside the container.
_CONTAINER = re.compile(r"(?!.*conmon)(?:.*[-:])?([0-9a-f]{64})(?:\.scope)?")
_POD = re.compile(
    r"(?:^|-)pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})(?:$|\.slice)"
)


class Owner(Record):
    container: str | None = None
    # Its UID, as the Kubernetes API spells it.
    pod: str | None = None
    unit: str | None = None


def parse(cgroups: str) -> Owner:
    """From /proc/PID/cgroup. Of nested owners, the innermost counts."""
    rows = [line.split(":", 2) for line in cgroups.split("\n") if line.count(":") >= 2]
    # On cgroup v1, only systemd's own hierarchy is sure to go down to the unit.
    rows.sort(key=lambda row: (row[1] == "name=systemd", row[1] == ""))
    container = pod = unit = None
    for name in (name for row in rows for name in row[2].split("/")):
        if match := _CONTAINER.fullmatch(name):
            container = match[1]
        if match := _POD.search(name):
            pod = match[1].replace("_", "-")
        if name.endswith((".service", ".scope")):
            unit = name
    return Owner(container, pod, unit)
