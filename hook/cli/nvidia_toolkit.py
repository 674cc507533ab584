"""`nvidia-toolkit`, which the GPU Operator's toolkit pod runs with no arguments."""

import os
import signal
import threading
import time
from typing import NoReturn

from hook import config, log
from hook.cli import changes
from hook.errors import GpuhookError, describe
from hook.node import enter, setup
from hook.node.toolkit import devices, install, pid_file, settings, variables
from hook.node.toolkit.variables import Wishes
from hook.node.toolkit_layout import Layout
from hook.resident import server
from hook.watch import loop

ROUND_SECONDS = 60
# The operator's pods restart soon after it has changed the MIG partitions.
DEVICES_SECONDS = 2
_AGAIN = ["node", "nvidia-toolkit", "--stage"]


def run(stage: str) -> None:
    wishes = variables.read(os.environ)
    address = None if wishes.listen == "off" else server.parse_address(wishes.listen)
    # Ending undoes nothing, so that a restart of the pod disturbs nothing.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    if stage == "pod":
        settings.text(wishes, config.Config().runtimes)  # Refused before the node is touched.
        enter.continue_on_node(Layout(wishes.root).home, [*_AGAIN, "node"])
    if stage == "resident":
        _stay(wishes, address)
    for warning in wishes.warnings:
        log.report(f"warning: {warning}")
    pid_file.take(wishes.pid_file)
    setup.take_turn(wait=False)
    changes.show(install.install(wishes, enter.own_bundle()), as_json=False, dry_run=False)
    log.report("the toolkit is in place")
    if wishes.stays:
        # A new process holds nothing of the driver's, and less memory.
        program = str(enter.own_bundle() / "bin/gpuhook")
        os.execv(program, [program, *_AGAIN, "resident"])


def _stay(wishes: Wishes, address: tuple[str, int] | None) -> NoReturn:
    os.chdir("/")
    watch = loop.Watch([], ready_file="", post_events=False)
    try:
        if address:
            server.Server(address, watch.scrape, watch.is_ready).start()
    except GpuhookError as error:
        log.report(f"warning: {error.cause}; for metrics, set GPUHOOK_LISTEN to another address")
    threading.Thread(target=_follow_devices, args=[wishes], daemon=True).start()
    watch.run(ROUND_SECONDS)


def _follow_devices(wishes: Wishes) -> None:
    told = ""
    while wishes.has_spec or wishes.makes_nodes:
        time.sleep(DEVICES_SECONDS)
        try:
            devices.keep(wishes, config.load_or_last_good(read_only=True))
            told = ""
        except (GpuhookError, OSError) as error:
            if describe(error) != told:
                log.report(f"warning: {describe(error)}")
            told = describe(error)
