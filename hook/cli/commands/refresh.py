from dataclasses import asdict

import click

from hook.cdi.refresh import EVERYTHING, Refreshed, refresh
from hook.cli import cdi_output, running
from hook.cli.output import json_option, print_json, print_line
from hook.engines.setup import require_root
from hook.errors import UnavailableError


@click.command("refresh")
@click.option("--quick", is_flag=True, help="Neither verify the store nor ask NVML again.")
@json_option
def command(quick: bool, as_json: bool) -> None:
    """Bring the driver store and the CDI spec up to date.

    The units run this at boot and when the driver changes. With no driver it says so, and
    succeeds. It fails while the driver has not told enough of its GPUs for a true spec.
    """
    require_root("refresh")
    need = EVERYTHING.replace(is_fresh=not quick)
    result = refresh(running.settings(), cdi_output.named_config(), need, verifies=not quick)
    if as_json:
        print_json(asdict(result))
    else:
        show(result)
    if result.pending:
        raise UnavailableError(result.pending)


def show(result: Refreshed) -> None:
    if result.store:
        print_line(f"driver: {result.version} is ready in {result.store}")
    for version in result.dropped:
        print_line(f"driver: dropped {version} from the store")
    if result.spec != "skipped":
        print_line(f"driver: {result.spec_path} is {result.spec}")
    for note in result.notes:
        print_line(f"driver: note: {note}")
