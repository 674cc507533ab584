"""`nvidia-ctk`, for the scripts that people have. docs/nvidia-ctk.md lists what is supported."""

from __future__ import annotations

import click

from hook import __version__
from hook.cli.nvidia_ctk import cdi, config, runtime, system
from hook.cli.nvidia_ctk.go_flags import respell
from hook.cli.running import run
from hook.entry import cdi_hook


@click.group(
    "nvidia-ctk",
    commands=[cdi.group, config.group, runtime.group, system.group],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(
    __version__,
    "-v",
    "--version",
    message="NVIDIA Container Toolkit CLI version %(version)s (gpuhook)",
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


def main(args: list[str]) -> int:
    return run(nvidia_ctk, [*respell(nvidia_ctk, args)], usage_status=1)
