import os

import click

from hook import files, log
from hook.cli.commands.driver import Seconds
from hook.cli.output import print_line
from hook.doctor import report
from hook.errors import InputError, quote


@click.command("report")
@click.option("-o", "--output", metavar="FILE", required=True, help="A .tar.gz to write.")
@click.option(
    "--timeout",
    type=Seconds(least=3),
    default=30,
    show_default=True,
    metavar="SECONDS",
    help="For the whole report.",
)
@click.pass_context
def command(context: click.Context, output: str, timeout: float) -> None:
    """Write one archive for a bug report.

    It has the doctor's findings, the settings, versions, events, the GPU containers and the
    kernel's NVRM lines. It has no container's environment or command line.
    """
    path = os.path.realpath(output)
    if (os.path.exists(path) and not os.path.isfile(path)) or not os.access(
        os.path.dirname(path), os.W_OK
    ):
        raise InputError(
            f"{quote(output)} cannot be written", "name a file in a directory of yours"
        )
    config = context.meta.get("config", "")
    archive, gaps = report.collect(["--config", config] * bool(config), timeout)
    # Under sudo it is for the user, who is to read it and send it.
    ids = [os.environ.get(name, "") for name in ("SUDO_UID", "SUDO_GID")]
    is_for_user = os.geteuid() == 0 and all(one.isdecimal() for one in ids)
    files.write_atomic(path, archive, 0o600, (int(ids[0]), int(ids[1])) if is_for_user else None)
    for gap in gaps:
        log.report(f"warning: the report lacks {gap}")
    print_line(
        f"Wrote {output}. It names this host's GPUs and containers, so read it before you send it."
    )
