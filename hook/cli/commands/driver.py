import math
import os
from typing import Any

import click

from hook import log
from hook.cli import cdi_output, output, verdicts
from hook.cli.help import Group
from hook.cli.running import settings
from hook.config import load_or_last_good
from hook.driver import kernel, platforms, status
from hook.driver.platforms import discrete
from hook.errors import InputError, quote
from hook.record import plain
from hook.upgrade import decision, holders, prepare, reload
from hook.upgrade.freeing import Outcome

NOT_READY = 3
STOP_SECONDS, EVICT_SECONDS = 30, 300


class Seconds(click.FloatRange):
    def __init__(self, least: float = 0) -> None:
        super().__init__(least, 7 * 86400)

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        if math.isnan(seconds := float(super().convert(value, param, ctx))):
            self.fail("give a number of seconds.", param, ctx)
        return seconds


@click.group("driver", cls=Group)
def command() -> None:
    """Inspect the driver, wait for it, reload it, or make way for another."""


@command.command("status")
@output.json_option
def show_status(as_json: bool) -> None:
    """Show the state, the versions, and who manages the driver.

    Exits with 3 unless GPU containers can start.
    """
    config = settings(read_only=True)
    _show_status(status.of(status.observe(config, read_only=True), config), as_json)


@command.command("wait")
@click.option("--timeout", type=Seconds(), metavar="SECONDS", help="Default: for ever.")
@output.json_option
def wait(timeout: float | None, as_json: bool) -> None:
    """Block until the driver is ready.

    Exits with 3 when the time is up.
    """
    config = settings()
    _show_status(status.of(status.wait(config, timeout), config), as_json)


@command.command("holders")
@output.json_option
def show_holders(as_json: bool) -> None:
    """Show the processes and modules that keep the nvidia module loaded."""
    # No setting bears on the holders, so a broken file does not hide them.
    config = load_or_last_good(cdi_output.named_config(), read_only=True)
    platforms.require_discrete(config, "`gpuhook driver holders`", "see `gpuhook ps`")
    found = holders.find()
    if as_json:
        output.print_json(plain(found))
    elif found.modules:
        verdicts.show_holders(found)
    else:
        output.print_line("The nvidia module is not loaded.")


def _check_version(version: str, digest: str) -> None:
    if not (version or digest):
        raise click.UsageError("Give --version or --digest.")
    if version and not (kernel.is_version(version) or (digest and decision.is_branch(version))):
        raise click.BadParameter(
            f"{quote(version)} is not a full version, such as 550.54.15. "
            "With --digest, a branch such as 550 will do.",
            param_hint="'--version'",
        )


