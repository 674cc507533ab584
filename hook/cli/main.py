"""The `gpuhook` command group."""

import importlib
import pkgutil

import click

from hook import __version__
from hook.cli import commands
from hook.cli.help import Group
from hook.cli.running import run

_TASKS = {
    "Set up a host": ("install", "uninstall", "refresh", "config", "cdi"),
    "Look at the GPUs and the driver": ("info", "list", "driver"),
    "Work with containers": ("ps", "explain", "attach", "detach"),
    "Find and mend faults": ("doctor", "check", "repair", "watch", "report"),
    "For runtimes, scripts and Kubernetes": ("prestart", "configure", "node", "device-plugin"),
}


class LazyGroup(Group):
    """Imports only the command that is run."""

    tasks = _TASKS

    def list_commands(self, ctx: click.Context) -> list[str]:
        modules = pkgutil.iter_modules(commands.__path__)
        return sorted(module.name.replace("_", "-") for module in modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = importlib.import_module(f"{commands.__name__}.{cmd_name.replace('-', '_')}")
        command: click.Command = module.command
        return command


@click.group("gpuhook", cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gpuhook", message="%(prog)s %(version)s")
@click.option("--config", metavar="FILE", default="", help="Use this config.toml.")
@click.pass_context
def gpuhook(context: click.Context, config: str) -> None:
    """Put NVIDIA GPUs into Linux containers, and keep them there."""
    context.meta["config"] = config


def main(args: list[str]) -> int:
    return run(gpuhook, args)
