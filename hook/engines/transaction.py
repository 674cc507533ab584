"""Making one engine's edits: record, write, check, bring into force, or else roll back.

The record is saved first and lists both the old content and the new. So wherever a run is
killed, each file is in a state that the next run knows.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from hook import places
from hook.engines import daemons, disk
from hook.engines.base import Edit, Engine, Options
from hook.engines.daemons import EngineError, Process
from hook.engines.disk import Content, Link
from hook.engines.edit.document import Document
from hook.engines.edit.undo import undo, undo_default
from hook.engines.ledger import Entry, Installed, Ledger
from hook.errors import ConfigError, GpuhookError

Restart = Literal["never", "safe", "force"]
State = Literal["unchanged", "planned", "written", "reloaded", "restarted", "restart-needed"]


@dataclass
class Change:
    """All that is to happen to one engine."""

    engine: Engine
    edits: list[Edit]
    entries: dict[str, Entry]
    options: Options | None  # None for an uninstall.
    state: State = "planned"
    # The contents of files of ours that someone had edited, and that go.
    keepsakes: dict[str, bytes] = field(default_factory=dict)


def plan_install(engine: Engine, options: Options, ledger: Ledger) -> Change:
    entries = dict(ledger.parts.get(engine.name, Installed()).entries)
    for path, entry in entries.items():
        _sweep(path, entry)
    planned = engine.plan(options)
    if options.restore_default:
        planned = _with_earlier_default(engine, planned, entries)
    edits = []
    for edit in planned:
        known = entries.get(edit.path)
        if edit.before == edit.after:
            continue
        if known is None:
            entry = Entry(edit.kind, edit.before, (edit.after,))
        elif edit.before in known.written:
            entry = replace(known, written=(edit.before, edit.after))
        elif edit.kind == "whole" and edit.before not in (None, known.original):
            engine.notes.append(f"{edit.path} has been edited, and is left as it is")
            continue
        else:
            original = _without_our_part(edit.path, edit.before, known)
            entry = Entry(edit.kind, original, (edit.before, edit.after))
        entries[edit.path] = replace(entry, runtimes=edit.runtimes)
        edits.append(edit)
    return Change(engine, edits, entries, options)


def plan_uninstall(engine: Engine, ledger: Ledger) -> Change:
    entries = dict(ledger.parts[engine.name].entries)
    change = Change(engine, [], entries, None)
    for path, entry in entries.items():
        _sweep(path, entry)
        before = disk.read(path, entry.kind == "link")
        after = _without_our_part(path, before, entry)
        if before == after:
            continue
        change.edits.append(Edit(path, entry.kind, before, after, entry.runtimes))
        if before not in entry.written and isinstance(before, bytes):
            # From here on, the file as it is now counts as "the result, and our part".
            entries[path] = replace(entry, original=after, written=(before,))
            if _is_all_ours(entry):
                change.keepsakes[path] = before
    # Links to a file go before it does.
    change.edits.reverse()
    return change


def _with_earlier_default(
    engine: Engine, planned: list[Edit], entries: dict[str, Entry]
) -> list[Edit]:
    """The plan, with the default runtime given back in each file where an install took it."""
    edits = {edit.path: edit for edit in planned}
    for path, entry in entries.items():
        if entry.runtimes:
            now = disk.read_file(path)
            edit = edits.get(path, Edit(path, entry.kind, now, now, entry.runtimes))
            # After a kill, the file may be an earlier one than the last that was recorded.
            written = now if now in entry.written else entry.written[-1]
            document, before, ours = _documents(path, entry, edit.after, entry.original, written)
            undo_default(document, before, ours, entry.runtimes)
            edits[path] = replace(edit, after=document.to_bytes() or edit.after)
        elif path == engine.default_drop_in():
            edits[path] = Edit(path, entry.kind, disk.read_file(path), entry.original)
    return [*edits.values()]


def _documents(path: str, entry: Entry, *contents: Content) -> Iterator[Document]:
    for content in contents:
        assert not isinstance(content, Link)
        yield Document(path, content, "json" if entry.kind == "json" else "toml")


def _sweep(path: str, entry: Entry) -> None:
    if not places.is_dry_run():
        disk.sweep(path, entry.kind == "link")


def _is_all_ours(entry: Entry) -> bool:
    """A unit, or a hooks.d file: what is left of one without our part would be invalid."""
    is_hook = entry.kind == "json" and entry.runtimes is None
    return entry.kind == "whole" or (is_hook and not entry.original)


def _without_our_part(path: str, current: Content, entry: Entry) -> Content:
    if current in entry.written:
        return entry.original
    if entry.kind == "link" or not isinstance(current, bytes) or current == entry.original:
        return current
    if entry.kind == "whole" or _is_all_ours(entry):
        return entry.original
    document, before, ours = _documents(path, entry, current, entry.original, entry.written[-1])
    undo(document, before, ours, entry.runtimes)
    is_blank = not document.text.strip(" \t\r\n{}")
    return None if is_blank and entry.original is None else document.to_bytes()


class Transaction:
    def __init__(self, change: Change, ledger: Ledger, restart: Restart) -> None:
        self._change = change
        self._engine = change.engine
        self._ledger = ledger
        self._restart: Restart = restart
        self._previous = ledger.parts.get(change.engine.name)
        self._interrupted = self._previous is not None and self._previous.in_progress
        self._process = change.engine.process()
        self._unit = self._process.unit() if self._process else ""
        if self._previous and self._interrupted and not self._process:
            self._unit = self._previous.unit
        self._identity = self._process.identity if self._process else ""
        known = self._previous or Installed()
        self._is_stale = bool(self._identity) and known.stale_process == self._identity
        self._must_restart = change.engine.needs_restart() or (
            self._is_stale and known.must_restart and change.options is not None
        )
        self._has_restarted = False
        self._old_faults: set[str] = set()

    def run(self) -> None:
        engine, change = self._engine, self._change
        if not (change.edits or self._interrupted or self._is_stale or self._must_restart):
            change.state = "unchanged"
            self._finish()
            return
        # What was wrong before is no reason to roll back, but the engine would not restart on it.
        if problem := engine.config_problem(None):
            engine.notes.append(f"it could not read its configuration even before: {problem}")
            self._restart = "never"
        if self._process:
            self._old_faults = engine.faults(self._process)
        self._begin()
        try:
            change.state = self._bring_into_force(self._write(change.edits, check=not problem))
        except (GpuhookError, KeyboardInterrupt) as error:
            outcome = self._roll_back()
            if isinstance(error, KeyboardInterrupt):
                raise
            raise type(error)(f"{engine.name}: {error.args[0]}; {outcome}") from None
        self._finish()

    def _record(self, is_stale: bool) -> Installed:
        return Installed(
            self._change.entries,
            self._engine.config_file,
            stale_process=self._identity if is_stale else "",
            must_restart=is_stale and self._must_restart,
        )

    def _begin(self) -> None:
        for path, data in self._change.keepsakes.items():
            copy = f"{self._ledger.directory}/edited{path}"
            disk.write(copy, data, is_link=False, mode=0o600)
            self._engine.notes.append(f"{path} had been edited; a copy is in {copy}")
        for edit in self._change.edits:
            if edit.before is None:
                self._ledger.made_directories += disk.missing_directories(edit.path)
        part = replace(self._record(is_stale=True), in_progress=True, unit=self._unit)
        self._ledger.save(self._engine.name, part)

    def _finish(self) -> None:
        part = self._record(is_stale=self._change.state == "restart-needed")
        wanted = part if self._change.options else None
        if wanted != self._ledger.parts.get(self._engine.name):
            self._ledger.save(self._engine.name, wanted)

    def _write(self, edits: list[Edit], check: bool) -> bool:
        """Write the files, and tell whether the running engine has reloaded them."""
        process = self._process if self._restart != "never" else None
        for edit in edits:
            if disk.read(edit.path, edit.kind == "link") != edit.before:
                raise ConfigError(f"{edit.path} was changed meanwhile; run this again")
        stones = {edit.path: self._engine.stepping_stone(edit) for edit in edits if process}
        for edit in edits:
            if stone := stones.get(edit.path):
                self._admit(edit.path, stone)
            disk.write(edit.path, stone or edit.after, edit.kind == "link")
        if check and (problem := self._engine.config_problem(self._change.options)):
            raise EngineError(f"the new configuration fails its check: {problem}")
        is_reloaded = process is not None and self._engine.reload(process)
        for edit in edits:
            if stones.get(edit.path):
                disk.write(edit.path, edit.after, is_link=False)
        return is_reloaded

    def _admit(self, path: str, content: Content) -> None:
        """Record one more state of a file as our doing."""
        entries = self._change.entries
        entries[path] = replace(entries[path], written=(content, *entries[path].written))
        part = self._ledger.parts[self._engine.name]
        self._ledger.save(self._engine.name, replace(part, entries=entries))

    def _bring_into_force(self, is_reloaded: bool) -> State:
        if is_reloaded and not self._must_restart:
            return "reloaded"
        if not self._process and not self._unit:
            return "written"
        if obstacle := self._obstacle(self._process):
            what = "`--gpus` and CDI need" if is_reloaded else "it needs"
            how = f"systemctl restart {self._unit}" if self._unit else "restart it"
            self._engine.notes.append(f"{what} a restart, but {obstacle}; when it suits, {how}")
            return "restart-needed"
        self._has_restarted = True
        self._restart_engine()
        return "restarted"

    def _obstacle(self, process: Process | None) -> str:
        if self._restart == "never":
            return "it was left alone"
        if not self._unit:
            return "systemd does not run it"
        if process and self._restart == "safe":
            return self._engine.restart_risk(process, self._unit)
        return ""

    def _restart_engine(self) -> None:
        daemons.restart(self._unit)

        def new_faults() -> set[str]:
            process = self._engine.process()
            return self._engine.faults(process) - self._old_faults if process else {"it has ended"}

        if not daemons.wait_until(lambda: not new_faults()) and (faults := new_faults()):
            raise EngineError(f"after a restart {', and '.join(sorted(faults))}")

    def _roll_back(self) -> str:
        # After a killed install, the only state known to be good is the original one.
        to_original = self._interrupted and self._change.options is not None
        try:
            if to_original:
                edits = plan_uninstall(self._engine, self._ledger).edits
            else:
                edits = [
                    replace(edit, before=now, after=edit.before)
                    for edit in reversed(self._change.edits)
                    if (now := disk.read(edit.path, edit.kind == "link")) != edit.before
                    and now in (edit.after, *self._change.entries[edit.path].written)
                ]
            for edit in edits:
                disk.write(edit.path, edit.after, edit.kind == "link")
            if self._has_restarted:
                self._restart_engine()
        except GpuhookError as error:
            return f"rolling back failed too ({error.args[0]}); mend that and run this again"
        self._ledger.save(self._engine.name, None if to_original else self._previous)
        running = ", and it runs again" if self._has_restarted else ""
        return f"its files are as they were{running}"
