from dataclasses import asdict

import click

from hook.cdi.refresh import Refreshed, refresh
from hook.cli import cdi_output, running
from hook.cli.output import json_option, print_json, print_line
from hook.engines.setup import require_root


@click.command("refresh")
@json_option
def command(as_json: bool) -> None:
    """Bring the driver store and the CDI spec up to date.

    The units run this at boot and when the driver changes. With no driver it says so, and
    succeeds.
    """
    require_root("refresh")
    result = refresh(running.settings(), cdi_output.named_config())
    if as_json:
        print_json(asdict(result))
    else:
        show(result)


def show(result: Refreshed) -> None:
    if result.store:
        print_line(f"driver: {result.version} is ready in {result.store}")
    for version in result.dropped:
        print_line(f"driver: dropped {version} from the store")
    if result.spec != "skipped":
        print_line(f"driver: {result.spec_path} is {result.spec}")
    for note in result.notes:
        print_line(f"driver: note: {note}")
