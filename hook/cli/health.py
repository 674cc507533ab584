"""What `check` and `repair` share."""

from collections.abc import Sequence

import click

from hook.cli.running import settings
from hook.config import Config
from hook.containers import health
from hook.containers.health import Health
from hook.errors import InputError, quote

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
    """All running GPU containers, or those with these ids or unique beginnings of ids."""
    config = settings(read_only)
    everyone = health.examine(config, roots, read_only)
    chosen = {}
    for wanted in ids:
        exact = [one for one in everyone if one.container.id == wanted]
        matches = exact or [one for one in everyone if one.container.id.startswith(wanted)]
        if len(matches) != 1 and not exact:
            count = "several" if matches else "no"
            raise InputError(
                f"{quote(wanted)} matches {count} running GPU containers", "see `gpuhook check`"
            )
        chosen.update({one.container.cgroup.path: one for one in matches})
    return config, list(chosen.values()) if ids else everyone


def as_document(one: Health) -> dict[str, object]:
    container = one.container
    return {
        "id": container.id,
        "name": container.name,
        "pid": container.pid,
        "cgroup": container.cgroup.path,
        "status": one.status,
        "granted": [node.path for node in one.granted],
        "denied": [node.path for node in one.denied],
        "problem": one.problem,
    }


def title(one: Health) -> str:
    container = one.container
    return f"{container.id} ({container.name})" if container.name else container.id
