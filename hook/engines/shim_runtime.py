"""Making sure that the shim has a runtime to wrap, and that it is the one the engine used."""

import os

from hook import programs
from hook.engines import disk
from hook.engines.base import Edit, Options, same_file
from hook.errors import ConfigError

DEFAULT_FILE = "/etc/gpuhook/config.toml"
_KEY = ("nvidia-container-runtime", "runtimes")


def agree(options: Options, runtime: str, notes: list[str], required: bool = False) -> list[Edit]:
    """`runtime` is the program behind the engine's default runtime, by name or by path."""
    listed = options.settings.runtimes
    ours, theirs = _first_found(*listed), _first_found(runtime)
    if not theirs or same_file(theirs[0], options.shim) or "nvidia" in os.path.basename(runtime):
        return []
    path = options.settings.path or DEFAULT_FILE
    if not ours:
        # CRI-O's packages, for one, keep their runtime off PATH.
        document = disk.read_document(path, "toml")
        document.put(_KEY, [*theirs, *listed])
        return [Edit.of(document)]
    if _are_of_two_kinds(ours + theirs):
        cause = f"its default runtime is {theirs[0]}, but the shim wraps {ours[0]}"
        remedy = f'to use the same, set runtimes = ["{theirs[0]}"] under [{_KEY[0]}] in {path}'
        if required:
            cause = f"the engine would lose track of its running containers: {cause}"
            raise ConfigError(cause, remedy)
        notes.append(f"{cause}; {remedy}")
    return []


def differs(options: Options, runtime: str) -> bool:
    """Whether the shim wraps a runtime that would not find `runtime`'s containers."""
    return _are_of_two_kinds(_first_found(*options.settings.runtimes) + _first_found(runtime))


def _are_of_two_kinds(runtimes: list[str]) -> bool:
    """Two builds of one runtime read each other's state. runc and crun do not."""
    return len({"crun" in os.path.basename(path) for path in runtimes}) > 1


def _first_found(*names: str) -> list[str]:
    return [path for name in names for path in programs.find(name)][:1]
