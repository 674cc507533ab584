"""Which devices the specs on this host give an engine, and what is wrong with any of them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from hook.config import cdi_parse, cdi_specs
from hook.config.cdi_specs import SpecFile


@dataclass
class Listing:
    # The file that defines each device, by qualified name.
    devices: dict[str, str]
    problems: list[str]


def survey(directories: Sequence[str]) -> Listing:
    specs = [*map(cdi_parse.read, cdi_specs.paths_in(directories))]
    problems = [
        f"{one.path} is ignored: {one.problem}; mend or remove it" for one in specs if one.problem
    ]
    devices = {}
    for name, (winner, *others) in cdi_specs.definitions(specs).items():
        if others:
            problems.append(
                f"{winner.path} and {others[0].path} define the same devices, which hides those; "
                "remove one"
            )
        else:
            devices[name] = winner.path
    for spec in (spec for spec in specs if spec.path in devices.values()):
        if missing := [path for path in _needs(spec) if not os.path.exists(path)]:
            problems.append(
                f"{spec.path} names {missing[0]}, which is gone; generate it again, or remove it"
            )
    return Listing(devices, [*dict.fromkeys(problems)])


def _needs(spec: SpecFile) -> list[str]:
    """The host's files that every one of its devices needs."""
    needs = [mount["hostPath"] for mount in spec.common.get("mounts", ())]
    needs += [hook["path"] for hook in spec.common.get("hooks", ())]
    return [path for path in needs if path.startswith("/")]
