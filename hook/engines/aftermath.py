"""Whether an engine can still start containers once gpuhook has given something back."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from hook import places
from hook.engines import disk, host
from hook.engines.base import Engine, Reader, same_file
from hook.engines.change import Change
from hook.engines.edit import lookup
from hook.engines.edit.document import Document, Syntax
from hook.errors import ConfigError, quote

_IN_A_BUNDLE = ("/gpuhook-runtime", *(f"/compat/{name}" for name in places.SHIM_NAMES))


class _Setting(NamedTuple):
    value: str = ""
    path: str = ""


class _Roster:
    """An engine's runtimes and its default, each with the file that has the last word."""

    def __init__(self, engine: Engine, read: Reader) -> None:
        self.default = _Setting()
        self.programs: dict[str, _Setting] = {}
        self.every_program: list[_Setting] = []
        for document, keys in engine.runtime_files(read):
            if default := document.get(keys.default, str):
                self.default = _Setting(default, document.path)
            for name, entry in (document.get(keys.table, dict) or {}).items():
                program = _Setting(str(lookup(entry, keys.program) or ""), document.path)
                self.every_program.append(program)
                if program.value or name not in self.programs:
                    self.programs[name] = program

    @property
    def default_program(self) -> str:
        return self.programs.get(self.default.value, _Setting()).value


def require_working_engines(changes: Sequence[Change]) -> None:
    """Raises before anything is written. What was wrong already is no obstacle."""
    edits = [edit for change in changes for edit in change.edits]
    results = {edit.path: edit.after for edit in edits}
    links = {_place(edit.path) for edit in edits if edit.kind == "link" and edit.after is None}

    def read_result(path: str, syntax: Syntax) -> Document:
        content = results[path] if path in results else disk.read_file(path)
        return Document(path, content if isinstance(content, bytes) else None, syntax)

    for change in changes:
        if change.options and not (change.options.restore_default and change.edits):
            continue
        try:
            now = _Roster(change.engine, disk.read_document)
            then = _Roster(change.engine, read_result)
        except ConfigError:
            continue  # The engine cannot read them either, as the transaction will say.
        if change.options is None:
            _require_no_shim(then)
        _require_default(now, then, links)
        if note := _lingering_default(change, then, links):
            change.engine.notes.append(note)


def _require_no_shim(then: _Roster) -> None:
    """gpuhook's files may be deleted next."""
    for program, path in then.every_program:
        if f"/{program}".endswith(_IN_A_BUNDLE):
            raise ConfigError(
                f"{path} would still call {os.path.basename(program)}, in a copy of the runtime "
                "that install did not make; remove that runtime, and any default that names it, "
                "and run this again"
            )


def _require_default(now: _Roster, then: _Roster, links: set[str]) -> None:
    name, path = then.default
    advice = f"name another default runtime in {path}, such as runc, and run this again"
    if name in now.programs and name not in then.programs and name != "runc":
        raise ConfigError(f"the default runtime, {quote(name)}, would be gone; {advice}")
    program = then.default_program
    is_our_doing = program != now.default_program or places.find_programs(program)
    if program and is_our_doing and not _remaining(program, links):
        raise ConfigError(
            f"the default runtime, {quote(name)}, would call {quote(program)}, which would not "
            f"exist, so no container could start; install that program, or {advice}"
        )


def _lingering_default(change: Change, then: _Roster, links: set[str]) -> str:
    name, path = then.default
    if change.options:
        is_ours = name == change.options.runtime_name
        return f"{name} stays the default runtime, since {path} says so" if is_ours else ""
    # A package's link. Whatever replaces the package may bring a program of that name.
    for found in _remaining(then.default_program, links)[:1]:
        called = os.path.basename(found)
        if called in places.SHIM_NAMES and same_file(found, host.target_of(called)):
            return (
                f"its default runtime still calls gpuhook, as {found}; before gpuhook's files "
                f"go, name another default in {path}, or put NVIDIA's toolkit in their place"
            )
    return ""


def _remaining(program: str, links: set[str]) -> list[str]:
    return [path for path in places.find_programs(program) if _place(path) not in links]


def _place(path: str) -> str:
    """Where a link itself is, whichever way leads to its directory."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
