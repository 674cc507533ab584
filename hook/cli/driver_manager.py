"""`driver-manager uninstall_driver`, as the GPU Operator starts it in its driver pod."""

import os

from hook.cli import verdicts
from hook.cli.running import settings
from hook.kube import identity
from hook.node import enter
from hook.upgrade.operator import manager, variables


def uninstall_driver(directory: str, is_on_node: bool) -> int:
    # Bad input is refused before anything is copied to the node.
    given = variables.read(os.environ)
    identity.node_name()
    if not is_on_node:
        again = ["node", "driver-manager", "--on-node", "uninstall_driver"]
        enter.continue_on_node(directory, again)
    outcome = manager.run(settings(), given)
    verdicts.show(outcome)
    return verdicts.EXIT_STATUS[outcome.verdict]
