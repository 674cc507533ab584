import click

from hook.cli import attachment
from hook.cli.running import settings
from hook.containers.attachment import detach


@click.command("detach")
@attachment.arguments
def command(
    container: str,
    device: tuple[str, ...],
    dry_run: bool,
    force: bool,
    roots: tuple[str, ...],
    as_json: bool,
) -> None:
    """Take GPUs from a running container, until it stops.

    It refuses while a process has one of them open.
    """
    config = settings(read_only=dry_run)
    change = detach(attachment.find(container, roots, force), device, config, dry_run)
    attachment.report(change, dry_run, as_json)
