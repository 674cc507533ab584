"""Changing a running container: a plan like any other, and the difference from what it has.

The record is written first, marked unfinished, and last. So after a kill it names the state
that `repair` completes.
"""

import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import cgroups
from hook import files, log, paths, start
from hook.apply import access, grant, running
from hook.apply.grant import Grant
from hook.config import Config
from hook.containers import judgement, observation, succession
from hook.containers.discovery import Container
from hook.containers.facts import Facts, driver_of, is_gpu
from hook.containers.observation import Observed
from hook.driver import nodes as host_nodes
from hook.driver.nodes import HostNodes, Node
from hook.driver.store import manifest
from hook.errors import ContainerError, GpuhookError, describe
from hook.plan.model import Plan
from hook.plan.root import application_profile
from hook.request import builder, capabilities, environment
from hook.request.model import FLAGS, Asked, Request

_LOCK_SECONDS = 60
_INTERRUPTIONS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}


@dataclass(frozen=True)
class Change:
    container: Container
    old: Grant
    new: Grant
    plan: Plan
    facts: Facts
    # Whether the driver is mounted, for the first time or anew.
    with_driver: bool
    is_unfiltered: bool = False

    @property
    def added(self) -> list[Node]:
        return succession.difference(self.new.held(), self.old.held())

    @property
    def removed(self) -> list[Node]:
        return succession.difference(self.old.held(), self.new.held())


@contextmanager
def locked() -> Iterator[None]:
    """One change at a time. The lock is not on the cgroup, which a container can open too."""
    files.make_directories(paths.run_dir())
    with files.lock(f"{paths.run_dir()}/containers.lock", seconds=_LOCK_SECONDS):
        yield


def decide(
    container: Container,
    old: Grant,
    seen: Observed,
    facts: Facts,
    config: Config,
    *,
    devices: Mapping[str, int] | None = None,
    named_capabilities: Sequence[str] = (),
    read_only: bool = False,
) -> Change:
    """For a container that is to have `devices`, or else those that it has."""
    devices = old.devices if devices is None else devices
    is_adding = bool({*devices} - {*old.devices})
    is_first = is_adding and not old.version and not seen.version
    request = _request(container, old, config, named_capabilities, is_first, is_adding)
    plan = start.decide(
        request.replace(devices=succession.to_plan(old, devices, facts)),
        start.Container(container.spec),
        config.replace(wait_seconds=0),
        read_only,
        may_wake=is_adding,
    )
    target = observation.target_of(container, old)
    plan = plan.replace(volumes=target.volumes or ())
    if not read_only:
        plan = plan.replace(nodes=host_nodes.create_missing(plan.nodes, config))
    new = succession.after(old, devices, plan, facts, is_adding)
    plan = _showing_all_of(new, plan, facts)
    is_whole = seen.is_ours and seen.version == plan.version and not seen.lacks_files
    # A change of driver that was cut short may have mounted the directory, and no more.
    with_driver = is_first or bool(old.version and (not is_whole or old.unfinished == grant.DRIVER))
    if with_driver:
        new = succession.with_driver(new, plan)
    return Change(container, old, new, plan, facts, with_driver, seen.is_unfiltered)


def _showing_all_of(given: Grant, plan: Plan, facts: Facts) -> Plan:
    """A device that cannot be planned for now stays in procfs and in the EGL profile."""
    minors = [node.minor for node in given.held() if is_gpu(node)]
    gpus = facts.inventory.gpus if facts.inventory else ()
    guarded = () if given.mig_management else map(facts.guarded_by, given.held())
    shown = [
        *plan.procfs,
        *(f"gpus/{gpu.bus_id}" for gpu in gpus if gpu.minor in minors),
        *(f"capabilities/{one.replace('/', '/mig/', 1)}" for one in guarded if one[:3] == "gpu"),
    ]
    profile = application_profile(minors)
    mounts = [one.replace(text=profile) if one.text else one for one in plan.mounts]
    return plan.replace(procfs=[*dict.fromkeys(shown)], mounts=mounts)


def _request(
    container: Container,
    old: Grant,
    config: Config,
    named: Sequence[str],
    is_first: bool,
    is_adding: bool,
) -> Request:
    """What the image needs, as at a start. Its variables add no device."""
    spec = container.spec
    asked = Asked(FLAGS, optional_capabilities=capabilities.DEFAULT)
    if spec:
        asked = environment.needs_of_image(spec, spec.environment(), FLAGS)
    asked = asked.replace(named=(), exemption="", on_unavailable="fail", without=old.without)
    if named or not is_first:
        asked = asked.replace(capabilities=named, optional_capabilities=())
    request = builder.build(asked, config.replace(warnings=()))
    if is_first:
        return request
    has_uvm = any(driver_of(node) == "nvidia-uvm" for node in old.nodes)
    return request.replace(
        capabilities=old.capabilities if old.version else ["compute"] * has_uvm,
        # A start goes on without nvidia-uvm only if it did not ask for it.
        needed=["compute"] * (has_uvm and is_adding),
        mig_management=old.mig_management,
        # What it has is never refused.
        requirements=request.requirements if is_adding else (),
    )


