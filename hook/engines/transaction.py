"""Making one engine's edits: record, write, check, bring into force, or else roll back.

The record is saved first and lists both the old content and the new. So wherever a run is
killed, each file is in a state that the next run knows.
"""

from dataclasses import replace
from typing import Literal

from hook.engines import daemons, disk, verdict
from hook.engines.base import Edit, Engine, Options
from hook.engines.change import Change, State, plan_uninstall
from hook.engines.daemons import EngineError, Process
from hook.engines.install_record import Entry, Installed, InstallRecord
from hook.engines.view import View
from hook.errors import ConfigError, GpuhookError

Restart = Literal["never", "safe", "force"]


def obstacle(engine: Engine, process: Process | None, unit: str, restart: Restart) -> str:
    """Why the engine is not to be restarted now, or ""."""
    if restart == "never":
        return "it was left alone"
    if not unit:
        return "systemd does not run it"
    return engine.restart_risk(process, unit) if process and restart == "safe" else ""


class Transaction:
    def __init__(self, change: Change, record: InstallRecord, restart: Restart) -> None:
        self._change = change
        self._engine = change.engine
        self._record = record
        self._restart: Restart = restart
        self._previous = record.parts.get(change.engine.name)
        self._interrupted = self._previous is not None and self._previous.in_progress
        self._process = change.engine.process()
        self._unit = change.engine.unit(self._process) if self._process else ""
        if self._previous and self._interrupted and not self._process:
            self._unit = self._previous.unit
        self._identity = self._process.identity if self._process else ""
        known = self._previous or Installed()
        self._is_stale = bool(self._identity) and known.stale_process == self._identity
        self._must_restart = change.engine.must_restart or (
            self._is_stale and known.must_restart and change.options is not None
        )
        self._has_restarted = self._has_reloaded = False
        self._restores = bool(
            change.options and change.options.restore_default and known.holds_default
        )
        self._old_faults: set[str] = set()

    def run(self) -> None:
        engine, change = self._engine, self._change
        for path, entry in change.entries.items():
            disk.sweep(path, entry.kind == "link")
        is_due = change.edits or self._interrupted or self._is_stale or self._must_restart
        if not is_due and not self._unmet():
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
            if change.state in ("reloaded", "restarted"):
                self._require_effect()
        except (GpuhookError, KeyboardInterrupt) as error:
            outcome = self._roll_back()
            if isinstance(error, KeyboardInterrupt):
                raise
            raise type(error)(f"{engine.name}: {error.message}", outcome) from None
        self._finish()

    def _unmet(self) -> str:
        if not (process := self._engine.process()):
            return "it has ended" if self._process else ""
        return verdict.unmet(self._engine, process, self._change.options, self._restores)

    def _require_effect(self) -> None:
        def answers() -> bool:
            process = self._engine.process()
            return bool(
                process
                and (not self._engine.can_be_asked(process) or self._engine.in_force(process))
            )

        # containerd tells systemd that it is ready before its CRI plugin is.
        if self._change.options:
            daemons.wait_until(answers)
        if unmet := self._unmet():
            what = "restart" if self._has_restarted else "reload"
            raise EngineError(f"after a {what}, {unmet}", f"look at {self._engine.where_to_look()}")
        if (process := self._engine.process()) and not self._engine.can_be_asked(process):
            self._engine.notes.append("it cannot be asked which runtimes it has in force")

    def _require_reach(self, process: Process, options: Options) -> None:
        """Before the engine takes up a runtime with which no container could start."""
        shim = self._engine.configured(View()).programs.get(options.runtime_name, "")
        if hidden := verdict.out_of_reach(self._engine, process, shim):
            raise EngineError(hidden, "put gpuhook where the engine can see it")

    def _part(self, is_stale: bool) -> Installed:
        return Installed(
            self._change.entries,
            self._engine.config_file,
            stale_process=self._identity if is_stale else "",
            must_restart=is_stale and self._must_restart,
            holds_default=self._change.holds_default,
            asked_hooks=self._change.asked_hooks,
        )

    def _begin(self) -> None:
        for path, data in self._change.backups.items():
            copy = f"{self._record.directory}/edited{path}"
            disk.write(copy, data, is_link=False, mode=0o600)
            self._engine.notes.append(
                f"{path} had changes that are not on record; a copy is in {copy}"
            )
        for edit in self._change.edits:
            if edit.before is None:
                self._record.made_directories += disk.missing_directories(edit.path)
        part = replace(self._part(is_stale=True), in_progress=True, unit=self._unit)
        if self._previous and self._previous.holds_default:
            part = replace(part, holds_default=True)  # Until the files say otherwise.
        self._record.save(self._engine.name, part)

    def _finish(self) -> None:
        is_stale = self._change.state == "restart-needed"
        wanted = None
        if self._change.options:
            for path in self._change.released:
                del self._change.entries[path]
            wanted = self._part(is_stale)
        elif is_stale and self._identity:
            wanted = replace(self._part(is_stale), entries={}, is_leaving=True)
        if wanted != self._record.parts.get(self._engine.name) or self._change.released:
            self._record.save(self._engine.name, wanted)

    def _write(self, edits: list[Edit], check: bool) -> bool:
        """Write the files, and tell whether the running engine has reloaded them."""
        process = self._process if self._restart != "never" else None
        for edit in edits:
            if disk.read(edit.path, edit.kind == "link") != edit.before:
                raise ConfigError(f"{edit.path} was changed meanwhile", "run this again")
        for edit in edits:
            disk.write(edit.path, edit.after, edit.kind == "link")
        if check and (problem := self._engine.config_problem(self._change.options)):
            raise EngineError(f"the new configuration fails its check: {problem}")
        if self._process and self._change.options:
            self._require_reach(self._process, self._change.options)
        self._has_reloaded = process is not None and self._reload(process)
        return self._has_reloaded

    def _reload(self, process: Process) -> bool:
        is_edited = bool(self._change.edits)
        if (interim := self._engine.interim_edit(process)) is None:
            return self._engine.reload(process, is_edited)
        self._admit(interim)
        disk.write(interim.path, interim.after, is_link=False)
        try:
            return self._engine.reload(process, is_edited)
        finally:
            disk.write(interim.path, interim.before, is_link=False)

    def _admit(self, interim: Edit) -> None:
        """Record one more state of a file as our doing, unless a user's edits would go with it."""
        entries = self._change.entries
        entry = entries.get(interim.path)
        if self._change.options is None:
            entries[interim.path] = Entry(
                interim.kind, interim.before, (interim.after,), interim.runtimes
            )
        elif entry and interim.before in entry.written:
            entries[interim.path] = replace(entry, written=(interim.after, *entry.written))
        self._record.made_directories += disk.missing_directories(interim.path)
        part = self._record.parts[self._engine.name]
        self._record.save(self._engine.name, replace(part, entries=entries))

    def _bring_into_force(self, is_reloaded: bool) -> State:
        if is_reloaded and not self._must_restart:
            return "reloaded"
        if not self._process and not self._unit:
            return "written"
        if reason := obstacle(self._engine, self._process, self._unit, self._restart):
            what = "`--gpus` and CDI need" if is_reloaded else "it needs"
            how = f"systemctl restart {self._unit}" if self._unit else "restart it"
            self._engine.notes.append(f"{what} a restart, but {reason}; when it suits, {how}")
            return "restart-needed"
        self._has_restarted = True
        self._restart_engine()
        return "restarted"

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
                edits = plan_uninstall(self._engine, self._record).edits
            else:
                edits = [
                    replace(edit, before=now, after=edit.before)
                    for edit in reversed(self._change.edits)
                    if (now := disk.read(edit.path, edit.kind == "link")) != edit.before
                    and now in (edit.after, *self._change.entries[edit.path].written)
                ]
            for edit in edits:
                disk.write(edit.path, edit.after, edit.kind == "link")
            if self._has_restarted and (edits or not self._engine.process()):
                self._restart_engine()
            elif self._has_reloaded and (process := self._engine.process()):
                self._reload(process)
        except GpuhookError as error:
            return f"rolling back failed too ({error.message}); mend that and run this again"
        self._record.save(self._engine.name, None if to_original else self._previous)
        running = ", and it runs again" if self._has_restarted else ""
        return f"its files are as they were{running}"
