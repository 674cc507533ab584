"""Parts: what the lab fetches or builds once, outside, and keeps in the cache.

Every module in this package is imported, so a new file here is all that a new part needs.
"""

import functools
import hashlib
import importlib
import os
import pkgutil
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.lab.base import CACHE, LabError, current_lab, locked

DEFAULT = ("runc", "driver-550", "nvml", "image")
# The parts that were asked for, so that a test which forgets one fails on a warm cache too.
DECLARED_VARIABLE = "GPUHOOK_LAB_PARTS"


class Part(NamedTuple):
    build: Callable
    arguments: tuple
    sources: tuple
    needs: tuple


_registry = {}


def part(name, *arguments, sources=(), needs=()):
    """Register `function(directory, *arguments)` as the way to build a part.

    It is built again when the function's module, a file in `sources` or a part in `needs` changes.
    """

    def register(function):
        if name in _registry:
            raise LabError(f"two parts are named {name!r}")
        _registry[name] = Part(function, arguments, tuple(sources), tuple(needs))
        return function

    return register


@functools.cache
def known():
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return _registry


def _find(name):
    if name not in known():
        raise LabError(f"no part is named {name!r}; choose from {', '.join(sorted(known()))}")
    return known()[name]


def with_needs(names):
    return {each for name in names for each in (name, *with_needs(_find(name).needs))}


@functools.cache
def _directory(name):
    recipe = _find(name)
    digest = hashlib.sha256()
    for source in (sys.modules[recipe.build.__module__].__file__, *recipe.sources):
        digest.update(Path(source).read_bytes())
    for need in recipe.needs:
        digest.update(_directory(need).name.encode())
    return CACHE / "parts" / f"{name}-{digest.hexdigest()[:12]}"


def path(name):
    """The directory of a part. Outside a lab, it is built if need be."""
    directory = _directory(name)
    # Programs record their own place, so a part cannot be built elsewhere and renamed.
    complete = directory / ".complete"
    if current_lab():
        if name not in os.environ.get(DECLARED_VARIABLE, "").split(",") or not complete.exists():
            raise LabError(f'ask for this part with @pytest.mark.parts("{name}") or --parts {name}')
    elif not complete.exists():
        with locked(CACHE / "locks" / directory.name):
            if not complete.exists():
                _build(name, directory)
                complete.touch()
    return directory


def _build(name, directory):
    recipe = _find(name)
    for need in recipe.needs:
        path(need)
    print(f"lab: preparing {name}", file=sys.stderr, flush=True)
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    recipe.build(directory, *recipe.arguments)
