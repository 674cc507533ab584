from __future__ import annotations

import click

from hook import log
from hook.cli import output
from hook.cli.running import for_query, settings
from hook.driver import inventory, ready_driver
from hook.plan.selection import label


@click.command("info")
@output.json_option
def command(as_json: bool) -> None:
    """Show the driver and its GPUs."""
    driver = ready_driver(for_query(settings()))
    libraries, found = driver.libraries, driver.inventory
    if found.source != inventory.NVML:
        log.to_stderr(f"gpuhook: warning: NVML failed ({found.reason}); this list is from procfs")
    if as_json:
        versions = {"version": libraries.version, "cuda": libraries.cuda, "root": libraries.root}
        output.print_json({"driver": versions, "source": found.source, "gpus": found.gpus})
        return
    output.print_fields(
        {"Driver": libraries.version, "CUDA": libraries.cuda, "Root": libraries.root}
    )
    output.print_line()
    rows: list[tuple[object, ...]] = []
    for gpu in found.gpus:
        node = None if gpu.minor is None else f"/dev/nvidia{gpu.minor}"
        rows.append((gpu.index, node, gpu.model, gpu.uuid, gpu.bus_id, gpu.architecture))
        rows += [(f"{gpu.index}:{mig.index}", "", "MIG", mig.uuid, "", "") for mig in gpu.migs]
    output.print_table(("Index", "Node", "Model", "UUID", "Bus", "Arch"), rows)
    for gpu in found.gpus:
        if gpu.fault:
            output.print_line(f"{label(gpu)} {gpu.fault}; run `gpuhook doctor`")
