import click

from hook.cli import attachment
from hook.cli.running import settings
from hook.containers.attachment import attach


@click.command("attach")
@attachment.arguments
@click.option(
    "-c",
    "--capabilities",
    metavar="NAMES",
    default="",
    help="For a container with no driver yet. Default: its NVIDIA_DRIVER_CAPABILITIES.",
)
def command(
    container: str,
    device: tuple[str, ...],
    dry_run: bool,
    force: bool,
    roots: tuple[str, ...],
    as_json: bool,
    capabilities: str,
) -> None:
    """Give a running container more GPUs, until it stops."""
    config = settings(read_only=dry_run)
    change = attach(attachment.find(container, roots, force), device, config, capabilities, dry_run)
    attachment.report(change, dry_run, as_json)
