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
    fresh, planned = {*nodes}, {gpu.minor for gpu in plan.gpus}
    left = {*old.devices.values()} - {*devices.values()}
    strays = grant.numbers((*old.revoked, *judgement.foreign(old, facts)))
    for node in old.nodes:
        minor = _gpu_of(node, facts)
        major = facts.majors.get(driver_of(node))
        is_replanned = facts.guarded_by(node) and minor in planned and _is_partly_held(old, minor)
        is_anothers = minor is not None and minor not in devices.values()
        if minor in left or is_replanned or (is_anothers and (node.major, node.minor) in strays):
            continue
        nodes.setdefault(node.path, node.replace(major=major or node.major))
    current = [
        node
        for node in nodes.values()
        if node.path in fresh
        or (node.major, node.minor) not in strays
        or node.major == facts.majors.get(driver_of(node))
    ]
    kept = grant.numbers(current)
    revoked = {(one.major, one.minor): one for one in (*old.revoked, *old.nodes)}
    return old.replace(
        nodes=[*nodes.values()],
        devices=devices,
        revoked=[node for numbers, node in revoked.items() if numbers not in kept],
        unfinished="",
    )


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
