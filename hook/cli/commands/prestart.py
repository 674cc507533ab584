from __future__ import annotations

import click

from hook.entry import prestart


@click.command("prestart")
@click.pass_context
def command(context: click.Context) -> None:
    """The OCI hook, for the prestart or createRuntime stage.

    A runtime runs it, with the container's state on stdin.
    """
    prestart.run(context.meta["config"])
