"""What every click program shares: signals, settings, and one-line usage errors."""

import gc
import signal

import click

from hook import config, log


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


def settings(read_only: bool = False) -> config.Config:
    """The configuration in force for the running command. One that only looks logs no event."""
    log.Sinks.events = not read_only
    loaded = config.load(click.get_current_context().meta.get("config", ""), read_only)
    for warning in loaded.warnings:
        log.report(f"warning: {warning}")
    return loaded


def is_another_driver(chosen: config.Config) -> bool:
    """Whether its driver root is not the host's usual one. A query then keeps that root's files
    out of the store, which running containers have mounted."""
    usual = config.load_or_last_good()
    is_elsewhere = (chosen.root, chosen.ldcache) != (usual.root, usual.ldcache)
    return is_elsewhere and chosen.store == usual.store
