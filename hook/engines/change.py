"""What an install or an uninstall is to do to one engine's files, given the install record."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from hook.engines import disk
from hook.engines.base import Edit, Engine, Options
from hook.engines.disk import Content, Link
from hook.engines.edit.document import Document
from hook.engines.edit.undo import undo, undo_default
from hook.engines.install_record import Entry, Installed, InstallRecord

State = Literal["unchanged", "planned", "written", "reloaded", "restarted", "restart-needed"]


@dataclass
class Change:
    """All that is to happen to one engine."""

    engine: Engine
    edits: list[Edit]
    entries: dict[str, Entry]
    options: Options | None  # None for an uninstall.
    holds_default: bool = False
    state: State = "planned"
    # The contents of files of ours that someone had edited, and that go.
    backups: dict[str, bytes] = field(default_factory=dict)


def plan_install(engine: Engine, options: Options, record: InstallRecord) -> Change:
    installed = record.parts.get(engine.name, Installed())
    entries = dict(installed.entries)
    planned = engine.plan(options)
    if options.restore_default and installed.holds_default:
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
    keeps_default = installed.holds_default and not options.restore_default
    return Change(engine, edits, entries, options, options.set_as_default or keeps_default)


def plan_uninstall(engine: Engine, record: InstallRecord) -> Change:
    entries = dict(record.parts[engine.name].entries)
    change = Change(engine, [], entries, None)
    for path, entry in entries.items():
        before = disk.read(path, entry.kind == "link")
        after = _without_our_part(path, before, entry)
        if before == after:
            continue
        change.edits.append(Edit(path, entry.kind, before, after, entry.runtimes))
        if before not in entry.written and isinstance(before, bytes):
            # From here on, the file as it is now counts as "the result, and our part".
            entries[path] = replace(entry, original=after, written=(before,))
            if _is_all_ours(entry):
                change.backups[path] = before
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
            if (edit := edits.get(path)) is None:
                now = disk.read_file(path)
                edit = Edit(path, entry.kind, now, now, entry.runtimes)
            # After a kill, the file may be an earlier one than the last that was recorded.
            written = edit.before if edit.before in entry.written else entry.written[-1]
            document, before, ours = _documents(path, entry, edit.after, entry.original, written)
            undo_default(document, before, ours, entry.runtimes, engine.builtin_default)
            edits[path] = replace(edit, after=document.to_bytes() or edit.after)
        elif path == engine.default_drop_in():
            edits[path] = Edit(path, entry.kind, disk.read_file(path), entry.original)
    return [*edits.values()]


def _documents(path: str, entry: Entry, *contents: Content) -> Iterator[Document]:
    for content in contents:
        assert not isinstance(content, Link)
        yield Document(path, content, "json" if entry.kind == "json" else "toml")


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
