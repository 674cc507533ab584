import os

import click

from hook import cdi
from hook.cdi.publish import withdraw
from hook.cli import changes
from hook.cli.output import print_line
from hook.engines import install_record, setup
from hook.engines.links_and_units import LinksAndUnits


@click.command("uninstall")
@changes.engine_option("all that call gpuhook")
@changes.shared_options
def command(
    names: tuple[str, ...], dry_run: bool, no_restart: bool, force_restart: bool, as_json: bool
) -> None:
    """Undo what install did.

    A file comes back byte for byte. If it has been edited since, only gpuhook's part is removed.
    Entries that the install record does not know are found by what they call.
    """
    restart = changes.restart_policy(no_restart, force_restart)
    # `nvidia-ctk runtime configure` for a rootless engine keeps a record of the user's own.
    if not dry_run and not install_record.InstallRecord(install_record.default_directory()).parts:
        setup.require_root("uninstall")
    with setup.locked_record(dry_run) as record:
        had_record = bool(record.installed)
        planned = setup.plan_removal(names, record, restart)
        if not dry_run:
            setup.carry_out(planned, record, restart)
        # With no record, only the host's own turn shows that the last engine has gone.
        is_last = not names or any(change.engine.name == LinksAndUnits.name for change in planned)
        is_over = (is_last or had_record) and not record.installed
        is_withdrawn = not dry_run and os.geteuid() == 0 and is_over and withdraw()
    changes.show(planned, as_json, dry_run, removed_spec=cdi.SPEC_PATH if is_withdrawn else None)
    if is_withdrawn and not as_json:
        print_line(f"driver: removed {cdi.SPEC_PATH}")
    elif not planned and not as_json:
        print_line("Nothing to undo: no engine calls gpuhook.")
