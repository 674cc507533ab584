"""Giving a running container a GPU, and taking one away."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

from hook import log, start
from hook.apply import grant
from hook.apply.grant import Grant
from hook.config import Config
from hook.containers import changes, grants, health, judgement
from hook.containers import facts as driver_facts
from hook.containers.changes import Change
from hook.containers.discovery import Container
from hook.containers.facts import Facts
from hook.containers.health import Health
from hook.driver import platforms
from hook.driver.gpus.inventory import Inventory
from hook.driver.platforms import discrete
from hook.errors import ContainerError, DeviceError, InputError, quote
from hook.request import builder, capabilities, flags
from hook.request.model import Request


def attach(
    container: Container,
    device: Sequence[str],
    config: Config,
    named_capabilities: str = "",
    dry_run: bool = False,
) -> Change:
    request = _request(device, config)
    # A plan of their own refuses unknown and faulty devices in a start's words.
    alone = start.decide(request, start.Container(), config, dry_run)
    facts = driver_facts.gather(config, driver_facts.require(config, read_only=dry_run))
    wanted = grant.devices_of(alone, request)
    for gpu in alone.gpus if "all" in request.devices and facts.knows_migs else ():
        wanted |= {mig.uuid: gpu.minor for mig in gpu.migs if gpu.minor is not None}
    named = capabilities.split(named_capabilities)
    with nullcontext() if dry_run else changes.locked():
        now = _examine(container, facts, config, dry_run)
        _require_fit_for_more(now, named, config)
        # Once one of a GPU's instances is named, only those that are named are kept.
        for gpu in alone.gpus:
            held = judgement.held_migs(gpu, now.grant, facts)
            wanted |= {mig.uuid: gpu.minor for mig in held if gpu.minor is not None}
        change = changes.decide(
            container,
            now.grant,
            now.seen,
            facts,
            config,
            devices={**wanted, **now.grant.devices},
            named_capabilities=named,
            read_only=dry_run,
        )
        if not dry_run:
            changes.carry_out(change, config)
            _log("attach", change, {*change.new.devices} - {*change.old.devices})
    return change


def detach(
    container: Container, device: Sequence[str], config: Config, dry_run: bool = False
) -> Change:
    if (platform := platforms.current(config)) is not discrete:
        raise InputError(
            f"detach has no meaning on {platform.TITLE}, where GPUs share their nodes",
            "restart the container with the GPUs that it needs",
        )
    names = _request(device, config).devices
    facts = driver_facts.gather(config, driver_facts.require(config, read_only=dry_run))
    with nullcontext() if dry_run else changes.locked():
        now = _examine(container, facts, config, dry_run)
        leaving = chosen(names, now.grant, facts)
        if now.seen.is_unfiltered:
            raise ContainerError(
                "the container may open every device, as a privileged one does",
                "restart it with only the devices that it needs",
            )
        kept = {name: minor for name, minor in now.grant.devices.items() if name not in leaving}
        change = changes.decide(
            container, now.grant, now.seen, facts, config, devices=kept, read_only=dry_run
        )
        changes.require_idle(change)
        if not dry_run:
            changes.carry_out(change, config, must_be_idle=True)
            _log("detach", change, leaving)
    return change


def chosen(names: Sequence[str], given: Grant, facts: Facts) -> set[str]:
    """Of a container's devices. A GPU stands for its MIG devices too, and one that is gone for
    itself."""
    if not given.devices:
        raise DeviceError("the container has no GPU", "see `gpuhook ps`")
    if "all" in names:
        return {*given.devices}
    held = judgement.look_up(given, facts)
    known = (facts.inventory or Inventory(())).look_up(names)
    found = set()
    for name in names:
        gpu, mig = known.get(name, (None, None))
        matches = {one for one in given.devices if one.lower() == name.lower()} | {
            one
            for one, minor in given.devices.items()
            if gpu and (held[one][0] == gpu if one in held else gpu.fault and minor == gpu.minor)
            if not mig or one == mig.uuid
        }
        if not matches:
            labels = ", ".join(label for label, _ in labelled(given.devices, facts))
            raise DeviceError(f"the container does not have {quote(name)}", f"it has {labels}")
        found |= matches
    return found


def labelled(devices: Mapping[str, int], facts: Facts) -> list[tuple[str, str]]:
    """Each device as people name it, such as 0 or 1:2, and by its UUID."""
    found = judgement.look_up(Grant(devices=devices), facts)
    places = {
        name: (gpu.index, *([mig.index] if mig else []))
        for name, (gpu, mig) in found.items()
        if gpu.index is not None
    }
    ordered = sorted(devices, key=lambda name: (name not in places, places.get(name, ())))
    return [(":".join(map(str, places.get(name, [name]))), name) for name in ordered]


def _request(device: Sequence[str], config: Config) -> Request:
    if config.no_cgroups:
        raise ContainerError(
            "no-cgroups is set, so gpuhook may not change a container's device rules",
            "unset it, or restart the container with the GPUs that it needs",
        )
    request = builder.build(flags.read({"device": device}), config.replace(warnings=()))
    if not request.devices:
        raise InputError("--device names no GPU", "give indices, UUIDs or PCI addresses, or all")
    return request.replace(on_unavailable="fail")


def _examine(container: Container, facts: Facts, config: Config, read_only: bool) -> Health:
    given = grants.granted(container, config, read_only) or Grant()
    try:
        return health.judged(container, given, facts)
    except OSError:
        if container.is_running():
            raise
        raise ContainerError("the container has just ended", "start it again") from None


def _require_fit_for_more(now: Health, named: Sequence[str], config: Config) -> None:
    for problem in now.problems:
        if problem.kind == judgement.OLD_DRIVER and not problem.is_repairable:
            raise ContainerError(f"the container {problem.message}", problem.remedy)
    capabilities.check(named, config)
    lacking = {*capabilities.with_implied(named, config)} - {*now.grant.capabilities}
    if lacking and now.seen.version:
        raise InputError(
            f"the container has its driver already, without {', '.join(sorted(lacking))}",
            "leave --capabilities out, or restart it with those",
        )


def _log(verb: str, change: Change, devices: set[str]) -> None:
    if devices:
        message = f"{verb}ed {', '.join(sorted(devices))}"
        log.event("info", verb, message, container=change.container.id)
