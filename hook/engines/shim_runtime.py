"""The path by which an engine calls the shim, which decides the runtime that the shim wraps.

Where the engine's own runtime is not the one that the shim would pick, the engine gets a directory
with two links: one to the shim, and one beside it to that runtime.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from hook import files, programs
from hook.config import Config
from hook.engines import disk, install_record, own
from hook.engines.base import Edit, Engine, Options, same_file
from hook.engines.daemons import Process
from hook.engines.disk import Link
from hook.engines.view import View

_MODES = (".cdi", ".legacy")


@dataclass(frozen=True)
class Choice:
    shim: str
    links: list[Edit]
    # Paths, or "" where there is no such program.
    wraps: str
    engines_own: str

    @property
    def is_mismatched(self) -> bool:
        return _are_of_two_kinds(self.wraps, self.engines_own)


def directory_of(engine: str) -> str:
    if os.geteuid() == 0:
        return f"{own.RUNTIMES_DIRECTORY}/{engine}"
    return f"{install_record.default_directory()}/runtimes/{engine}"


def links_of(engine: str) -> list[str]:
    paths = [
        f"{directory_of(engine)}/{name}" for name in files.list_directory(directory_of(engine))
    ]
    return [*filter(os.path.islink, paths)]


def choose(engine: Engine, options: Options, runtime: str) -> Choice:
    """`runtime` is the program behind the engine's own default runtime, by name or by path."""
    process = engine.process()
    caller = engine.caller(process) if process else None
    # CRI-O gives the shim no PATH.
    shims_view = caller if engine.searches_path else None
    directory = directory_of(engine.name)
    link = f"{directory}/{programs.WRAPPED_LINK}"
    listed = options.settings.runtimes
    picked = _first(listed, shims_view)
    engines_own = wraps = _first([runtime], caller)

    configured = engine.configured(View())
    present = configured.programs.get(options.runtime_name, "")
    is_linked = os.path.dirname(present) == directory and os.path.islink(link)
    earlier = os.readlink(link) if is_linked else picked
    if options.is_given:
        return Choice(options.shim, [], picked, engines_own)
    if picked and tuple(listed) != tuple(Config().runtimes):
        wraps = picked
    elif not wraps or (configured.default == options.runtime_name and programs.find(earlier)):
        # With ours as the default, the files no longer say which was the engine's own.
        wraps = earlier
    if _are_of_two_kinds(wraps, earlier) and (count := len(engine.shims_in_use())):
        engine.notes.append(
            f"the shim goes on wrapping {earlier}, since running containers depend on that "
            f"({count}); to have it wrap {wraps}, stop them and run this again"
        )
        wraps = earlier
    elif _are_of_two_kinds(wraps, engines_own) and wraps == picked and not is_linked:
        engine.notes.append(f"its own runtime is {engines_own}, but the shim wraps {wraps}")

    targets = {}
    if wraps and not (picked and same_file(wraps, picked)):
        targets[link] = wraps
    name = own.NVIDIAS_SHIM if options.by_nvidias_name else own.SHIM
    shim = _direct_path(engine, options, caller)
    if present.endswith(_MODES) and programs.has_shim_name(present):
        # That name forces a mode, without which containers could get more.
        shim = own.program(name := os.path.basename(present))
    if targets or (options.by_nvidias_name and os.path.basename(shim) != name):
        shim = f"{directory}/{name}"
        targets[shim] = options.shim
    edits = [Edit(path, "link", disk.read(path, True), Link(to)) for path, to in targets.items()]
    return Choice(shim, edits, wraps, engines_own)


def _direct_path(engine: Engine, options: Options, caller: Process | None) -> str:
    if not options.by_nvidias_name:
        return options.shim
    if own.is_gpuhook(own.NVIDIAS_SHIM, caller):
        found = own.find_as_service(own.NVIDIAS_SHIM, caller)
        return own.NVIDIAS_SHIM if engine.searches_path or not found else found[0]
    return own.program(own.NVIDIAS_SHIM)


def _are_of_two_kinds(*runtimes: str) -> bool:
    """Two builds of one runtime read each other's state. runc and crun do not."""
    return len({"crun" in os.path.basename(path) for path in runtimes if path}) > 1


def _first(names: Sequence[str], caller: Process | None) -> str:
    """The first program of these that is no shim."""
    for name in names:
        for path in own.find_as_service(name, caller) or own.find_as_service(name):
            if not programs.has_shim_name(path) and not own.is_gpuhook(path):
                return path
    return ""
