from typing import Any

import click

from hook.cli import injection, options, output
from hook.cli.running import settings


@click.command("list")
@options.device_option("all")
@options.capabilities_option("all")
@output.json_option
def command(as_json: bool, **flags: Any) -> None:
    """List the host's nodes and files that a container would get."""
    listing = injection.listing(flags, settings())
    if as_json:
        output.print_json(listing)
    else:
        rows = [(kind, path) for kind, paths in listing.items() for path in paths]
        output.print_table(("Kind", "Path"), rows)
