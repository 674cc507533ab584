"""How `driver prepare` and the driver manager show what they came to."""

from hook import log
from hook.cli import output
from hook.upgrade import decision, holders
from hook.upgrade.freeing import Outcome

EXIT_STATUS = {
    decision.REUSE: 0,
    decision.INSTALL: 0,
    decision.UNLOAD: 0,
    decision.HOST_MANAGED: 3,
    decision.BUSY: 4,
}


def show(outcome: Outcome) -> None:
    output.print_line(f"{outcome.verdict}: {outcome.message}")
    if outcome.verdict == decision.BUSY:
        output.print_line()
        show_holders(outcome.holders)


def show_holders(found: holders.Holders) -> None:
    if found.processes:
        rows = [
            (it.pid, it.name, (it.container or "")[:12], it.pod, it.unit, ",".join(it.devices))
            for it in found.processes
        ]
        output.print_table(("PID", "Name", "Container", "Pod", "Unit", "Devices"), rows)
    else:
        output.print_line("No process holds the driver.")
    output.print_line()
    modules = [(it.name, it.references, ",".join(it.used_by)) for it in found.modules]
    output.print_table(("Module", "References", "Used by"), modules)
    if found.unreadable:
        log.report(f"warning: {found.unreadable} processes could not be read; run this as root")
