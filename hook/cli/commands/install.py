import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from hook import cdi
from hook.cdi import specs
from hook.cdi.publish import is_published, withdraw
from hook.cdi.refresh import refresh
from hook.cli import cdi_output, changes, running
from hook.cli.commands.refresh import show
from hook.cli.output import print_line
from hook.config import Config
from hook.driver import platforms
from hook.engines import own, requests, setup
from hook.engines.base import Options, same_file
from hook.engines.change import Change
from hook.engines.links_and_units import LINK_DIRECTORY, LinksAndUnits
from hook.engines.view import View
from hook.node import tarball


@click.command("install")
@changes.engine_option("those found")
@click.option(
    "--engine-config",
    metavar="FILE",
    default="",
    help="The main configuration file of the one engine named. Default: the one it runs with.",
)
@click.option("--set-as-default", is_flag=True, help="Make nvidia the engine's default runtime.")
@click.option("--restore-default", is_flag=True, help="Undo an earlier --set-as-default.")
@click.option("--enable-cdi", is_flag=True, help="Turn CDI on in Docker 25-28.1, containerd 1.7.")
@click.option(
    "--hook",
    is_flag=True,
    help="Add a hooks.d entry for Podman and CRI-O, which lets any image take GPUs by a variable.",
)
@click.option(
    "--link-dir",
    metavar="DIR",
    default=LINK_DIRECTORY,
    show_default=True,
    help="Where NVIDIA's program names are linked, unless a package has put them on PATH.",
)
@click.option("--no-links", is_flag=True, help="Make no such links.")
@click.option("--no-units", is_flag=True, help="Add no systemd units and no udev rule.")
@changes.shared_options
def command(
    names: tuple[str, ...],
    engine_config: str,
    link_dir: str,
    no_links: bool,
    no_units: bool,
    dry_run: bool,
    no_restart: bool,
    force_restart: bool,
    as_json: bool,
    **choices: Any,
) -> None:
    """Set the container engines up to use gpuhook.

    Edits each engine's configuration, prepares the driver store and writes the CDI spec. An
    engine is reloaded or restarted only if no container would stop, and its edits are rolled
    back if it does not come back.
    """
    restart = changes.restart_policy(no_restart, force_restart)
    if engine_config and len({*names}) != 1:
        raise click.UsageError("--engine-config needs exactly one --engine.")
    if choices["set_as_default"] and choices["restore_default"]:
        raise click.UsageError("Give --set-as-default or --restore-default, not both.")
    if not dry_run:
        setup.require_root("install")
    settings = running.settings(read_only=dry_run)
    if not dry_run:
        tarball.continue_from_a_copy()
    options = Options(own.program(own.SHIM), settings=settings, **choices)
    host = LinksAndUnits("" if no_links else os.path.abspath(link_dir), not no_units)
    with setup.locked_record(dry_run) as record:
        engines = setup.choose(names, engine_config and os.path.abspath(engine_config), record)
        if options.hook and not any(engine.takes_hooks for engine in engines):
            raise click.UsageError("--hook is for Podman and CRI-O, and neither is being set up.")
        planned = setup.plan([host, *engines], options, record)
        refreshed = None
        if not dry_run:
            # A package's units publish it with no install, and containers may depend on it.
            had_spec = is_published()
            try:
                setup.carry_out(planned[:1], record, restart)
                # After the links, which would make the store search the host again, and before
                # the engines, so that one that restarts finds the spec.
                refreshed = refresh(options.settings, cdi_output.named_config())
                setup.carry_out(planned[1:], record, restart)
            finally:
                if not record.installed and not had_spec:
                    withdraw()
    if not dry_run:
        tarball.prune()
    asks = _asks(planned, settings) if dry_run else None
    changes.show(planned, as_json, dry_run, asks, refresh=refreshed and asdict(refreshed))
    if refreshed and not as_json:
        show(refreshed)
    elif not as_json:
        print_line(f"driver: the store and {cdi.SPEC_PATH} would be refreshed")


def _asks(planned: Sequence[Change], settings: Config) -> changes.Asks:
    def has_gpus(directories: Sequence[str]) -> bool:
        return any(name.startswith(f"{cdi.KIND}=") for name in specs.survey(directories).devices)

    def will_have_gpus(directories: Sequence[str]) -> bool:
        reads_ours = any(same_file(one, os.path.dirname(cdi.SPEC_PATH)) for one in directories)
        return has_gpus(directories) or (
            reads_ours and bool(platforms.current(settings).version(settings))
        )

    after = View({edit.path: edit.after for change in planned for edit in change.edits})
    return {
        change.engine.name: (
            requests.ways(change.engine, View(), settings, has_gpus),
            requests.ways(change.engine, after, settings, will_have_gpus),
        )
        for change in planned[1:]
    }
