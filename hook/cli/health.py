"""What the commands on running containers share."""

from collections.abc import Mapping, Sequence

import click

from hook.cli.running import settings
from hook.config import Config
from hook.containers import attachment, discovery, facts, health
from hook.containers.discovery import Container
from hook.containers.health import Health
from hook.containers.judgement import Problem

ids_argument = click.argument("ids", metavar="[CONTAINER]...", nargs=-1)
roots_option = click.option(
    "--runtime-root",
    "roots",
    metavar="DIR",
    multiple=True,
    type=click.Path(exists=True, file_okay=False),
    help="A further state directory of runc or crun (their --root).",
)


def examine(
    ids: Sequence[str], roots: Sequence[str], read_only: bool = False
) -> tuple[Config, list[Health]]:
    """All running GPU containers, or those with these names or ids."""
    config = settings(read_only)
    everyone = health.examine(config, roots, read_only)
    # A host with no GPU container is spared the question.
    if everyone and (inventory := facts.renew(config, read_only)):
        now = facts.gather(config, inventory)
        everyone = [health.rejudged(one, now) for one in everyone]
    # Among all containers first: one's name must not be taken for the start of another's id.
    running = discovery.running(roots) if ids else []
    named = {one.name for one in running} | {one.id for one in running}
    containers = [one.container for one in everyone]
    chosen = {
        container.cgroup.path
        for wanted in ids
        for container in discovery.matching(wanted, containers, "GPU ", is_whole=wanted in named)
    }
    return config, [one for one in everyone if not ids or one.container.cgroup.path in chosen]


def identity(container: Container) -> dict[str, object]:
    return {
        "id": container.id,
        "name": container.name,
        "pid": container.pid,
        "cgroup": container.cgroup.path,
    }


def as_document(one: Health) -> dict[str, object]:
    return {
        **identity(one.container),
        "status": one.status,
        "gpus": gpus(one.grant.devices, one.facts),
        "driver": one.seen.version,
        "capabilities": one.grant.capabilities,
        "granted": [node.path for node in one.granted],
        "denied": [node.path for node in one.denied],
        "problems": [*map(problem_document, one.problems)],
        "old_libraries": [vars(process) for process in one.seen.with_old_libraries],
        "problem": one.problem,
    }


def problem_document(problem: Problem) -> dict[str, object]:
    return {
        "kind": problem.kind,
        "message": problem.message,
        "remedy": problem.remedy,
        "repairable": problem.is_repairable,
    }


def gpus(devices: Mapping[str, int], known: facts.Facts) -> list[dict[str, object]]:
    return [
        {"index": None if label == name else label, "uuid": name}
        for label, name in attachment.labelled(devices, known)
    ]


def short_id(container: Container) -> str:
    return container.id[:12] if len(container.id) == 64 else container.id
