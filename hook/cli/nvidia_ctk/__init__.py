"""`nvidia-ctk`, for the scripts that people have. docs/nvidia-ctk.md lists what is supported."""

from collections.abc import Iterator

import click

from hook import __version__, programs
from hook.cli.nvidia_ctk import cdi, config, runtime, system, variables
from hook.cli.running import run
from hook.entry import cdi_hook, go_flags


@click.group(
    "nvidia-ctk",
    commands=[cdi.group, config.group, runtime.group, system.group],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(
    __version__,
    "-v",
    "--version",
    message=programs.version_text("NVIDIA Container Toolkit CLI version"),
)
@click.option("-d", "--debug", "--quiet", is_flag=True, expose_value=False, help="Ignored.")
@click.option("-c", "--config", "path", metavar="FILE", default="", help="Use this config.toml.")
@click.pass_context
def nvidia_ctk(context: click.Context, path: str) -> None:
    """gpuhook, under the name and flags of NVIDIA's Container Toolkit CLI."""
    context.meta["config"] = path


@nvidia_ctk.command("hook", context_settings={"ignore_unknown_options": True})
@click.argument("args", nargs=-1)
def hook(args: tuple[str, ...]) -> None:
    """The same as nvidia-cdi-hook."""
    cdi_hook.main([*args])


def respell(command: click.Command, args: list[str]) -> Iterator[str]:
    """From Go's flags to click's: a long one may have one dash, and a switch `=false`."""

    def spelled(name: str) -> str:
        return ("--" if len(name) > 1 else "-") + name

    def has_option(name: str, is_switch: bool) -> bool:
        options = (one for one in command.params if isinstance(one, click.Option))
        return any(spelled(name) in one.opts and one.is_flag == is_switch for one in options)

    for word, name, value in go_flags.read(args, lambda name: has_option(name, is_switch=False)):
        if isinstance(command, click.Group) and word in command.commands:
            command = command.commands[word]
        truth = True if value is None else go_flags.TRUTH.get(value.lower())
        if has_option(name, is_switch=False):
            yield from [spelled(name)] if value is None else [spelled(name), value]
        elif not has_option(name, is_switch=True) or truth is None:
            yield word
        elif truth:
            yield spelled(name)
        else:
            for option in (one for one in command.params if spelled(name) in one.opts):
                option.envvar = None  # A flag wins over its variable.


def main(args: list[str]) -> int:
    variables.attach(nvidia_ctk)
    return run(nvidia_ctk, [*respell(nvidia_ctk, args)], usage_status=1)