def carry_out(change: Change, config: Config, must_be_idle: bool = False) -> None:
    """All of it, or after a failure none. `must_be_idle` is about what it removes."""
    container, new = change.container, change.new
    target = observation.target_of(container, new)
    with _uninterrupted():
        unfinished = grant.DRIVER if change.with_driver else grant.DEVICES
        grant.write(container.cgroup.path, new.replace(unfinished=unfinished))
        try:
            # Rules come first for what goes, and last for what comes.
            if change.removed:
                set_rules(container, _without(new, change.added), config, change.is_unfiltered)
            if must_be_idle:
                require_idle(change)  # Again, now that nobody can open it.
            plan = change.plan.replace(nodes=furnished(container, new.held(), change.plan, config))
            gone = () if change.is_unfiltered else _gone(new)
            running.apply(target, plan, gone, change.with_driver)
            set_rules(container, new, config, change.is_unfiltered)
        except Exception:
            _undo(change, config)
            raise
        grant.write(container.cgroup.path, new)
    for notice in change.plan.notices:
        log.warning(notice.kind, notice.message)


def _undo(change: Change, config: Config) -> None:
    """If this fails too, the record stays unfinished."""
    container = change.container
    old = change.old.replace(revoked=[*change.old.revoked, *change.added])
    target = observation.target_of(container, old)
    is_new_driver = change.with_driver and not old.version
    with suppress(OSError, GpuhookError):
        set_rules(container, old, config, change.is_unfiltered, must_hold=False)
        # What a wildcard allowed before is not to be withheld.
        set_rules(container, change.old, config, change.is_unfiltered, must_hold=False)
        # The fault that stopped the change may stop these, before anything was changed.
        with suppress(GpuhookError):
            gone = () if change.is_unfiltered else change.added
            running.set_nodes(target, furnished(container, change.removed, None, config), gone)
        with suppress(GpuhookError):
            if is_new_driver:
                running.remove_driver(target, change.plan)
        grant.write(container.cgroup.path, change.old)


def _without(given: Grant, nodes: Sequence[Node]) -> Grant:
    return given.replace(nodes=succession.difference(given.nodes, nodes))


def _gone(given: Grant) -> list[Node]:
    held = {node.path for node in given.held()}
    return [node for node in given.revoked if node.path not in held]


def set_rules(
    container: Container, given: Grant, config: Config, is_unfiltered: bool, must_hold: bool = True
) -> None:
    """A privileged container keeps every device."""
    given = given.replace(nodes=given.held(), revoked=()) if is_unfiltered else given
    try:
        access.enforce(container.cgroup, given, config.guard_cgroup, container.spec)
        rules = [access.rule_for(node) for node in (*given.held(), *given.revoked)]
        refused = {*cgroups.denied(container.cgroup, rules)} if must_hold else None
    except OSError as error:
        raise ContainerError(f"cannot change the device rules: {describe(error)}") from None
    if refused is None:
        return
    if denied := [node for node in given.held() if access.rule_for(node) in refused]:
        raise ContainerError(
            f"a cgroup above the container's denies {judgement.paths(denied)}", "allow it there"
        )
    if allowed := [node for node in given.revoked if access.rule_for(node) not in refused]:
        raise ContainerError(
            f"a wildcard rule allows {judgement.paths(allowed)}, and cgroup v1 cannot split it",
            "restart the container without that rule",
        )


def require_idle(change: Change) -> None:
    if users := observation.users(change.container, change.removed):
        raise ContainerError(
            f"{judgement.paths(change.removed)} is in use by {', '.join(map(str, users))}",
            "end that first",
        )


def furnished(
    container: Container, nodes: Sequence[Node], plan: Plan | None, config: Config
) -> list[Node]:
    """A record has only numbers. Owner and mode are the spec's, or else the host's."""
    host = HostNodes(config, manifest.roots(config)[-1])
    planned = {node.path: node for node in plan.nodes} if plan else {}
    listed = {device.get("path"): device for device in container.devices}

    def furnish(node: Node) -> Node:
        numbers = node.major, node.minor
        found = (one for one in host.existing(node.path) if (one.major, one.minor) == numbers)
        mode = 0o400 if driver_of(node) == "nvidia-caps" else host.param("DeviceFileMode", 0o666)
        owner = host.param("DeviceFileUID", 0), host.param("DeviceFileGID", 0)
        node = planned.get(node.path) or next(found, Node(node.path, *numbers, mode, *owner))
        if device := listed.get(node.path):
            mode = device.get("fileMode", device.get("file_mode")) or node.mode
            uid, gid = device.get("uid") or 0, device.get("gid") or 0
            return node.replace(mode=mode & 0o777, uid=uid, gid=gid)
        return node

    return [*map(furnish, nodes)]


@contextmanager
def _uninterrupted() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _INTERRUPTIONS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
