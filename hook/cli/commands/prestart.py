import click

from hook.entry import hooks
from hook.request.model import HOOK


@click.command("prestart")
@click.pass_context
def command(context: click.Context) -> None:
    """The OCI hook, for the prestart or createRuntime stage.

    A runtime runs it, with the container's state on stdin.
    """
    hooks.run(HOOK, context.meta["config"])
