"""Checks of what gpuhook makes from the driver: the store, the firmware and the CDI spec."""

import os
import time
from collections.abc import Iterator

from hook import cdi
from hook.cdi import publish
from hook.config import Config
from hook.doctor.findings import OK, PROBLEM, UNKNOWN, WARNING, Finding
from hook.driver import platforms
from hook.driver.facts import Driver
from hook.driver.gpus import cache, survey
from hook.driver.store import firmware, manifest, verify

_REFRESH = "gpuhook refresh"
_READING_SECONDS = 3


def check_store(config: Config) -> Iterator[Finding]:
    if not (current := platforms.observe(config, read_only=True).files):
        return
    if firmware.missing(current):
        message = f"the kernel cannot find the GSP firmware of {current.version}"
        yield Finding("firmware", PROBLEM, f"{message}, so an idle GPU fails", _REFRESH)
    if not (stocked := manifest.read_current(config, current.version)):
        return
    if not stocked.is_stored:
        if config.store and stocked.is_keepable:
            message = f"{config.store} is not in use, so an upgrade would stop GPU containers"
            yield Finding("store", WARNING, message, f"{_REFRESH}, which gives the cause")
        return
    end, damaged, count = time.monotonic() + _READING_SECONDS, [], 0
    for file, is_sound in verify.examine(stocked):
        damaged += [file.path] * (not is_sound)
        count += 1
        if time.monotonic() > end:
            break
    if damaged:
        yield Finding("store", PROBLEM, f"damaged: {', '.join(damaged)}", _REFRESH)
    elif count < len(stocked.files):
        message = f"there was time to verify {count} of {len(stocked.files)} files"
        yield Finding("store", UNKNOWN, message, f"{_REFRESH}, which verifies them all")
    else:
        yield Finding("store", OK, f"all {count} files are sound")


def check_spec(config: Config) -> Iterator[Finding]:
    current, known = platforms.observe(config, read_only=True).files, cache.read()
    if not publish.is_published():
        if os.path.exists(survey.SPEC_PENDING):
            yield Finding("cdi", PROBLEM, "there is no spec until NVML answers", _REFRESH)
    elif not current or not known or known.doubt():
        yield Finding("cdi", UNKNOWN, f"{cdi.SPEC_PATH} cannot be compared with the GPUs now")
    elif names := publish.differences(Driver(current, known), config):
        shown = ", ".join(names[:6]) + ", ..." * (len(names) > 6)
        yield Finding("cdi", PROBLEM, f"{cdi.SPEC_PATH} is wrong about {shown}", _REFRESH)
    else:
        yield Finding("cdi", OK, f"{cdi.SPEC_PATH} has the GPUs as they are")
