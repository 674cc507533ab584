from __future__ import annotations

import click

from hook.cli import injection, options, output, plans
from hook.cli.running import settings


@click.command("configure")
@click.argument("rootfs")
@click.option("-p", "--pid", type=click.IntRange(1), required=True, help="Its first process.")
@options.device_option(None)
@options.capabilities_option("compute,utility")
@click.option("-r", "--require", metavar="EXPR", multiple=True, help="As in NVIDIA_REQUIRE_*.")
@click.option("--no-cgroups", is_flag=True, help="Write no device rules.")
@output.json_option
def command(
    rootfs: str,
    pid: int,
    device_lists: tuple[str, ...],
    capabilities: str,
    require: tuple[str, ...],
    no_cgroups: bool,
    as_json: bool,
) -> None:
    """Give GPUs to a container that has not yet switched to its root, ROOTFS."""
    config = settings()
    config = config.replace(no_cgroups=config.no_cgroups or no_cgroups)
    chosen = options.parse_capabilities(capabilities, config)
    request = injection.make_request(config, device_lists, chosen, require)
    plan = injection.configure(request, pid, rootfs, config)
    if as_json:
        output.print_json({"plan": plan and plans.as_document(plan)})
    elif plan:
        plans.print_devices(plan)
