"""From a container's record, the driver's facts and what was observed, to what is wrong.

Nothing here reads the host.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from hook.apply import grant
from hook.apply.grant import Grant
from hook.containers.facts import Facts, driver_of, is_gpu
from hook.containers.observation import Observed
from hook.driver.gpus.inventory import NVML, Gpu, Inventory, Mig
from hook.driver.nodes import Node
from hook.request.devices import is_mig

RULES, NODES, NUMBERS, EXCESS = "rules", "nodes", "numbers", "excess"
OLD_DRIVER, DRIVER_FILES, OLD_LIBRARIES = "old-driver", "driver-files", "old-libraries"
UNFINISHED, NO_DRIVER, GPU, HIDDEN = "unfinished", "no-driver", "gpu", "hidden"
# A container has the first status that one of its problems calls for.
STATUSES = {
    "lost": (RULES, NODES, NUMBERS),
    "faulty": (NO_DRIVER, GPU),
    "stale": (OLD_DRIVER, DRIVER_FILES, OLD_LIBRARIES, EXCESS, UNFINISHED),
    "unknown": (HIDDEN,),
}
_REPAIR = "run `gpuhook repair`"


@dataclass(frozen=True)
class Problem:
    kind: str
    # What follows the container's name, as in "cannot open /dev/nvidia0".
    message: str
    remedy: str = _REPAIR
    nodes: Sequence[Node] = ()

    @property
    def is_repairable(self) -> bool:
        return self.remedy == _REPAIR


def completed(given: Grant, facts: Facts, seen: Observed) -> Grant:
    """With what can be inferred where a record has only nodes, or nodes that an engine added."""
    devices = dict(given.devices)
    minors = {node.minor for node in given.held() if is_gpu(node)} - {*devices.values()}
    for gpu in facts.inventory.gpus if facts.inventory else ():
        if gpu.minor is not None and gpu.minor in minors:
            migs: Sequence[Mig | None] = held_migs(gpu, given, facts) or [None]
            devices |= {grant.name_of(gpu, mig): gpu.minor for mig in migs}
    if seen.is_ours and not given.version:
        given = given.replace(version=seen.version, capabilities=seen.capabilities)
    return given.replace(devices=devices)


def held_migs(gpu: Gpu, given: Grant, facts: Facts) -> list[Mig]:
    guarded = {facts.guarded_by(node) for node in given.held()} if facts.knows_migs else set()
    return [
        mig
        for mig in gpu.migs
        if f"gpu{gpu.minor}/gi{mig.gpu_instance}/ci{mig.compute_instance}/access" in guarded
    ]


def look_up(given: Grant, facts: Facts) -> dict[str, tuple[Gpu, Mig | None]]:
    return (facts.inventory or Inventory(())).look_up([*given.devices])


def judge(given: Grant, facts: Facts, seen: Observed) -> list[Problem]:
    """`given` has been `completed`."""
    strays = [] if seen.is_unfiltered else foreign(given, facts)
    moved = _renumbered(given, facts)
    outdated = grant.numbers((*strays, *moved))
    held = [node for node in given.held() if (node.major, node.minor) not in outdated]
    denied = [node for node in held if (node.major, node.minor) in seen.refused]
    absent = {node.path for node in seen.missing_nodes if _is_required(node, given, facts)}
    missing = [node for node in held if node.path in absent]
    excess = [
        node
        for node in (*strays, *given.revoked)
        if (node.major, node.minor) not in seen.refused and not seen.is_unfiltered
    ]
    problems = [
        Problem(kind, message.format(paths(nodes)), nodes=nodes)
        for kind, message, nodes in (
            (RULES, "cannot open {}", denied),
            (NODES, "has no node, or a wrong one, at {}", missing),
            (NUMBERS, "has {} by a number that has changed", moved),
            (EXCESS, "may still open the number of {}, which is no longer its own", excess),
        )
        if nodes
    ]
    if given.unfinished:
        problems.append(Problem(UNFINISHED, "has a change that was cut short, or is under way"))
    if seen.has_left_root:
        message = "has left the root that it started in, so its files cannot be examined"
        problems.append(Problem(HIDDEN, message, "look at them from inside"))
    if not facts.version:
        message = "has no driver: none is loaded, or it does not answer"
        return [*problems, Problem(NO_DRIVER, message, "see `gpuhook driver status`")]
    return [*problems, *_of_driver(given, facts, seen), *_of_gpus(given, facts)]


def paths(nodes: Iterable[Node]) -> str:
    return ", ".join(dict.fromkeys(node.path for node in nodes))


def foreign(given: Grant, facts: Facts) -> list[Node]:
    """The nodes whose numbers now lead to another driver, or to a GPU that it was not given."""
    found = look_up(given, facts)
    own = {gpu.minor for gpu, _ in found.values()}
    own |= {
        given.devices[one] for one in given.devices if one not in found and not _is_gone(one, facts)
    }
    gpus = facts.inventory.gpus if facts.inventory else ()
    others = {gpu.minor for gpu in gpus if gpu.uuid and not gpu.fault} - own
    taken = {*facts.majors.values()}
    # The next instance in the place of one that is gone has the same nodes.
    vacated = {
        minor
        for name, minor in given.devices.items()
        if name not in found and _is_gone(name, facts)
    }
    doubtful = vacated | (others & {*given.devices.values()})
    still_own = {
        f"gpu{gpu.minor}/gi{mig.gpu_instance}{below}/access"
        for gpu, mig in found.values()
        if mig
        for below in ("", f"/ci{mig.compute_instance}")
    }

    def is_foreign(node: Node) -> bool:
        if is_gpu(node):
            return node.minor in others
        driver = driver_of(node)
        if driver and node.major != facts.majors.get(driver):
            return node.major in taken
        owner = facts.guarded_by(node).partition("/")[0].removeprefix("gpu")
        is_doubtful = owner.isdecimal() and int(owner) in doubtful
        return is_doubtful and facts.guarded_by(node) not in still_own

    return [*filter(is_foreign, given.held())]


def _renumbered(given: Grant, facts: Facts) -> list[Node]:
    """The nodes for which the driver now has other numbers than the container holds."""
    held = grant.numbers(given.held())
    minors = {node.minor for node in given.held() if is_gpu(node)}
    moved = {
        given.devices[name]
        for name, (gpu, mig) in look_up(given, facts).items()
        if not gpu.fault and gpu.minor is not None
        if gpu.minor != given.devices[name]
        or gpu.minor not in minors
        or (mig and facts.knows_migs and facts.guarded and mig not in held_migs(gpu, given, facts))
    }

    def has_moved(node: Node) -> bool:
        if is_gpu(node):
            return node.minor in moved
        major = facts.majors.get(driver_of(node))
        # The node of a MIG instance that is not its own stays away.
        is_withheld = major == node.major and facts.guarded_by(node).startswith("gpu")
        return major is not None and (major, node.minor) not in held and not is_withheld

    return [*filter(has_moved, given.nodes)]


def _is_required(node: Node, given: Grant, facts: Facts) -> bool:
    """A user namespace gets no node for a MIG instance that did not exist at its start."""
    is_spare = given.mig_management and facts.guarded_by(node).startswith("gpu")
    return "nodes" not in given.without and not is_spare


def _of_driver(given: Grant, facts: Facts, seen: Observed) -> Iterator[Problem]:
    if "nvidia-uvm" in {*map(driver_of, given.nodes)} - {*facts.majors}:
        message = "cannot use CUDA: the nvidia-uvm module is not loaded"
        yield Problem(NO_DRIVER, message, "run `gpuhook refresh`")
    if seen.version not in ("", facts.version) and (seen.is_ours or not given.version):
        message = f"has the libraries of driver {seen.version}, but {facts.version} is loaded"
        remedy = _REPAIR if seen.is_ours else "restart it, since gpuhook did not mount them"
        yield Problem(OLD_DRIVER, message, remedy)
    elif seen.has_root and given.version and (seen.lacks_files or not seen.is_ours):
        yield Problem(DRIVER_FILES, "has lost the driver's files")
    if seen.with_old_libraries:
        names = ", ".join(map(str, seen.with_old_libraries))
        message = f"has an earlier driver's libraries loaded in {names}"
        yield Problem(OLD_LIBRARIES, message, "restart those processes")


def _of_gpus(given: Grant, facts: Facts) -> Iterator[Problem]:
    found = look_up(given, facts)
    faulty = {
        gpu.minor: gpu for gpu in (facts.inventory.gpus if facts.inventory else ()) if gpu.fault
    }
    messages = []
    for name, minor in given.devices.items():
        gpu = found[name][0] if name in found else faulty.get(minor)
        if gpu and gpu.fault:
            messages.append(f"has {gpu.label()}, which {gpu.fault}")
        elif not gpu and _is_gone(name, facts):
            messages.append(f"has {name}, which the driver no longer lists")
    shut_out = [
        gpu
        for gpu, mig in found.values()
        if gpu.migs and not mig and not held_migs(gpu, given, facts)
    ]
    if facts.knows_migs and not given.mig_management and len(shut_out) == len(given.devices):
        messages += [f"has {gpu.label()}, but none of its MIG devices" for gpu in shut_out]
    for message in dict.fromkeys(messages):
        yield Problem(GPU, message, "run `gpuhook doctor`, or detach it and attach another")


def _is_gone(name: str, facts: Facts) -> bool:
    """For a name that the inventory lacks: whether it would have it, if the device were there."""
    if not (inventory := facts.inventory) or inventory.withheld or inventory.withheld_migs:
        return False
    if is_mig(name):
        return facts.knows_migs and inventory.source == NVML
    # An index is the name of a GPU that was only assumed.
    return not name.isdigit() and all(gpu.uuid or gpu.fault for gpu in inventory.gpus)
