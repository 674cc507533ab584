"""Whether running containers' GPUs work, and mending what can be mended."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from hook import log, paths
from hook.apply import grant, running
from hook.apply.grant import Grant
from hook.config import Config
from hook.containers import changes, discovery, grants, judgement, observation
from hook.containers import facts as driver_facts
from hook.containers.discovery import Container
from hook.containers.facts import Facts
from hook.containers.judgement import Problem
from hook.containers.observation import Observed
from hook.driver.nodes import Node
from hook.errors import GpuhookError, describe

_NEED_A_PLAN = {
    judgement.NUMBERS,
    judgement.OLD_DRIVER,
    judgement.DRIVER_FILES,
    judgement.UNFINISHED,
}


@dataclass(frozen=True)
class Health:
    container: Container
    facts: Facts
    grant: Grant = field(default_factory=Grant)
    seen: Observed = field(default_factory=Observed)
    problems: Sequence[Problem] = ()
    # Why it could not be examined or repaired.
    problem: str = ""

    @property
    def granted(self) -> list[Node]:
        return self.grant.held()

    @property
    def denied(self) -> list[Node]:
        """By its cgroup."""
        return self.nodes_of(judgement.RULES)

    @property
    def is_repairable(self) -> bool:
        return any(one.is_repairable for one in self.problems)

    @property
    def status(self) -> str:
        kinds = {one.kind for one in self.problems}
        found = (status for status, theirs in judgement.STATUSES.items() if kinds & {*theirs})
        return next(found, "unknown" if self.problem else "ok")

    def nodes_of(self, kind: str) -> list[Node]:
        return [node for one in self.problems if one.kind == kind for node in one.nodes]


def require_root() -> None:
    if paths.is_rootless():
        raise GpuhookError("only root can look into containers' cgroups", "run this with sudo")


def examine(
    config: Config, runtime_roots: Sequence[str] = (), read_only: bool = False
) -> list[Health]:
    """One for each running GPU container. NVML is not asked: its last answer counts."""
    require_root()
    facts = driver_facts.gather(config)
    containers = discovery.running(runtime_roots)
    examined = (examine_one(container, facts, config, read_only) for container in containers)
    return [health for health in examined if health]


def examine_one(
    container: Container, facts: Facts, config: Config, read_only: bool = False
) -> Health | None:
    """None for one that has no GPU, or has ended."""
    given = None
    try:
        given = grants.granted(container, config, read_only)
        return judged(container, given, facts) if given else None
    except (OSError, ValueError, GpuhookError) as error:
        failed = Health(container, facts, given or Grant(), problem=describe(error))
        return failed if container.is_running() else None


def judged(container: Container, given: Grant, facts: Facts) -> Health:
    seen = observation.observe(container, given, facts)
    return rejudged(Health(container, facts, given, seen), facts)


def rejudged(health: Health, facts: Facts) -> Health:
    """By newer facts."""
    if health.problem:
        return health
    given = judgement.completed(health.grant, facts, health.seen)
    problems = judgement.judge(given, facts, health.seen)
    return replace(health, facts=facts, grant=given, problems=problems)


def repair(health: Health, config: Config) -> Health:
    """Mend all that can be mended, and return how the container is afterwards."""
    if not health.is_repairable:
        return health
    container, failure = health.container, ""

    def look() -> Health:
        facts = driver_facts.gather(config)
        return examine_one(container, facts, config) or Health(container, facts, health.grant)

    try:
        with changes.locked():
            health = look()  # It may have been changed while we waited.
            _mend(health, config)
    except (OSError, GpuhookError) as error:
        failure = describe(error)
    after = look()
    if done := mended(health, after):
        log.event("warning", "repair", "; ".join(map(deed, done)), container=container.id)
    return replace(after, problem=failure or after.problem) if after.problems else after


def mended(before: Health, after: Health) -> list[Problem]:
    left = {one.kind for one in after.problems}
    found = [one for one in before.problems if one.is_repairable and one.kind not in left]
    return [] if after.problem and not after.problems else found


def deed(problem: Problem, is_done: bool = True) -> str:
    """What repairing a problem comes to."""
    done, to_do, rest = {
        judgement.RULES: ("restored", "restore", "{}"),
        judgement.NODES: ("made", "make", "{} again"),
        judgement.NUMBERS: ("renumbered", "renumber", "{}"),
        judgement.EXCESS: ("took", "take", "back the number of {}"),
        judgement.OLD_DRIVER: ("mounted", "mount", "the loaded driver"),
        judgement.DRIVER_FILES: ("mounted", "mount", "the driver's files again"),
        judgement.UNFINISHED: ("finished", "finish", "a change that was cut short"),
    }[problem.kind]
    return f"{done if is_done else f'would {to_do}'} {rest.format(judgement.paths(problem.nodes))}"


def _mend(health: Health, config: Config) -> None:
    container, given, seen = health.container, health.grant, health.seen
    kinds = {one.kind for one in health.problems if one.is_repairable}
    # First what needs no driver, which may be away.
    if kinds & {judgement.RULES, judgement.EXCESS}:
        strays = [] if seen.is_unfiltered else judgement.foreign(given, health.facts)
        given = given.replace(revoked=[*given.revoked, *strays])
        grant.write(container.cgroup.path, given)
        changes.set_rules(container, given, config, seen.is_unfiltered)
    if kinds & _NEED_A_PLAN:
        facts = driver_facts.gather(config, driver_facts.require(config, may_wake=False))
        given = judgement.completed(given, facts, seen)
        changes.carry_out(changes.decide(container, given, seen, facts, config), config)
    elif missing := health.nodes_of(judgement.NODES):
        nodes = changes.furnished(container, missing, None, config)
        running.set_nodes(observation.target_of(container, given), nodes, ())
