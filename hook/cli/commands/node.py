import json
import os
import signal
import sys
import time

import click

from hook import log
from hook.cli.help import Group
from hook.node import enter, setup
from hook.node.bundles import Bundles

DIRECTORY = "/opt/gpuhook"
VALIDATIONS = "/run/nvidia/validations"
API_SECONDS = 60


class NodeGroup(Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # The image's /usr/bin/driver-manager has `gpuhook node` for its interpreter.
        return super().get_command(ctx, os.path.basename(cmd_name))


def _absolute(_: click.Context, __: click.Parameter, path: str) -> str:
    if path and not (path.startswith("/") and path.isprintable() and not {*'"\\*?[%'} & {*path}):
        raise click.BadParameter("give a plain absolute path.")
    return path and os.path.normpath(path)


def _ready_file(context: click.Context, option: click.Parameter, path: str) -> str:
    path = _absolute(context, option, path)
    # `helm upgrade --reuse-values` brings such a path along, so it is no error.
    if os.path.dirname(path).removeprefix("/var") == VALIDATIONS:
        log.report(f"{path} is left to the GPU Operator's validator, which owns it")
        return ""
    return path


def _object_name(_: click.Context, __: click.Parameter, text: str) -> tuple[str, str] | None:
    namespace, _slash, name = text.partition("/")
    if text and not (namespace and name and "/" not in name):
        raise click.BadParameter("give NAMESPACE/NAME.")
    return (namespace, name) if text else None


directory_option = click.option(
    "--directory",
    metavar="DIR",
    default=DIRECTORY,
    show_default=True,
    envvar="GPUHOOK_DIRECTORY",
    callback=lambda context, option, path: _absolute(context, option, path or "."),
    help="Where the node keeps gpuhook.",
)
ready_file_option = click.option(
    "--ready-file",
    metavar="FILE",
    default="",
    callback=_ready_file,
    help="A file that is kept while the driver is usable.",
)
on_node_option = click.option("--on-node", is_flag=True, hidden=True)


@click.group("node", cls=NodeGroup)
def command() -> None:
    """What gpuhook's Kubernetes pods run. In a pod they need hostPID and privileges."""


@command.command()
@directory_option
@ready_file_option
@click.option("--engine", "engines", metavar="NAME", multiple=True, help="As for install.")
@click.option("--set-as-default", is_flag=True, help="As for install. Left out, it is undone.")
@click.option("--enable-cdi", is_flag=True, help="As for install.")
@click.option("--link-dir", metavar="DIR", default="", callback=_absolute, help="As for install.")
@on_node_option
@click.argument("watch_options", nargs=-1, metavar="[-- WATCH_OPTIONS]")
def run(
    directory: str,
    ready_file: str,
    engines: tuple[str, ...],
    set_as_default: bool,
    enable_cdi: bool,
    link_dir: str,
    on_node: bool,
    watch_options: tuple[str, ...],
) -> None:
    """Install gpuhook on this pod's node, and then watch. Ending it undoes nothing."""
    options = [f"--engine={name}" for name in engines] + ["--set-as-default"] * set_as_default
    options += ["--enable-cdi"] * enable_cdi + [f"--link-dir={link_dir}"] * bool(link_dir)
    ready = f"--ready-file={ready_file}"
    if not on_node:
        again = ["node", "run", "--on-node", f"--directory={directory}", ready, *options]
        enter.continue_on_node(directory, [*again, "--", *watch_options])
    bundle = enter.own_bundle()
    setup.take_turn()
    if not set_as_default:
        options.append("--restore-default")
    setup.install(Bundles(directory), bundle, options)
    program = str(bundle / "bin/gpuhook")
    os.execv(program, [program, "watch", ready, *watch_options])


@command.command(context_settings={"ignore_unknown_options": True})
@directory_option
@click.argument("options", nargs=-1, type=click.UNPROCESSED, metavar="PREPARE_OPTIONS")
def prepare(directory: str, options: tuple[str, ...]) -> None:
    """Run `gpuhook driver prepare --evict` on this pod's node."""
    enter.continue_on_node(directory, ["driver", "prepare", "--evict", *options])


@command.command("driver-manager", hidden=True)
@directory_option
@click.argument("verb", type=click.Choice(["uninstall_driver"]))
@on_node_option
def driver_manager(directory: str, verb: str, on_node: bool) -> None:
    """Make way for the GPU Operator's driver container."""
    from hook.cli.driver_manager import uninstall_driver

    click.get_current_context().exit(uninstall_driver(directory, on_node))


@command.command()
@directory_option
@ready_file_option
@click.option(
    "--unless-daemonset",
    "daemonset",
    metavar="NAMESPACE/NAME",
    default="",
    callback=_object_name,
    help="Do nothing if this exists, as it does once the chart is installed again.",
)
@on_node_option
def uninstall(
    directory: str, ready_file: str, daemonset: tuple[str, str] | None, on_node: bool
) -> None:
    """Take gpuhook off the node. It also runs on the node itself."""
    if daemonset:
        from hook.kube import daemonsets
        from hook.kube.api import Api

        if daemonsets.find(Api(log.report), *daemonset, time.monotonic() + API_SECONDS):
            log.report(f"the DaemonSet {'/'.join(daemonset)} exists, so gpuhook stays")
            return
    if not on_node:
        options = ["--on-node", f"--directory={directory}", f"--ready-file={ready_file}"]
        enter.continue_on_node(directory, ["node", "uninstall", *options])
    setup.take_turn()
    setup.uninstall(Bundles(directory), enter.own_bundle(), ready_file)


@command.command("nvidia-toolkit", hidden=True)
@click.option("--stage", type=click.Choice(["pod", "node", "resident"]), default="pod", hidden=True)
def nvidia_toolkit(stage: str) -> None:
    """Be the GPU Operator's toolkit. Its variables say how."""
    from hook.cli import nvidia_toolkit

    nvidia_toolkit.run(stage)


@command.command("await", hidden=True)
@click.option("--timeout", type=click.IntRange(1, 86400), required=True)
@click.argument("daemonset", callback=_object_name)
def await_daemonset(timeout: int, daemonset: tuple[str, str]) -> None:
    """Wait until the DaemonSet that uninstalls has done so on every node."""
    from hook.kube import daemonsets
    from hook.kube.api import Api

    daemonsets.wait_until_ready(Api(log.report), *daemonset, timeout)


@command.command(hidden=True)
def idle() -> None:
    """A DaemonSet's pod needs a container that stays."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    signal.sigwait([signal.SIGTERM])


@command.command("post-events", hidden=True)
def post_events() -> None:
    """For `gpuhook watch`, which sends a JSON list of [reason, message, warning]."""
    from hook.kube import events, identity
    from hook.kube.api import Api

    api, deadline = Api(log.report), time.monotonic() + API_SECONDS
    for reason, message, warning in json.load(sys.stdin):
        events.post(api, identity.node_name(), reason, message, warning, deadline)
