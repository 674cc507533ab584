import click

from hook.cli import health, output
from hook.containers.health import repair


@click.command("repair")
@health.ids_argument
@click.option("--dry-run", is_flag=True, help="Say what would be restored, and change nothing.")
@health.roots_option
@output.json_option
def command(ids: tuple[str, ...], dry_run: bool, roots: tuple[str, ...], as_json: bool) -> int:
    """Give running containers back the GPUs that they lost, with no restart.

    Exits with 1 when one could not be repaired or examined.
    """
    config, examined = health.examine(ids, roots, read_only=dry_run)
    documents = []
    lines = []
    failed = False
    for before in examined:
        after = repair(before, config) if before.denied and not dry_run else before
        restored = [node.path for node in before.denied if node not in after.denied]
        documents.append({**health.as_document(after), "restored": restored})
        if after.problem:
            failed = True
            lines.append(f"{health.title(after)} could not be repaired: {after.problem}")
        elif before.denied:
            paths = ", ".join(node.path for node in before.denied)
            lines.append(
                f"{health.title(after)}: {'would restore' if dry_run else 'restored'} {paths}"
            )
    if as_json:
        output.print_json({"dry_run": dry_run, "containers": documents})
    else:
        for line in lines or ["No running container has lost a GPU."]:
            output.print_line(line)
    return int(failed)
