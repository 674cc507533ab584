import os
import signal

import click

from hook import paths
from hook.cli.output import json_option, print_fields, print_json
from hook.errors import InputError
from hook.record import plain


@click.command("watch")
@click.option(
    "--interval",
    type=click.IntRange(1, 86400),
    metavar="SECONDS",
    default=60,
    show_default=True,
    help="The longest time between two rounds.",
)
@click.option(
    "--listen",
    metavar="ADDRESS:PORT",
    default="127.0.0.1:9412",
    show_default=True,
    help="Where to serve /metrics and /healthz, or `off`.",
)
@click.option("--events", is_flag=True, help="Post Kubernetes Events on the node NODE_NAME.")
@click.option(
    "--ready-file", metavar="FILE", default="", help="Keep this file while the driver is usable."
)
@click.option("--once", is_flag=True, help="Do one round, say what it found, and end.")
@json_option
@click.pass_context
def command(
    context: click.Context,
    interval: int,
    listen: str,
    events: bool,
    ready_file: str,
    once: bool,
    as_json: bool,
) -> None:
    """Keep the store and the CDI spec fresh, repair lost access, and serve metrics.

    A round is run when the driver's modules or devices change, and on a timer. Container starts
    never depend on it.
    """
    if as_json and not once:
        raise click.UsageError("--json needs --once.")
    if once and (events or ready_file):
        raise click.UsageError("--once posts no Events and keeps no ready file.")
    if paths.is_rootless():
        raise InputError("watch changes the store and containers' cgroups", "run it as root")
    if once:
        context.exit(_once(as_json))

    from hook.kube import identity
    from hook.resident import server
    from hook.watch import loop

    address = None if listen == "off" else server.parse_address(listen)
    if events:
        identity.node_name()
    named = context.meta.get("config")
    options = [f"--config={os.path.abspath(named)}"] if named else []
    watch = loop.Watch(options, ready_file and os.path.abspath(ready_file), events)
    # The directory that it was started in may be in a driver root.
    os.chdir("/")
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    if address:
        server.Server(address, watch.scrape, watch.is_ready).start()
    watch.run(interval)


def _once(as_json: bool) -> int:
    from hook.cli import cdi_output, running
    from hook.watch import rounds

    outcome = rounds.run(running.settings(), cdi_output.named_config())
    if as_json:
        print_json(plain(outcome))
    else:
        print_fields(
            {
                "Driver": f"{outcome.state}: {outcome.message}",
                "Repaired": ", ".join(outcome.repaired),
                "Errors": "; ".join(outcome.errors),
            }
        )
    return 1 if outcome.errors else 0
