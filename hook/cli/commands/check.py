import re

import click

from hook.cli import health, output
from hook.containers.attachment import labelled
from hook.containers.health import Health


@click.command("check")
@health.ids_argument
@health.roots_option
@output.json_option
def command(ids: tuple[str, ...], roots: tuple[str, ...], as_json: bool) -> int:
    """Tell whether running containers can use their GPUs.

    Exits with 1 when one cannot, or could not be examined.
    """
    _, examined = health.examine(ids, roots)
    if as_json:
        output.print_json({"containers": [health.as_document(one) for one in examined]})
    elif examined:
        _print(examined)
    else:
        output.print_line("No running container has a GPU.")
    return int(any(one.status != "ok" for one in examined))


def _print(examined: list[Health]) -> None:
    rows = []
    for one in examined:
        container = one.container
        gpus = [node.path for node in one.granted if re.fullmatch(r"/dev/nvidia\d+", node.path)]
        names = " ".join(path.removeprefix("/dev/") for path in gpus)
        if not one.facts.has_numbered_nodes:
            names = " ".join(label for label, _ in labelled(one.grant.devices, one.facts))
        rows.append((health.short_id(container), container.name, container.pid, names, one.status))
    output.print_table(("Container", "Name", "PID", "GPUs", "Access"), rows)
    for one in examined:
        where = f"{one.container.title}, in cgroup {one.container.cgroup.path},"
        for problem in one.problems:
            output.print_line(f"{where} {problem.message}; {problem.remedy}")
        if one.problem:
            output.print_line(f"{where} could not be examined: {one.problem}")
