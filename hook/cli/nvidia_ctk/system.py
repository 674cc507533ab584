import os

import click

from hook import files
from hook.cli import running
from hook.cli.output import print_line
from hook.config import Config
from hook.driver import kernel, modprobe, module_nodes, nodes, platforms
from hook.driver.nodes import HostNodes, Node
from hook.engines import disk
from hook.errors import InputError, UnavailableError

_MODULES = ("nvidia", "nvidia-uvm", "nvidia-modeset")
_NODE_PREFIXES = ("/dev/nvidia", "/dev/nvidia-caps/", "/dev/nvidia-caps-imex-channels/")
_dry_run = click.option("--dry-run", is_flag=True, help="Say what would be done.")
_load = click.option("--load-kernel-modules", "load", is_flag=True, help="Run modprobe first.")
_root = click.option("--driver-root", "--root", "root", default="/", help="Where dev/ is.")


@click.group("system")
def group() -> None:
    """Make device nodes and links on the host."""


@group.command("create-device-nodes")
@click.option("--control-devices", is_flag=True, help="nvidiactl, nvidia-modeset and nvidia-uvm*.")
@_root
@click.option("--dev-root", help="Where dev/ is, if not in the driver root.")
@_load
@_dry_run
def create_device_nodes(
    control_devices: bool, root: str, dev_root: str | None, load: bool, dry_run: bool
) -> None:
    """Make the driver's control nodes, or mend those with wrong numbers."""
    if not control_devices:
        raise click.UsageError("Say which nodes to make, with --control-devices.")
    root = os.path.abspath(dev_root or root)
    _make_nodes(_control_nodes(_prepare(root, load, dry_run)), root, dry_run)


@group.command("create-dev-char-symlinks")
@click.option("--dev-char-path", "directory", default="/dev/char", help="Default: /dev/char.")
@_root
@click.option("--create-all", is_flag=True, help="Also for nodes that do not exist yet.")
@click.option("--create-device-nodes", "make_nodes", is_flag=True, help="Make the control nodes.")
@_load
@_dry_run
def create_dev_char_symlinks(
    directory: str, root: str, create_all: bool, make_nodes: bool, load: bool, dry_run: bool
) -> None:
    """Link MAJOR:MINOR to each of the driver's nodes. gpuhook itself does so at each start."""
    root = os.path.abspath(root)
    host = _prepare(root, load, dry_run)
    if make_nodes:
        _make_nodes(_control_nodes(host), root, dry_run)
    found = [node for prefix in _NODE_PREFIXES for node in host.nodes_named(prefix)]
    possible = _possible_nodes(host) if create_all else []
    for name, node in {f"{node.major}:{node.minor}": node for node in possible + found}.items():
        path = os.path.abspath(f"{directory}/{name}")
        link = disk.Link(root.rstrip("/") + node.path)
        if os.path.realpath(path) == os.path.realpath(link.target):
            continue
        if dry_run:
            print_line(f"would link {path} to {link.target}")
        else:
            disk.write(path, link, is_link=True)


def _prepare(root: str, load: bool, dry_run: bool) -> HostNodes:
    settings: Config = running.settings(read_only=dry_run).replace(dev_root=root)
    platforms.require_discrete(settings, "`nvidia-ctk system`", "it makes its own nodes")
    if not dry_run and os.geteuid() != 0:
        raise InputError("making device nodes and links needs root", "run this with sudo")
    for module in _MODULES if load and not dry_run else ():
        modprobe.load(module)
    return HostNodes(settings, root)


def _control_nodes(host: HostNodes) -> list[Node]:
    if not kernel.init_state():
        raise UnavailableError("the nvidia module is not loaded", "add --load-kernel-modules")
    return [node for group in module_nodes.control_nodes(host).values() for node in group]


def _possible_nodes(host: HostNodes) -> list[Node]:
    """A GPU takes the lowest free minor."""
    minors = range(len(kernel.bus_ids()))
    return [
        *_control_nodes(host),
        *(module_nodes.gpu_node(host, minor) for minor in minors),
        *module_nodes.possible_mig_nodes(
            host, "config", "monitor", *(f"gpu{one}" for one in minors)
        ),
    ]


def _make_nodes(wanted: list[Node], root: str, dry_run: bool) -> None:
    directory = os.path.join(root, "dev")
    for node in wanted:
        if node.source:
            continue
        name = os.path.basename(node.path)
        if dry_run:
            print_line(f"would make {directory}/{name} ({node.major}:{node.minor})")
            continue
        files.make_directories(directory)
        with files.Descriptor(os.open(directory, os.O_PATH)) as parent:
            nodes.make_node(node, parent, name)
