import os

import click

from hook import cdi
from hook.cdi.publish import withdraw
from hook.cli import changes
from hook.cli.output import print_line
from hook.engines import install_record, setup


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
    # `nvidia-ctk runtime configure` for a rootless engine keeps a record of the user's own.
    if not dry_run and not install_record.InstallRecord(install_record.default_directory()).parts:
        setup.require_root("uninstall")
    with setup.locked_record(dry_run) as record:
        planned = setup.plan_removal(names, record)
        if not dry_run:
            setup.carry_out(planned, record, restart)
        is_withdrawn = not dry_run and os.geteuid() == 0 and not record.installed and withdraw()
    changes.show(planned, as_json, dry_run, removed_spec=cdi.SPEC_PATH if is_withdrawn else None)
    if is_withdrawn and not as_json:
        print_line(f"driver: removed {cdi.SPEC_PATH}")
    elif not planned and not as_json:
        print_line("Nothing to undo: the install record has no such engine.")