@command.command("prepare")
@click.option("--version", default="", metavar="V", help="To be installed.")
@click.option(
    "--digest",
    default="",
    envvar="DRIVER_CONFIG_DIGEST",
    show_envvar=True,
    help="Of the driver container's settings. With it, V is optional, and may be a branch.",
)
@click.option("--dry-run", is_flag=True, help="Give the verdict, and change nothing.")
@click.option("--stop-holders", is_flag=True, help="Send SIGTERM to what holds the driver.")
@click.option("--evict", is_flag=True, help="Evict the pods that hold it, by the Kubernetes API.")
@click.option(
    "--evict-unmanaged",
    is_flag=True,
    envvar="DRAIN_USE_FORCE",
    show_envvar=True,
    help="With --evict, also pods that have no controller.",
)
@click.option(
    "--delete-emptydir-data",
    is_flag=True,
    envvar="DRAIN_DELETE_EMPTYDIR_DATA",
    show_envvar=True,
    help="With --evict, also pods that have an emptyDir volume.",
)
@click.option("--force", is_flag=True, help="Kill the holders that remain at the time limit.")
@click.option(
    "--timeout",
    type=Seconds(),
    metavar="SECONDS",
    help=f"For holders to go. Default: {STOP_SECONDS}, or {EVICT_SECONDS} with --evict.",
)
@output.json_option
def run_prepare(
    version: str,
    digest: str,
    dry_run: bool,
    stop_holders: bool,
    evict: bool,
    evict_unmanaged: bool,
    delete_emptydir_data: bool,
    force: bool,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Make way for driver V, before it is installed.

    \b
    Verdict       Exit  Meaning
    reuse         0     V is loaded already, and with --digest its settings are the same
    install       0     no module is loaded
    unload        0     another driver was loaded, and is unloaded
    host-managed  3     the host has its own driver, which is left alone
    busy          4     another driver is loaded, and is still held
    """
    version, digest = version.strip(), digest.strip()
    _check_version(version, digest)
    if force and not (stop_holders or evict):
        raise click.UsageError("--force needs --stop-holders or --evict.")
    if timeout is None:
        timeout = EVICT_SECONDS if evict else STOP_SECONDS
    options = decision.Options(
        version, timeout, stop_holders, evict, force, digest, evict_unmanaged, delete_emptydir_data
    )

    def print_json(outcome: Outcome) -> None:
        if as_json:
            output.print_json({"version": version or None, "dry_run": dry_run, **plain(outcome)})

    if dry_run:
        outcome, _ = prepare.judge(settings(read_only=True), options)
    elif os.geteuid() != 0:
        raise InputError("prepare unloads kernel modules", "run it with sudo, or add --dry-run")
    else:
        outcome = prepare.carry_out(settings(), options, on_failure=print_json)
    print_json(outcome)
    if not as_json:
        verdicts.show(outcome)
    click.get_current_context().exit(verdicts.EXIT_STATUS[outcome.verdict])


@command.command("reload")
@click.option("--dry-run", is_flag=True, help="Give the verdict, and change nothing.")
@click.option("--stop-holders", is_flag=True, help="Send SIGTERM to what holds the driver.")
@click.option("--force", is_flag=True, help="Kill the holders that remain at the time limit.")
@click.option(
    "--timeout",
    type=Seconds(),
    default=STOP_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="For holders to go.",
)
@output.json_option
def run_reload(
    dry_run: bool, stop_holders: bool, force: bool, timeout: float, as_json: bool
) -> int:
    """Take up the driver that the host's packages have brought, with no reboot.

    NVIDIA's own services are stopped and started again. Idle containers keep running, and get the
    new libraries.

    \b
    Verdict  Exit  Meaning
    current  0     the packages' driver is loaded already
    reload   0     it is loaded now; 1 if something did not come back with it
    busy     4     the old driver is still held
    """
    if force and not stop_holders:
        raise click.UsageError("--force needs --stop-holders.")
    options = decision.Options("", timeout, stop_holders, force=force)
    if dry_run:
        result = reload.judge(settings(read_only=True), options)
    elif os.geteuid() != 0:
        raise InputError("reload unloads kernel modules", "run it with sudo, or add --dry-run")
    else:
        result = reload.carry_out(settings(), cdi_output.named_config(), options)
    if as_json:
        output.print_json({"dry_run": dry_run, **plain(result)})
    else:
        _show_reload(result, dry_run)
    return (
        verdicts.EXIT_STATUS[decision.BUSY]
        if result.verdict == decision.BUSY
        else int(bool(result.problems))
    )


def _show_reload(result: reload.Reloaded, dry_run: bool) -> None:
    output.print_line(f"{result.verdict}: {result.message}")
    if dry_run and result.services:
        output.print_line(f"These would be restarted: {', '.join(result.services)}")
    if result.repaired:
        output.print_line(f"Containers that now have its libraries: {len(result.repaired)}")
    if result.verdict == decision.BUSY or (dry_run and result.holders.processes):
        output.print_line()
        verdicts.show_holders(result.holders)
    for line in (
        *(f"warning: {warning}" for warning in result.warnings if dry_run),
        *result.problems,
    ):
        log.report(line)


def _show_status(found: status.Status, as_json: bool) -> None:
    if as_json:
        output.print_json(plain(found))
    else:
        has_module = found.platform == discrete.NAME
        installed = [f"{', '.join(them)} in {root}" for root, them in found.installed.items()]
        output.print_fields(
            {
                "State": found.state,
                "Detail": found.message,
                "Module" if has_module else "Version": found.module,
                "CUDA": found.cuda,
                **({"Installed": "; ".join(installed)} if has_module else {}),
                "Stored": ", ".join(found.stored),
                "Managed by": found.manager,
            }
        )
    click.get_current_context().exit(0 if found.is_usable() else NOT_READY)
