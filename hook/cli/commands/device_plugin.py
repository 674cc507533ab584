import os
import sys
import time

import click

from hook import config, log, paths
from hook.cli.output import json_option, print_json, print_line, print_table
from hook.device_plugin import offer, settings
from hook.device_plugin.facts import Survey
from hook.device_plugin.settings import Settings
from hook.errors import InputError
from hook.record import plain

NODE_FILE = "/etc/gpuhook/device-plugin.yaml"
CHART_VARIABLE = "GPUHOOK_PLUGIN_CONFIG"


def _strategies(context: click.Context, option: click.Parameter, text: str) -> list[str]:
    choice = click.Choice(settings.LIST_STRATEGIES)
    return [choice(name, option, context) for name in text.replace(",", " ").split()]


@click.command("device-plugin")
@click.option(
    "--mig-strategy",
    type=click.Choice(settings.MIG_STRATEGIES),
    envvar="MIG_STRATEGY",
    help="How MIG devices are offered. Default: none.",
)
@click.option(
    "--device-list-strategy",
    metavar="NAMES",
    default="",
    envvar="DEVICE_LIST_STRATEGY",
    callback=_strategies,
    help=f"How a container gets its GPUs: some of {', '.join(settings.LIST_STRATEGIES)}. "
    "Default: the first two.",
)
@click.option(
    "--config-file",
    metavar="FILE",
    default="",
    envvar="CONFIG_FILE",
    help=f"Settings in the format of NVIDIA's plugin. Default: {NODE_FILE}, if it exists.",
)
@click.option(
    "--kubelet-socket",
    metavar="FILE",
    default="/var/lib/kubelet/device-plugins/kubelet.sock",
    show_default=True,
    envvar="KUBELET_SOCKET",
    help="Where the kubelet takes registrations.",
)
@click.option(
    "--interval",
    type=click.IntRange(1, 86400),
    metavar="SECONDS",
    default=60,
    show_default=True,
    help="The longest time between two surveys of the GPUs.",
)
@click.option(
    "--listen",
    metavar="ADDRESS:PORT",
    default="127.0.0.1:9413",
    show_default=True,
    help="Where to serve /metrics and /healthz, or `off`.",
)
@click.option("--events", is_flag=True, help="Post Kubernetes Events on the node NODE_NAME.")
@click.option(
    "--node-directory",
    metavar="DIR",
    default="",
    help="In a privileged pod with hostPID: enter the node, where `gpuhook node run` fills DIR.",
)
@click.option("--on-node", is_flag=True, hidden=True)
@click.option("--once", is_flag=True, help="Show what would be offered, and end.")
@json_option
@click.option("--survey", "is_child", is_flag=True, hidden=True)
@click.pass_context
def command(
    context: click.Context,
    mig_strategy: str | None,
    device_list_strategy: list[str],
    config_file: str,
    kubelet_socket: str,
    interval: int,
    listen: str,
    events: bool,
    node_directory: str,
    on_node: bool,
    once: bool,
    as_json: bool,
    is_child: bool,
) -> None:
    """Offer this node's GPUs to the kubelet, as nvidia.com/gpu.

    It takes the place of NVIDIA's device plugin, and goes on when NVML fails or a GPU is lost.
    """
    if as_json and not once:
        raise click.UsageError("--json needs --once.")
    if paths.is_rootless():
        raise InputError("the device plugin changes the store and the CDI spec", "run it as root")
    named = context.meta.get("config", "")
    if is_child:
        print_json(plain(_survey(named)))
        return
    if node_directory:
        _move_to_node(os.path.abspath(node_directory), on_node)
    chosen = _read_settings(config_file)
    chosen = chosen.replace(
        mig_strategy=mig_strategy or chosen.mig_strategy,
        list_strategies=device_list_strategy or chosen.list_strategies,
    )
    for warning in chosen.warnings:
        log.report(f"warning: {warning}")
    if once:
        context.exit(_show(_survey(named), chosen, as_json))

    import asyncio

    from hook.device_plugin import plugin
    from hook.kube import identity
    from hook.resident import server

    address = None if listen == "off" else server.parse_address(listen)
    if events:
        identity.node_name()
    options = [f"--config={os.path.abspath(named)}"] if named else []
    plugin.take_turn()
    resident = plugin.Plugin(chosen, os.path.abspath(kubelet_socket), events)
    # The directory that it was started in may be in a driver root.
    os.chdir("/")
    if address:
        server.Server(address, resident.metrics.render, resident.is_ready).start()
    asyncio.run(resident.run([*options, "device-plugin", "--survey"], interval))


def _move_to_node(directory: str, has_arrived: bool) -> None:
    if not has_arrived:
        from hook.node import enter

        enter.continue_on_node(directory, [*sys.argv[1:], "--on-node"])
    # Until then the chart's config.toml is missing, and a CDI spec would name no lasting hook.
    if not os.path.exists(link := f"{directory}/current"):
        log.report(f"waiting for gpuhook's other pod to make {link}")
        while not os.path.exists(link):
            time.sleep(0.5)


def _read_settings(config_file: str) -> Settings:
    """A node's own file wins over the chart's value, so that nodes can differ."""
    if config_file or os.path.lexists(NODE_FILE):
        return settings.read(config_file or NODE_FILE)
    if text := os.environ.get(CHART_VARIABLE):
        return settings.parse(os.fsencode(text), "the chart's `devicePlugin.config`")
    return Settings()


def _survey(named: str) -> Survey:
    from hook.cli import cdi_output
    from hook.device_plugin import survey

    return survey.take(config.load_or_last_good(named), cdi_output.named_config())


def _show(survey: Survey, chosen: Settings, as_json: bool) -> int:
    decided = offer.decide(survey, chosen, offer.Offer())
    notes = [*decided.notes, *survey.errors]
    rows = [
        {
            "resource": one.resource,
            "uuid": one.uuid,
            "numa_node": one.place.numa_node,
            "replicas": one.replicas or 1,
            "problem": one.problem,
        }
        for one in decided.devices
    ]
    if as_json:
        print_json({"devices": rows, "notes": notes})
    else:
        if rows:
            headings = ("RESOURCE", "UUID", "NUMA", "REPLICAS", "PROBLEM")
            print_table(headings, ([*row.values()] for row in rows))
        for note in notes:
            print_line(f"note: {note}")
    return 0 if any(not one.problem for one in decided.devices) else 1
