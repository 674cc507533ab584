import click

from hook import log
from hook.cli import injection, output
from hook.cli.running import settings
from hook.driver.gpus import inventory


@click.command("info")
@output.json_option
def command(as_json: bool) -> None:
    """Show the driver and its GPUs."""
    driver = injection.query_driver(settings(), migs=True)
    files, found = driver.files, driver.inventory
    if found.source != inventory.NVML:
        log.report(f"warning: NVML failed ({found.reason}); this list is from procfs")
    if as_json:
        versions = {"version": files.version, "cuda": files.cuda, "root": files.root}
        output.print_json({"driver": versions, "source": found.source, "gpus": found.gpus})
        return
    output.print_fields({"Driver": files.version, "CUDA": files.cuda, "Root": files.root})
    output.print_line()
    rows: list[tuple[object, ...]] = []
    for gpu in found.gpus:
        node = None if gpu.minor is None else f"/dev/nvidia{gpu.minor}"
        rows.append((gpu.index, node, gpu.model, gpu.uuid, gpu.bus_id, gpu.architecture))
        rows += [(f"{gpu.index}:{mig.index}", "", "MIG", mig.uuid, "", "") for mig in gpu.migs]
    output.print_table(("Index", "Node", "Model", "UUID", "Bus", "Arch"), rows)
    for gpu in found.gpus:
        if gpu.fault:
            output.print_line(f"{gpu.label()} {gpu.fault}; run `gpuhook doctor`")
