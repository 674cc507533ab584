"""What an install or an uninstall is to do to one engine's files, given the install record."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from hook.engines import disk, hooks_d
from hook.engines.base import Edit, Engine, Options
from hook.engines.disk import Content, Link
from hook.engines.edit import lookup
from hook.engines.edit.document import Document
from hook.engines.edit.undo import undo, undo_default
from hook.engines.install_record import Entry, Installed, InstallRecord

State = Literal["unchanged", "planned", "written", "reloaded", "restarted", "restart-needed"]


@dataclass(eq=False)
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
    # Files that an install gives back, and that the record forgets once it has.
    released: list[str] = field(default_factory=list)
    asked_hooks: list[str] = field(default_factory=list)


def plan_install(engine: Engine, options: Options, record: InstallRecord) -> Change:
    installed = record.parts.get(engine.name, Installed())
    entries = dict(installed.entries)
    planned = engine.plan(options)
    if options.restore_default and installed.holds_default:
        planned = _with_earlier_default(engine, planned, entries)
    asked = _asked_hooks(planned, options, installed)
    kept = {*asked, *(path for part in record.parts.values() for path in part.asked_hooks)}
    released = _unasked_hooks(engine, entries, kept)
    edits = []
    for edit in [edit for edit in planned if edit.path not in released]:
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
    change = Change(engine, edits, entries, options, options.set_as_default or keeps_default)
    change.asked_hooks, change.released = asked, released
    _give_back(change, released)
    return change


def is_hook(entry: Entry | Edit) -> bool:
    return entry.kind == "json" and entry.runtimes is None


def _asked_hooks(planned: list[Edit], options: Options, installed: Installed) -> list[str]:
    asked = [edit.path for edit in planned if options.hook and is_hook(edit)]
    for path, entry in installed.entries.items():
        # Release 0.1 recorded no wish, but only its nvidia-ctk wrote one of NVIDIA's names.
        if is_hook(entry) and not entry.original:
            [written] = _documents(path, entry, entry.written[-1])
            asked += [path] * (lookup(written.table, ("hook", "args")) != ["gpuhook", "prestart"])
    return sorted({*asked, *installed.asked_hooks})


def _unasked_hooks(engine: Engine, entries: dict[str, Entry], asked: set[str]) -> list[str]:
    """The entry that release 0.1 gave every Podman, and the drop-in that made Podman read it."""
    paths = [
        path
        for path, entry in entries.items()
        if os.path.basename(path) == hooks_d.FILE_NAME and not entry.original and path not in asked
    ]
    for path in filter(os.path.exists, paths):
        engine.notes.append(
            f"{path} is removed, since it let any image take GPUs; ask with --device "
            "nvidia.com/gpu=ID, or have it back with `gpuhook install --hook`"
        )
    drop_ins = [
        path for path in engine.drop_ins() if path in entries and not entries[path].runtimes
    ]
    return [*paths, *drop_ins] if paths and not asked else paths


def plan_uninstall(engine: Engine, record: InstallRecord) -> Change:
    entries = dict(record.parts.get(engine.name, Installed()).entries)
    change = Change(engine, [], entries, None)
    # Links to a file go before it does.
    _give_back(change, [*reversed(entries)])
    return change


def _give_back(change: Change, paths: list[str]) -> None:
    entries = change.entries
    for path in paths:
        entry = entries[path]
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
    return entry.kind == "whole" or (is_hook(entry) and not entry.original)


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
