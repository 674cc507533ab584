"""gpuhook's entries that the install record does not know, found by what they call."""

from collections.abc import Collection

from hook import programs
from hook.engines import disk, hooks_d, own, shim_runtime
from hook.engines.base import Edit, Engine, same_file
from hook.engines.edit import lookup
from hook.engines.edit.document import Document
from hook.engines.edit.undo import Runtimes
from hook.engines.install_record import Entry
from hook.engines.view import View, place

_OWN_HOOKS = ("/gpuhook", *(f"/compat/{name}" for name in programs.HOOK_NAMES))


def find(
    engine: Engine, view: View, entries: dict[str, Entry], links: Collection[str]
) -> list[Edit]:
    """What is left to do in `view`, which is the host after the record's `entries` are undone.

    `links` are those of ours on PATH that are to go.
    """
    edits = {edit.path: edit for edit in _runtimes(engine, view, entries, links)}
    whole = [path for path in engine.drop_ins() if view.data(path) is not None]
    if engine.takes_hooks:
        usual = hooks_d.DEFAULT_DIRECTORY, hooks_d.LOCAL_DIRECTORY
        for hook in hooks_d.entries({*engine.hook_directories(View()), *usual}, view):
            program = hooks_d.program_of(hook)
            if program.endswith(_OWN_HOOKS) or place(program) in links:
                whole.append(hook.path)
    edits |= {path: Edit(path, "whole", disk.read_file(path), None) for path in whole}
    return [*edits.values()]


def _runtimes(
    engine: Engine, view: View, entries: dict[str, Entry], links: Collection[str]
) -> list[Edit]:
    files = engine.runtime_files(view.read)
    roster = engine.configured(view)
    is_recorded = any(entry.runtimes for entry in entries.values())
    after = View(dict.fromkeys(links))

    def is_ours(name: str, program: str) -> bool:
        loses_its_link = program and view.find(program) and not after.find(program)
        return own.is_own_path(program) or bool(
            loses_its_link and not is_recorded and name in ("nvidia", roster.default)
        )

    def was_there_before(document: Document) -> bool:
        """Beside a recorded install, any other entry is a copy that the user made."""
        entry = entries.get(document.path)
        return (
            entry is not None and isinstance(entry.original, bytes) and b"gpuhook" in entry.original
        )

    gone = set()
    for document, keys in files:
        if not is_recorded or was_there_before(document):
            for name, entry in [*(document.get(keys.table, dict) or {}).items()]:
                if is_ours(name, str(lookup(entry, keys.program) or "")):
                    document.remove((*keys.table, name))
                    gone.add(name)
    edits = []
    for document, keys in files:
        if document.get(keys.default) in gone - {"runc"}:
            _replace_default(engine, document, keys, roster.programs.items(), gone)
        if document.to_bytes() != (document.source or b""):
            if document.syntax == "json" and document.get(keys.table) == {}:
                document.remove(keys.table)
            now = disk.read_file(document.path)
            edits.append(Edit(document.path, document.syntax, now, document.to_bytes(), keys))
    return edits


def _replace_default(
    engine: Engine,
    document: Document,
    keys: Runtimes,
    runtimes: Collection[tuple[str, str]],
    gone: set[str],
) -> None:
    """With the runtime that the shim wrapped, or else the engine's built-in default."""
    link = f"{shim_runtime.directory_of(engine.name)}/{programs.WRAPPED_LINK}"
    for name, program in runtimes:
        if name not in gone and any(same_file(link, path) for path in own.find_as_service(program)):
            document.put(keys.default, name)
            return
    document.remove(keys.default)
    names = {name for name, _ in runtimes} - gone
    if keys.table[0] == "plugins" and names and "runc" not in names:
        # In containerd 1.x any runtime in the file hides the built-in one.
        document.put((*keys.table, "runc"), {"runtime_type": "io.containerd.runc.v2"})
