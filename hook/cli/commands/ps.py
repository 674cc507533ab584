import click

from hook.cli import health, output
from hook.containers import discovery, observation
from hook.containers.facts import Facts, is_gpu
from hook.containers.health import Health
from hook.driver.nodes import Node

_MEMORY_MAJOR = 1


@click.command("ps")
@health.ids_argument
@click.option("-a", "--all", "with_others", is_flag=True, help="Also those with no GPU.")
@health.roots_option
@output.json_option
def command(ids: tuple[str, ...], with_others: bool, roots: tuple[str, ...], as_json: bool) -> None:
    """Show which running container has which GPU."""
    _, examined = health.examine(() if with_others else ids, roots)
    if with_others:
        known = {one.container.cgroup.path: one for one in examined}
        everyone = discovery.running(roots)
        named = {one.cgroup.path: one for word in ids for one in discovery.matching(word, everyone)}
        examined = [
            known.get(one.cgroup.path) or Health(one, Facts())
            for one in (named.values() or everyone)
        ]
    examined.sort(key=lambda one: one.container.name or one.container.id)
    users = [observation.users(one.container, _gpu_nodes(one)) for one in examined]
    if as_json:
        documents = [
            {**health.as_document(one), "users": [*map(vars, processes)]}
            for one, processes in zip(examined, users, strict=True)
        ]
        output.print_json({"containers": documents})
    elif examined:
        headings = ("Name", "Container", "GPUs", "Driver", "In use", "Health")
        output.print_table(headings, map(_row, examined, map(bool, users)))
    else:
        output.print_line(f"No running container {'was found' if with_others else 'has a GPU'}.")


def _gpu_nodes(one: Health) -> list[Node]:
    """On a Jetson some of the listed nodes are only other names for /dev/null."""
    if not one.facts.has_numbered_nodes:
        return [node for node in one.granted if node.major != _MEMORY_MAJOR]
    return [*filter(is_gpu, one.granted)]


def _row(one: Health, is_in_use: bool) -> tuple[str, ...]:
    container = one.container
    gpus = health.gpus(one.grant.devices, one.facts)
    labels = [str(gpu["index"] or gpu["uuid"]) for gpu in gpus]
    return (
        container.name or health.short_id(container),
        health.short_id(container),
        ",".join(labels or [node.path for node in one.granted if is_gpu(node)]),
        one.seen.version,
        ("yes" if is_in_use else "no") if one.granted else "",
        one.status if one.granted or one.problem else "",
    )
