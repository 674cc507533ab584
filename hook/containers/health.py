"""Whether running containers can still open their GPUs, and giving back what they lost."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cgroups
from hook import log, paths
from hook.apply import access
from hook.config import Config
from hook.containers import discovery, grants
from hook.containers.discovery import Container
from hook.driver.nodes import Node
from hook.errors import GpuhookError, describe
from hook.linux import processes


@dataclass(frozen=True)
class Health:
    container: Container
    granted: Sequence[Node] = ()
    denied: Sequence[Node] = ()
    # Why it could not be examined or repaired.
    problem: str = ""

    @property
    def status(self) -> str:
        return "lost" if self.denied else "unknown" if self.problem else "ok"


def examine(
    config: Config, runtime_roots: Sequence[str] = (), read_only: bool = False
) -> list[Health]:
    """One for each running GPU container. No device is opened."""
    if paths.is_rootless():
        raise GpuhookError("only root can look into containers' cgroups", "run this with sudo")
    examined = (
        _examine(container, config, read_only) for container in discovery.running(runtime_roots)
    )
    return [health for health in examined if health]


def repair(health: Health, config: Config) -> Health:
    """Restore the whole grant, so that it lasts too. Returns how the container is afterwards."""
    container = health.container
    try:
        access.grant_to(container.cgroup, health.granted, config.guard_cgroup, container.spec)
        denied = _denied(container, health.granted)
    except OSError as error:
        if not _is_running(container):
            return replace(health, denied=())
        return replace(health, problem=describe(error))
    if denied:
        return replace(health, denied=denied, problem="a cgroup above the container's denies it")
    restored = ", ".join(node.path for node in health.denied)
    log.event("warning", "repair", f"restored {restored}", container=container.id)
    return replace(health, denied=())


def _examine(container: Container, config: Config, read_only: bool) -> Health | None:
    granted: list[Node] = []
    try:
        granted = grants.granted(container, config, read_only)
        return Health(container, granted, _denied(container, granted)) if granted else None
    except (OSError, ValueError, GpuhookError) as error:
        return Health(container, granted, (), describe(error)) if _is_running(container) else None


def _denied(container: Container, nodes: Sequence[Node]) -> list[Node]:
    refused = cgroups.denied(container.cgroup, [access.rule_for(node) for node in nodes])
    return [node for node in nodes if access.rule_for(node) in refused]


def _is_running(container: Container) -> bool:
    return os.path.isdir(container.cgroup.path) and processes.start_time(container.pid) is not None
