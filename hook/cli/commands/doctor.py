import click

from hook import doctor
from hook.cli import output
from hook.cli.commands.driver import Seconds
from hook.doctor.findings import PROBLEM

_INDENT = " " * 21


@click.command("doctor")
@click.option(
    "--timeout",
    type=Seconds(least=1),
    default=20,
    show_default=True,
    metavar="SECONDS",
    help="For all the checks together.",
)
@output.json_option
@click.pass_context
def command(context: click.Context, timeout: float, as_json: bool) -> int:
    """Say what is wrong, and how to mend it.

    Exits with 1 when there is a problem. A warning alone does not count.
    """
    findings = []
    for finding in doctor.examine(context.meta.get("config", ""), timeout):
        findings.append(finding)
        if not as_json:
            output.print_line(f"{finding.status:<8} {finding.check:<11} {finding.message}")
            if finding.remedy:
                output.print_line(f"{_INDENT}fix: {finding.remedy}")
    is_healthy = all(finding.status != PROBLEM for finding in findings)
    if as_json:
        output.print_json({"healthy": is_healthy, "findings": findings})
    return 0 if is_healthy else 1
