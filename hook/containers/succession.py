"""The grant that follows another, when devices come or go or the driver has changed. Pure."""

from collections.abc import Mapping, Sequence

from hook.apply import grant
from hook.apply.grant import Grant
from hook.containers import judgement
from hook.containers.facts import Facts, driver_of, is_gpu
from hook.driver.nodes import Node
from hook.plan.model import Plan
from hook.request.devices import is_mig


def to_plan(old: Grant, devices: Mapping[str, int], facts: Facts) -> list[str]:
    """The devices that a plan can be made for. One that is faulty or gone keeps what it has."""
    found = judgement.look_up(old.replace(devices=devices), facts)
    names = []
    for name, (gpu, mig) in found.items():
        if not gpu.fault:
            names.append(name)
        if not gpu.fault and not mig and not _is_partly_held(old, old.devices.get(name)):
            # As after a request for all, which gives every instance that there is.
            names += [one.uuid for one in judgement.held_migs(gpu, old, facts)]
    return names


def after(
    old: Grant, devices: Mapping[str, int], plan: Plan, facts: Facts, is_adding: bool
) -> Grant:
    """`plan` is for the names of `to_plan`. Only `is_adding` gives a kind of node that is new."""
    found = judgement.look_up(old.replace(devices=devices), facts)
    now = {name: gpu.minor for name, (gpu, _) in found.items() if gpu.minor is not None}
    devices = {**devices, **now}
    had = {node.path for node in old.nodes}
    nodes = {
        node.path: node
        for node in plan.nodes
        if is_adding or node.path in had or _gpu_of(node, facts) is not None
    }
    planned = {gpu.minor for gpu in plan.gpus}
    left = {*old.devices.values()} - {*devices.values()}
    for node in old.nodes:
        minor = _gpu_of(node, facts)
        is_replanned = facts.guarded_by(node) and minor in planned and _is_partly_held(old, minor)
        if minor not in left and not is_replanned:
            major = facts.majors.get(driver_of(node), node.major)
            nodes.setdefault(node.path, node.replace(major=major))
    new = old.replace(nodes=[*nodes.values()], devices=devices, revoked=(), unfinished="")
    # A number that was taken back stays so for as long as its driver is away.
    dormant = [one for one in old.revoked if driver_of(one) and driver_of(one) not in facts.majors]
    reused = [one for one in new.nodes if driver_of(one) in facts.majors]
    strays = [*judgement.foreign(new, facts), *difference(dormant, reused)]
    kept = difference(new.nodes, strays)
    revoked = {(one.major, one.minor): one for one in (*old.revoked, *old.nodes, *strays)}
    return new.replace(revoked=difference([*revoked.values()], kept))


def with_driver(old: Grant, plan: Plan) -> Grant:
    earlier = [one for one in (*old.earlier_versions, old.version) if one not in ("", plan.version)]
    return old.replace(
        version=plan.version,
        capabilities=plan.capabilities,
        earlier_versions=[*dict.fromkeys(earlier)],
    )


def difference(nodes: Sequence[Node], others: Sequence[Node]) -> list[Node]:
    known = grant.numbers(others)
    return [node for node in nodes if (node.major, node.minor) not in known]


def _is_partly_held(given: Grant, minor: int | None) -> bool:
    return any(is_mig(name) and one == minor for name, one in given.devices.items())


def _gpu_of(node: Node, facts: Facts) -> int | None:
    """The minor of the GPU that a node belongs to."""
    if is_gpu(node):
        return node.minor
    if bus_id := facts.drm.get(node.path):
        gpus = facts.inventory.gpus if facts.inventory else ()
        return next((gpu.minor for gpu in gpus if gpu.bus_id == bus_id), None)
    owner = facts.guarded_by(node).partition("/")[0].removeprefix("gpu")
    return int(owner) if owner.isdecimal() else None
