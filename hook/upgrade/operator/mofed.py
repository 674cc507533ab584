"""Waiting for Mellanox's driver, against which the driver container builds nvidia-peermem."""

import os
import time

from hook import log
from hook.driver import kernel
from hook.upgrade.operator import pci

# Written by the Network Operator's driver container.
READY_FILE = "/run/mellanox/drivers/.driver-ready"
HOST_MODULE = "mlx5_core"
POLL_SECONDS = 1.0
REMINDER_SECONDS = 60.0


def wait(is_hosts: bool) -> None:
    """With no limit, since a driver that is built without it would lack GPUDirect RDMA."""
    if not pci.made_by(pci.MELLANOX):
        return
    awaited = f"the module {HOST_MODULE}" if is_hosts else READY_FILE
    reminder = time.monotonic()
    while not (
        kernel.init_state(HOST_MODULE) == "live" if is_hosts else os.path.exists(READY_FILE)
    ):
        if time.monotonic() >= reminder:
            log.report(f"waiting for MOFED: {awaited} is not there yet")
            reminder += REMINDER_SECONDS
        time.sleep(POLL_SECONDS)
