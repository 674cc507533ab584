"""Telling a job, which must not speak for its host, from a nested host that has only some GPUs."""

import os

import cgroups
from hook import files, paths
from hook.driver.gpus import cache, reach
from hook.driver.gpus.inventory import Inventory
from hook.errors import UnavailableError


def require(found: Inventory) -> Inventory:
    """For a CDI spec, which every engine on the host may read. A user's is that user's own."""
    if not paths.is_rootless() and (denied := reach.denied_nodes()) and _is_in_a_job(denied):
        raise UnavailableError(
            f"this process may not open {denied[0]}, so it cannot describe the host's GPUs",
            "run this outside the job",
        )
    return found.replace(withheld=())


def _is_in_a_job(denied: list[str]) -> bool:
    """Whether others here may open more: someone has seen it all, or process 1 could."""
    if cache.has_seen_all():
        return True
    if files.read_text("/proc/1/cgroup") == files.read_text("/proc/self/cgroup"):
        return False
    try:
        numbers = [os.stat(path).st_rdev for path in denied]
        rules = [cgroups.Rule("c", os.major(one), os.minor(one), "r") for one in numbers]
        return cgroups.denied(cgroups.locate(1), rules) != rules
    except OSError:
        return True
