"""Judging a running engine by what it says that it has in force, and by what it can reach."""

import os

from hook import programs
from hook.engines import hooks_d, own
from hook.engines.base import NO_ANSWER, Engine, Options, Roster
from hook.engines.daemons import Process
from hook.engines.view import View
from hook.errors import quote


def out_of_reach(engine: Engine, process: Process, shim: str) -> str:
    """A snap, a chroot or ProtectHome may hide from the engine what the administrator sees."""
    caller = engine.caller(process)
    for path in shim, *programs.runtimes_of(shim, ()):
        for here in own.find_as_service(path, caller)[:1]:
            there = caller.find(path)
            if there is None or not os.path.samestat(there, os.stat(here)):
                return (
                    f"its process {caller.pid} cannot see {os.path.realpath(here)}, which a snap, "
                    "a chroot or a unit's ProtectHome may hide"
                )
    return ""


def unmet(engine: Engine, process: Process, options: Options | None, restores: bool = False) -> str:
    """How the engine differs from what an install, or with no `options` an uninstall, is for."""
    if not engine.can_be_asked(process):
        return ""
    if (roster := engine.in_force(process)) is None:
        return f"{NO_ANSWER} when asked for its runtimes" if options else ""
    if options is None:
        return _leftover(engine, process, roster)
    files, name = engine.configured(View()), options.runtime_name
    program, wanted = roster.programs.get(name), files.programs.get(name, "")
    if program is None:
        return f"it runs with no runtime {quote(name)}"
    is_right = own.is_gpuhook(program, process) if engine.follows_path else program == wanted
    if not is_right:
        return f"its runtime {quote(name)} calls {quote(program)}"
    for other, shim in () if engine.follows_path else options.more_runtimes.items():
        if roster.programs.get(other) != shim:
            return f"it runs with no runtime {quote(other)} that calls {quote(shim)}"
    is_wanted = options.set_as_default or files.default == name
    is_unwanted = restores and not is_wanted
    if (is_wanted and roster.default != name) or (is_unwanted and roster.default == name):
        return f"its default runtime is {quote(roster.default)}"
    if options.hook and engine.takes_hooks and not hooks_d.entries(roster.hook_directories, View()):
        return f"it reads hooks only from {', '.join(roster.hook_directories) or 'nowhere'}"
    return out_of_reach(engine, process, program)


def _leftover(engine: Engine, process: Process, roster: Roster) -> str:
    for name, program in roster.programs.items():
        # Others may well name NVIDIA's program before it is installed, as MicroK8s does.
        is_found_itself = engine.follows_path and programs.has_shim_name(program)
        if own.is_own_path(program) or (is_found_itself and not process.find(program)):
            return f"its runtime {quote(name)} still calls {quote(program)}"
    return ""
