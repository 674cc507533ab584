from typing import Any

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
def command(rootfs: str, pid: int, as_json: bool, **flags: Any) -> None:
    """Give GPUs to a container that has not yet switched to its root, ROOTFS."""
    plan = injection.configure(flags, pid, rootfs, settings())
    if as_json:
        output.print_json({"plan": plan and plans.as_document(plan)})
    elif plan:
        plans.print_devices(plan)
