"""Checks of containers: those that lost their GPUs, and those that were refused one."""

import json
import os
from collections.abc import Iterator

from hook import files, log, paths
from hook.config import Config
from hook.containers import health
from hook.doctor.findings import AS_ROOT, OK, PROBLEM, UNKNOWN, WARNING, Finding

_RECENT_SECONDS = 3600
_SHOWN = 3


def check_access(config: Config) -> Iterator[Finding]:
    if paths.is_rootless():
        yield Finding("containers", UNKNOWN, "only root can look into their cgroups", AS_ROOT)
        return
    examined = health.examine(config, read_only=True)
    for state, status, what, remedy in (
        ("lost", PROBLEM, "lost access to their GPUs", "gpuhook repair"),
        ("faulty", PROBLEM, "have a faulty GPU, or no driver", "gpuhook check"),
        ("stale", PROBLEM, "have an outdated driver or device", "gpuhook repair"),
        ("unknown", WARNING, "could not be examined", "gpuhook check"),
    ):
        if them := [one.container for one in examined if one.status == state]:
            names = ", ".join(one.name or one.id[:12] for one in them[:_SHOWN])
            more = ", ..." if len(them) > _SHOWN else ""
            message = f"{len(them)} of {len(examined)} {what}: {names}{more}"
            yield Finding("containers", status, message, remedy)
    if all(one.status == "ok" for one in examined):
        yield Finding("containers", OK, f"{len(examined)} with GPUs, and none has lost access")


def parse_refusals(data: bytes, since: str) -> dict[str, list[str]]:
    """The containers that each message refused, with the latest message last."""
    found: dict[str, list[str]] = {}
    for line in data.split(b"\n"):
        try:
            event = json.loads(line)
            if event["kind"] == "refusal" and event["time"] >= since:
                message = str(event["msg"])
                found[message] = [*found.pop(message, []), str(event.get("container", ""))]
        except (ValueError, LookupError, TypeError, RecursionError):
            continue  # A line that was cut short.
    return found


def check_refusals(_: Config) -> Iterator[Finding]:
    """crun drops a hook's stderr, so this may be the only place where the cause is seen."""
    path = f"{paths.run_dir()}/{log.FILE_NAME}"
    data = b"\n".join(files.read(name) for name in (f"{path}.1", path) if os.path.exists(name))
    since = log.timestamp(_RECENT_SECONDS)
    refusals = parse_refusals(data, since)
    for message, containers in list(refusals.items())[-_SHOWN:]:
        last = f", last of {containers[-1][:12]}" if containers[-1] else ""
        yield Finding(
            "refusals",
            WARNING,
            f"{len(containers)} in the past hour{last}: {message}",
            f"grep refusal {path}",
        )
    if not refusals:
        yield Finding("refusals", OK, "none in the past hour")
