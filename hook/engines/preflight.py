"""Whether an engine can still start containers once gpuhook has given something back."""

import os
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from hook import programs
from hook.engines import disk, own
from hook.engines.base import Engine, Reader
from hook.engines.change import Change
from hook.engines.edit import lookup
from hook.engines.view import View, place
from hook.errors import ConfigError, quote


class _Setting(NamedTuple):
    value: str = ""
    path: str = ""


class _Roster:
    """An engine's runtimes and its default, each with the file that has the last word."""

    def __init__(self, engine: Engine, read: Reader) -> None:
        self.default = _Setting()
        self.programs: dict[str, str] = {}
        # Docker's `options` and CRI-O's `platform_runtime_paths` may name a program too.
        self.every_value: list[_Setting] = []
        self._engine = engine
        for document, keys in engine.runtime_files(read):
            if default := document.get(keys.default, str):
                self.default = _Setting(default, document.path)
            for name, entry in (document.get(keys.table, dict) or {}).items():
                values = [*_texts(entry)]
                self.every_value += [_Setting(value, document.path) for value in values]
                shims = [value for value in values if programs.has_shim_name(value)]
                program = str(lookup(entry, keys.program) or [*shims, ""][0])
                self.programs[name] = program or self.programs.get(name, "")

    @cached_property
    def _engines_path(self) -> list[str] | None:
        process = self._engine.process()
        return process.search_path() if process else None

    @property
    def default_program(self) -> str:
        return self.programs.get(self.default.value, "")

    def find(self, program: str, without: Collection[str] = ()) -> list[str]:
        """What the engine may take a program's name for."""
        elsewhere = [] if "/" in program else self._engines_path or []
        names = [*(f"{directory}/{program}" for directory in elsewhere), program]
        found = [path for name in names for path in programs.find(name)]
        return [path for path in found if place(path) not in without]

    def can_judge(self, program: str) -> bool:
        """An engine that does not run has a PATH that nobody can tell."""
        return "/" in program or programs.has_shim_name(program) or self._engines_path is not None


def require_working_engines(changes: Sequence[Change]) -> None:
    """Raises before anything is written. What was wrong already is no obstacle."""
    edits = [edit for change in changes for edit in change.edits]
    results = {edit.path: edit.after for edit in edits}
    links = {place(edit.path) for edit in edits if edit.kind == "link" and edit.after is None}

    for change in changes:
        if change.options and not (change.options.restore_default and change.edits):
            continue
        try:
            now = _Roster(change.engine, disk.read_document)
            then = _Roster(change.engine, View(results).read)
        except ConfigError:
            continue  # The engine cannot read them either, as the transaction will say.
        if change.options is None:
            _require_no_shim(then)
        _require_default(now, then, links)
        if note := _lingering_default(change, then, links):
            change.engine.notes.append(note)


def _require_no_shim(then: _Roster) -> None:
    """gpuhook's files may be deleted next."""
    for program, path in then.every_value:
        if own.is_own_path(program):
            raise ConfigError(
                f"{path} would still call {os.path.basename(program)}, in a copy of the runtime "
                "that install did not make",
                "remove that runtime, and any default that names it, and run this again",
            )


def _require_default(now: _Roster, then: _Roster, links: set[str]) -> None:
    name, path = then.default
    advice = f"name another default runtime in {path}, such as runc, and run this again"
    if name in now.programs and name not in then.programs and name != "runc":
        raise ConfigError(f"the default runtime, {quote(name)}, would be gone", advice)
    program = then.default_program
    is_our_doing = program != now.default_program or then.find(program)
    if program and is_our_doing and then.can_judge(program) and not then.find(program, links):
        raise ConfigError(
            f"the default runtime, {quote(name)}, would call {quote(program)}, which would not "
            f"exist, so no container could start",
            f"install that program, or {advice}",
        )


def _lingering_default(change: Change, then: _Roster, links: set[str]) -> str:
    name, path = then.default
    if change.options:
        is_ours = name == change.options.runtime_name
        return f"{name} stays the default runtime, since {path} says so" if is_ours else ""
    # A package's link. Whatever replaces the package may bring a program of that name.
    for found in then.find(then.default_program, links)[:1]:
        if programs.has_shim_name(found) and own.is_gpuhook(found):
            return (
                f"its default runtime still calls gpuhook, as {found}; before gpuhook's files "
                f"go, name another default in {path}, or put NVIDIA's toolkit in their place"
            )
    return ""


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for inner in value.values():
            yield from _texts(inner)
