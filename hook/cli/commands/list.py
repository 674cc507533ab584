from __future__ import annotations

import click

from hook import pipeline
from hook.cli import injection, options, output
from hook.cli.running import for_query, settings


@click.command("list")
@options.device_option("all")
@options.capabilities_option("all")
@output.json_option
def command(device_lists: tuple[str, ...], capabilities: str, as_json: bool) -> None:
    """List the host's nodes and files that a container would get."""
    config = for_query(settings())
    chosen = options.parse_capabilities(capabilities, config)
    request = injection.make_request(config, device_lists, chosen).replace(needed=())
    listing = injection.listing(pipeline.plan_for(request, config))
    if as_json:
        output.print_json(listing)
    else:
        rows = [(kind, path) for kind, paths in listing.items() for path in paths]
        output.print_table(("Kind", "Path"), rows)
