from dataclasses import replace

import click

from hook.cli import health, output
from hook.containers.health import Health, deed, mended, repair


@click.command("repair")
@health.ids_argument
@click.option("--dry-run", is_flag=True, help="Say what would be restored, and change nothing.")
@health.roots_option
@output.json_option
def command(ids: tuple[str, ...], dry_run: bool, roots: tuple[str, ...], as_json: bool) -> int:
    """Make running containers' GPUs work again, with no restart.

    Exits with 1 when one could not be repaired or examined.
    """
    config, examined = health.examine(ids, roots, read_only=dry_run)
    documents = []
    lines = []
    failed = False
    for before in examined:
        after = _as_if_repaired(before) if dry_run else repair(before, config)
        done, title = mended(before, after), before.container.title
        restored = [node.path for node in before.denied if node not in after.denied]
        documents.append(
            {
                **health.as_document(before if dry_run else after),
                "restored": [] if dry_run else restored,
                "repaired": [] if dry_run else [*map(health.problem_document, done)],
            }
        )
        failed |= after.status != "ok"
        lines += [f"{title}: {deed(one, not dry_run)}" for one in done]
        if after.problem:
            lines.append(f"{title} could not be repaired: {after.problem}")
        for one in after.problems:
            if not one.is_repairable or not after.problem:
                lines.append(f"{title} {one.message}; {one.remedy}")
    if as_json:
        output.print_json({"dry_run": dry_run, "containers": documents})
    else:
        for line in lines or ["No running container has lost a GPU."]:
            output.print_line(line)
    return int(failed)


def _as_if_repaired(one: Health) -> Health:
    return replace(one, problems=[problem for problem in one.problems if not problem.is_repairable])
