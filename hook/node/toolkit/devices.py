"""The control nodes and the management spec, which follow the driver."""

import os

from hook import files, log
from hook.cdi import management
from hook.config import Config
from hook.driver import kernel, module_nodes, nodes
from hook.node.toolkit.variables import Wishes


def keep(wishes: Wishes, config: Config) -> None:
    """Cheap, and asks nothing of NVML. With no driver, what is there stays."""
    if kernel.init_state() != "live":
        return
    if wishes.makes_nodes:
        _make_control_nodes(wishes.dev_root, config)
    found = management.nodes(config, wishes.driver_root) if wishes.has_spec else []
    if found and management.publish(wishes.spec_directory, wishes.spec_kind, found):
        log.report(f"wrote {management.path_of(wishes.spec_directory, wishes.spec_kind)}")


def _make_control_nodes(dev_root: str, config: Config) -> None:
    """The device plugin's specs name them there, and a driver container may not have made them."""
    directory = os.path.join(dev_root, "dev")
    if not os.path.isdir(directory):
        return  # The driver's root is not mounted just now.
    there = nodes.HostNodes(config.replace(dev_root=dev_root), dev_root)
    for group in module_nodes.control_nodes(there).values():
        for node in (node for node in group if not node.source):
            with files.Descriptor(os.open(directory, os.O_PATH)) as parent:
                nodes.make_node(node, parent, os.path.basename(node.path))
