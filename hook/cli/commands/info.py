import click

from hook import log
from hook.cli import injection, output
from hook.cli.running import settings
from hook.driver import platforms
from hook.driver.facts import Wanted
from hook.driver.platforms import discrete


@click.command("info")
@output.json_option
def command(as_json: bool) -> None:
    """Show the driver and its GPUs."""
    config = settings()
    driver, platform = injection.query_driver(config, migs=True), platforms.current(config)
    files, found = driver.files, driver.inventory
    if shortfall := found.shortfall():
        log.report(f"warning: {shortfall}")
    if as_json:
        versions = {"version": files.version, "cuda": files.cuda, "root": files.root}
        output.print_json(
            {
                "platform": platform.NAME,
                "driver": versions,
                "source": found.source,
                "gpus": found.gpus,
            }
        )
        return
    fields = {"Driver": files.version, "CUDA": files.cuda, "Root": files.root}
    nodes = {gpu.key(): f"/dev/nvidia{gpu.minor}" for gpu in found.gpus if gpu.minor is not None}
    if platform is not discrete:
        fields = {"Platform": platform.NAME, **fields}
        each_gpu = platform.devices(config, driver, Wanted(found.gpus)).gpus
        nodes |= {key: own.node.path for key, own in each_gpu.items()}
    output.print_fields(fields)
    output.print_line()
    rows: list[tuple[object, ...]] = []
    for gpu in found.gpus:
        node = nodes.get(gpu.key())
        rows.append((gpu.index, node, gpu.model, gpu.uuid, gpu.bus_id, gpu.architecture))
        rows += [(f"{gpu.index}:{mig.index}", "", "MIG", mig.uuid, "", "") for mig in gpu.migs]
    output.print_table(("Index", "Node", "Model", "UUID", "Bus", "Arch"), rows)
    for gpu in found.gpus:
        if gpu.fault:
            output.print_line(f"{gpu.label()} {gpu.fault}; run `gpuhook doctor`")
