from typing import Any

import click

from hook import log
from hook.cdi import specs
from hook.cli import cdi_output, running
from hook.cli.help import Group
from hook.cli.output import json_option, print_json, print_table
from hook.entry import hooks
from hook.request.environment import INJECT_VERB
from hook.request.model import CDI


@click.group("cdi", cls=Group)
def command() -> None:
    """Write and list CDI specs."""


@command.command("generate")
@cdi_output.generate_options
def generate(**options: Any) -> None:
    """Write a CDI spec for this host's GPUs.

    `gpuhook install` and `gpuhook refresh` keep one in /var/run/cdi without this.
    """
    cdi_output.write_spec(running.settings(), **options)


@command.command("list")
@cdi_output.spec_dir_option
@json_option
def list_devices(directories: tuple[str, ...], as_json: bool) -> None:
    """List the CDI devices that engines can resolve, and what is wrong with any spec."""
    listing = specs.survey(directories)
    if as_json:
        devices = [{"name": name, "spec": path} for name, path in listing.devices.items()]
        print_json({"devices": devices, "problems": listing.problems})
        return
    for problem in listing.problems:
        log.report(f"warning: {problem}")
    if listing.devices:
        print_table(("Device", "Spec"), listing.devices.items())
    else:
        log.to_stderr(f"No CDI device in {' or '.join(directories)}; try `sudo gpuhook refresh`.")


@command.command(INJECT_VERB, hidden=True)
def run_hook() -> None:
    """The hook that a generated spec calls."""
    hooks.run(CDI)
