"""`driver-manager uninstall_driver`, as the GPU Operator starts it in its driver pod."""

import os

import click

from hook import config, log
from hook.cli import verdicts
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
    # A broken file must not leave the node without a driver.
    settings = config.load_or_last_good(click.get_current_context().meta.get("config", ""))
    if settings.fault:
        log.report(f"warning: {settings.fault}")
    outcome = manager.run(settings, given)
    verdicts.show(outcome)
    return verdicts.EXIT_STATUS[outcome.verdict]
