"""What every click program shares: signals, settings, and one-line usage errors."""

from __future__ import annotations

import gc
import signal

import click

from hook import config, log, places
from hook.errors import ConfigError


def run(program: click.Command, args: list[str], usage_status: int = 2) -> int:
    """A command chooses its exit status with `click.get_current_context().exit(status)`."""
    # The bundle starts with no collector and with signals as it found them, to suit the shim.
    gc.enable()
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    log.Sinks.stderr = True
    try:
        status = program.main(args, prog_name=program.name, standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return usage_status
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else program.name
        message = error.format_message().replace("\n", " ")
        log.to_stderr(f"{program.name}: {message} See '{command} --help'.")
        return usage_status
    except click.Abort:
        return 130
    return status if isinstance(status, int) else 0


def settings() -> config.Config:
    """The configuration in force for the running command."""
    loaded = config.load(click.get_current_context().meta.get("config", ""))
    for warning in loaded.warnings:
        log.to_stderr(f"gpuhook: warning: {warning}")
    return loaded


def for_query(chosen: config.Config) -> config.Config:
    """For a command that only looks. It waits for no driver, and a driver root that is not the
    host's usual one stays out of the store, which running containers have mounted."""
    try:
        usual = config.load()
    except ConfigError:
        usual = config.last_good()
    if chosen.store == usual.store and (chosen.root, chosen.ldcache) != (usual.root, usual.ldcache):
        places.change_nothing()
    return chosen.replace(wait_seconds=0)
