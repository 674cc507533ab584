from __future__ import annotations

import os

import click

from hook import cdi, places
from hook.cdi.refresh import withdraw
from hook.cli import changes
from hook.cli.output import print_line
from hook.engines import ledger, setup


@click.command("uninstall")
@changes.engine_option("all that install set up")
@changes.shared_options
def command(
    names: tuple[str, ...], dry_run: bool, no_restart: bool, force_restart: bool, as_json: bool
) -> None:
    """Undo what install did.

    A file comes back byte for byte. If it has been edited since, only gpuhook's part is removed.
    """
    restart = changes.restart_policy(no_restart, force_restart)
    if dry_run:
        places.change_nothing()
    # `nvidia-ctk runtime configure` for a rootless engine keeps a record of the user's own.
    if not ledger.Ledger(ledger.default_directory()).parts:
        setup.require_root("uninstall")
    with setup.opened_ledger() as record:
        planned = setup.plan_removal(names, record)
        if not dry_run:
            setup.carry_out(planned, record, restart)
        is_withdrawn = not dry_run and os.geteuid() == 0 and not record.installed and withdraw()
    changes.show(planned, as_json, removed_spec=cdi.SPEC_PATH if is_withdrawn else None)
    if is_withdrawn and not as_json:
        print_line(f"driver: removed {cdi.SPEC_PATH}")
    elif not planned and not as_json:
        print_line("Nothing to undo: the install record has no such engine.")
