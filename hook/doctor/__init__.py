"""`gpuhook doctor`. Each check runs in a child that can be abandoned, so that it ends on time."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import ctypes_nvml
from hook import log
from hook.config import Config, load_or_last_good
from hook.doctor import containers, driver, platforms, setup, store, xids
from hook.doctor.findings import AS_ROOT, OK, PROBLEM, UNKNOWN, WARNING, Finding
from hook.driver.platforms import is_discrete
from hook.errors import describe
from hook.record import plain

Check = Callable[[Config], Iterable[Finding]]

_OF_THE_MODULE: dict[str, Check] = {
    "driver": driver.check_state,
    "kernel-log": xids.check,
    "nouveau": driver.check_nouveau,
    "nodes": driver.check_nodes,
}
_OF_OTHER_PLATFORMS: dict[str, Check] = {
    "driver": platforms.check_state,
    "lists": platforms.check_lists,
}
_CHECKS: dict[str, Check] = {
    "store": store.check_store,
    "cgroup": setup.check_cgroup,
    "runtime": setup.check_runtime,
    "engines": setup.check_engines,
    "refusals": containers.check_refusals,
}
# Of the time that is left, so that checks which hang leave some for the others.
_SHARE = 1 / 3
# The last check needs its answer.
_NVML_SHARE = 0.9
# For ending a child, and for printing.
_MARGIN_SECONDS = 0.5


def examine(config_path: str, deadline: float) -> Iterator[Finding]:
    end = time.monotonic() + deadline - _MARGIN_SECONDS
    config = load_or_last_good(config_path)
    if config.fault:
        yield Finding("config", PROBLEM, describe(config.fault), "correct that file")
    elif config.warnings:
        yield Finding("config", WARNING, "; ".join(config.warnings), f"correct {config.path}")
    else:
        yield Finding("config", OK, config.path or "there is no file, so the defaults apply")
    first, check_gpus = (
        (_OF_THE_MODULE, driver.check_nvml)
        if is_discrete(config)
        else (_OF_OTHER_PLATFORMS, platforms.check_gpus)
    )
    for name, check in (first | _CHECKS).items():
        seconds = (end - time.monotonic()) * _SHARE
        yield from _isolated(name, partial(_only_looking, check, config), seconds)
    access = partial(_only_looking, containers.check_access, config)
    of_containers = _isolated("containers", access, (end - time.monotonic()) * _SHARE)
    seconds = (end - time.monotonic()) * _NVML_SHARE
    of_nvml = _isolated("nvml", partial(check_gpus, config, seconds), seconds)
    yield from of_nvml
    if any(one.check == "gpus" for one in of_nvml) and of_nvml[0].status != PROBLEM:
        # NVML's new answer may tell of a GPU that has failed, or is back.
        of_containers = _isolated("containers", access, (end - time.monotonic()) * _SHARE)
    yield from of_containers
    spec = partial(_only_looking, store.check_spec, config)
    yield from _isolated("cdi", spec, end - time.monotonic())


def _only_looking(check: Check, config: Config) -> Iterable[Finding]:
    log.Sinks.events = False
    return check(config)


def _isolated(name: str, check: Callable[[], Iterable[Finding]], seconds: float) -> list[Finding]:
    def collect() -> list[dict[str, str]]:
        log.Sinks.stderr = False
        try:
            return [plain(finding) for finding in check()]
        except PermissionError as error:
            return [plain(Finding(name, UNKNOWN, describe(error), AS_ROOT))]
        except Exception as error:
            return [plain(Finding(name, PROBLEM, describe(error)))]

    remedy = driver.HANG_REMEDY if name == "nvml" else "gpuhook doctor --timeout 120"
    if seconds <= 0:
        return [Finding(name, PROBLEM, "no time was left for this check", remedy)]
    try:
        return [Finding(**fields) for fields in ctypes_nvml.call_isolated(collect, seconds)]
    except ctypes_nvml.NvmlError as error:
        return [Finding(name, PROBLEM, f"the check failed: {error}", remedy)]
