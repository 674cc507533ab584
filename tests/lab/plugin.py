"""The pytest side of the runner: it plans outside the labs, and follows the plan inside them."""

import json
from pathlib import Path

import pytest

from tests.lab.base import CHECKOUT, current_lab
from tests.lab.labs import DEFAULT_LABS, LABS
from tests.lab.parts.runtimes import RUNTIMES
from tests.lab.runner import COUNTS_PREFIX

SYSTEM_TESTS = CHECKOUT / "tests/system"
_MISSING = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--lab-plan", type=Path, help="the runner's list of tests for each lab")


def pytest_configure(config):
    # Importing only what this lab runs saves much time under emulation.
    if not config.option.collectonly:
        files = dict.fromkeys(test["file"] for test in _planned(config))
        config.args[:] = files


def _planned(config):
    return json.loads(config.option.lab_plan.read_text())[current_lab()]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.option.collectonly:
        plan = {lab: [] for lab in LABS}
        for item in items:
            if item.path.is_relative_to(SYSTEM_TESTS):
                for lab in _labs(item):
                    plan[lab].append(_describe(item))
        config.option.lab_plan.write_text(json.dumps(plan))
    else:
        wanted = {test["id"] for test in _planned(config)}
        if missing := wanted - {item.nodeid for item in items}:
            config.stash[_MISSING] = missing
        items[:] = [item for item in items if item.nodeid in wanted]


def _labs(item):
    """The nearest marker decides. A case's own marker narrows that of its function."""
    found = list(item.iter_markers_with_node("labs"))
    choices = [set(mark.args) for node, mark in found if node is found[0][0]]
    if unknown := set().union(*choices) - set(LABS):
        raise pytest.UsageError(f"{item.nodeid}: no lab is named {', '.join(sorted(unknown))}")
    labs = set.intersection(*choices) if choices else DEFAULT_LABS
    if not labs:
        raise pytest.UsageError(f"{item.nodeid}: its labs markers leave no lab to run it in")
    return labs


def _describe(item):
    parts = [name for mark in item.iter_markers("parts") for name in mark.args]
    if hasattr(item, "callspec") and item.callspec.params.get("runtime") in RUNTIMES:
        parts.append(item.callspec.params["runtime"])
    slow = item.get_closest_marker("slow") is not None
    return {"id": item.nodeid, "file": str(item.path), "parts": parts, "slow": slow}


def pytest_terminal_summary(terminalreporter, config):
    if config.option.collectonly:
        return
    missing = config.stash.get(_MISSING, ())
    for name in sorted(missing):
        terminalreporter.line(f"FAILED {name} - planned, but not found inside the lab")

    def tests(*outcomes):
        return {r.nodeid for outcome in outcomes for r in terminalreporter.stats.get(outcome, ())}

    failed = tests("failed", "error") | set(missing)
    passed = tests("passed") - failed
    terminalreporter.line(f"{COUNTS_PREFIX}{len(passed)} {len(failed)}")
