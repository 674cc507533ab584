"""What `attach` and `detach` share."""

from collections.abc import Sequence

import click

from hook.cli import health, options, output
from hook.containers import discovery
from hook.containers.changes import Change
from hook.containers.discovery import Container
from hook.containers.health import require_root
from hook.errors import ContainerError, quote

arguments = options.stacked(
    click.argument("container"),
    click.option(
        "-d",
        "--device",
        metavar="IDS",
        multiple=True,
        required=True,
        help="Indices, UUIDs or PCI addresses with commas between, or all.",
    ),
    click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing."),
    click.option("--force", is_flag=True, help="Even in a pod, behind the kubelet's back."),
    health.roots_option,
    output.json_option,
)


def find(wanted: str, roots: Sequence[str], force: bool) -> Container:
    require_root()
    container = discovery.find(wanted, roots)
    if container.is_in_a_pod() and not force:
        raise ContainerError(
            f"{quote(container.name or container.id)} is in a Kubernetes pod, and the kubelet owns "
            "its allocation",
            "change the pod's resources, or add --force",
        )
    return container


def report(change: Change, dry_run: bool, as_json: bool) -> None:
    old, new = change.old.devices, change.new.devices
    attached = health.gpus({name: new[name] for name in new if name not in old}, change.facts)
    detached = health.gpus({name: old[name] for name in old if name not in new}, change.facts)
    gpus = health.gpus(new, change.facts)
    driver = change.plan.version if change.with_driver else None
    if as_json:
        output.print_json(
            {
                **health.identity(change.container),
                "dry_run": dry_run,
                "attached": attached,
                "detached": detached,
                "gpus": gpus,
                "added_nodes": [node.path for node in change.added],
                "removed_nodes": [node.path for node in change.removed],
                "mounted_driver": driver,
            }
        )
        return
    deeds = [
        f"{f'would {verb}' if dry_run else f'{verb}ed'} {what}"
        for verb, what in (
            ("mount", driver and f"driver {driver}"),
            ("attach", attached and _listed(attached)),
            ("detach", detached and _listed(detached)),
        )
        if what
    ]
    has = f"it {'would have' if dry_run else 'has'} {_listed(gpus)}"
    name = change.container.name or health.short_id(change.container)
    output.print_line(f"{name}: {' and '.join(deeds) or 'nothing to do'}; {has}")


def _listed(gpus: Sequence[dict[str, object]]) -> str:
    labels = ", ".join(str(gpu["index"] or gpu["uuid"]) for gpu in gpus)
    return f"GPU{'s' * (len(gpus) > 1)} {labels}" if gpus else "no GPU"
