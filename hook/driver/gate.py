"""How whoever changes the driver makes GPU starts wait."""

from __future__ import annotations

import os
import time

from hook import files, paths
from hook.driver import kernel

# Whoever unloads the driver holds this lock, and new GPU starts wait meanwhile.
CHANGE_LOCK = f"{paths.SYSTEM_RUN_DIR}/driver-change.lock"
# Touched when a driver is about to be installed, so that starts wait for it.
EXPECTED_MARK = f"{paths.SYSTEM_RUN_DIR}/driver-expected"
EXPECTED_FOR_SECONDS = 1800


def is_changing() -> bool:
    try:
        fd = files.Descriptor(os.open(CHANGE_LOCK, os.O_RDONLY))
    except OSError:
        return False
    import fcntl

    with fd:
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def expect_driver() -> None:
    files.write_atomic(EXPECTED_MARK, b"")


def is_expected() -> bool:
    try:
        return abs(time.time() - os.stat(EXPECTED_MARK).st_mtime) < EXPECTED_FOR_SECONDS
    except OSError:
        return False


def expect_no_longer() -> None:
    """For when a start has found the driver: its next absence is no cause to wait."""
    if not is_changing() and kernel.init_state() == "live":
        files.remove(EXPECTED_MARK)
