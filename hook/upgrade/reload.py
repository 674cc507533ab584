"""Taking up the driver that the host's packages have brought, with no reboot."""

from collections.abc import Sequence

from hook import files, jsonio, log, paths
from hook.cdi.refresh import refresh
from hook.config import Config
from hook.containers import health
from hook.driver import kernel, origin, platforms
from hook.driver.gpus import cache
from hook.errors import GpuhookError, UnavailableError
from hook.kube.stopping import StopSignals
from hook.record import Record
from hook.upgrade import freeing, holders, next_module, services, unloading
from hook.upgrade.decision import BUSY, Options
from hook.upgrade.holders import Holders, Process

RELOAD, CURRENT = "reload", "current"
# What a run has stopped and unloaded, so that the next one brings it back if this one cannot.
_UNFINISHED = f"{paths.SYSTEM_RUN_DIR}/reload.json"
_FORMAT = 1


class Reloaded(Record):
    verdict: str
    message: str
    # The versions: that was loaded at the outset, and that the packages have.
    loaded: str | None
    version: str
    services: Sequence[str] = ()
    # Those that are not among `services`.
    holders: Holders = Holders()
    stopped: Sequence[Process] = ()
    killed: Sequence[Process] = ()
    # Container ids.
    repaired: Sequence[str] = ()
    warnings: Sequence[str] = ()
    # What went wrong after the new module was in.
    problems: Sequence[str] = ()


def judge(config: Config, options: Options) -> Reloaded:
    """What `carry_out` would do. Nothing is changed."""
    platforms.require_discrete(config, "`gpuhook driver reload`")
    loaded = kernel.module_version() or None
    if loaded and origin.of(config, loaded) == origin.CONTAINER:
        raise UnavailableError(
            f"driver {loaded} comes from a driver container", "use `gpuhook driver prepare`"
        )
    version = next_module.version(config)
    if loaded == version:
        return Reloaded(CURRENT, f"driver {version} is loaded already", loaded, version)
    units, found = services.running(), holders.find()
    others = [process for process in found.processes if process.unit not in units]
    # A holder that is about to go makes the module look free of all else.
    is_pinned = found.is_pinned()
    found = found.replace(processes=others)
    result = Reloaded(RELOAD, f"driver {version} can be loaded", loaded, version, units, found)
    if is_pinned or (found.strangers() and not freeing.can_free(found, options)):
        return result.replace(verdict=BUSY, message=freeing.why_busy(found, options))
    known = cache.read(migs=False)
    lost = [gpu.label() for gpu in (known.gpus if known else ()) if gpu.migs]
    return result.replace(warnings=[f"{gpu} loses its MIG devices, as in a reboot" for gpu in lost])


def carry_out(config: Config, config_path: str, options: Options) -> Reloaded:
    result = judge(config, options)
    earlier = files.read_document(_UNFINISHED, _FORMAT) or {}
    if result.verdict != RELOAD and not earlier:
        return result
    unloading.require_permission()
    units = [one for one in services.UNITS if one in (*result.services, *earlier.get("units", ()))]
    dependents = [module.name for module in reversed(result.holders.modules)]
    modules = [*dict.fromkeys(["nvidia", *earlier.get("modules", ()), *dependents])]
    for warning in result.warnings:
        log.report(f"warning: {warning}")
    signals = StopSignals()
    with unloading.close_gate(options.timeout):
        document = {"format": _FORMAT, "units": units, "modules": modules}
        files.write_atomic(_UNFINISHED, jsonio.dumps(document))
        signals.catch()
        try:
            if result.verdict == RELOAD:
                services.stop(result.services)
                result = _unload(result, options)
        finally:
            # Even after a signal, as from a dropped ssh session, the host gets a driver back.
            with signals.winding_up():
                result = result.replace(problems=_load(modules))
                failed = services.start(units)
                files.remove(_UNFINISHED)
    problems = [*result.problems, *(f"{unit} did not start; see its journal" for unit in failed)]
    result = result.replace(services=units, problems=problems)
    if result.verdict != BUSY:
        result = _bring_up_to_date(result, config, config_path)
    level = "warning" if result.verdict == BUSY or result.problems else "info"
    log.event(level, "reload", result.message, verdict=result.verdict, version=result.version)
    return result


def _unload(result: Reloaded, options: Options) -> Reloaded:
    if not result.loaded:
        return result
    outcome = freeing.Freeing(options).run()
    result = result.replace(holders=outcome.holders, stopped=outcome.stopped, killed=outcome.killed)
    is_busy = outcome.verdict == BUSY
    return result.replace(verdict=BUSY, message=outcome.message) if is_busy else result


def _load(modules: Sequence[str]) -> list[str]:
    """Those that are not loaded. Only the first is fatal."""
    problems = []
    for name in (name for name in modules if not kernel.init_state(name)):
        try:
            next_module.modprobe(name)
        except GpuhookError as error:
            if name == "nvidia":
                remedy = f"{error.remedy}, and run this again. Until then the host has no driver"
                raise UnavailableError(error.cause, remedy) from None
            problems.append(error.message)
        else:
            log.report(f"loaded {name}")
    return problems


def _bring_up_to_date(result: Reloaded, config: Config, config_path: str) -> Reloaded:
    problems, now = [*result.problems], kernel.module_version()
    if now != result.version:
        problems.append(f"modprobe loaded {now}, and not {result.version}; see /etc/modprobe.d")
    if (refreshed := refresh(config, config_path)).spec == "skipped":
        problems += refreshed.notes if refreshed.pending or refreshed.driver != "ready" else []
    repaired = []
    for before in health.examine(config):
        after = health.repair(before, config)
        if after.status != "ok":
            why = after.problem or "; ".join(one.message for one in after.problems)
            problems.append(f"container {after.container.name or after.container.id[:12]}: {why}")
        elif after is not before:
            repaired.append(before.container.id)
    message = f"driver {now} is loaded"
    return result.replace(message=message, repaired=repaired, problems=problems)
