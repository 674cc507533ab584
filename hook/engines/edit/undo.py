"""Taking our part out of a file that someone has edited since we did."""

from dataclasses import dataclass

from hook.engines.edit import Key, Table, lookup
from hook.engines.edit.document import Document


@dataclass(frozen=True)
class Runtimes:
    """Where a file keeps its runtimes. An entry is no use in part, so it goes or stays whole."""

    table: Key
    program: Key  # Within an entry.
    default: Key


def undo(current: Document, before: Document, ours: Document, runtimes: Runtimes | None) -> None:
    """Give each value that we changed its old value back, unless it has changed again since."""
    original, written = before.table, ours.table
    if runtimes:
        original, written, runtimes = _follow_migration(current, original, written, runtimes)
    kept = _undo_added_runtimes(current, original, written, runtimes) if runtimes else set()
    _undo_values(current, (), original, written, kept)
    if runtimes:
        # An engine does not start if its default is a runtime that we have just removed.
        default = lookup(current.table, runtimes.default)
        entry = (*runtimes.table, str(default))
        if lookup(written, (*entry, *runtimes.program)) and not lookup(current.table, entry):
            previous = lookup(original, runtimes.default)
            if previous and previous != default:
                current.put(runtimes.default, previous)
            else:
                current.remove(runtimes.default)
    _drop_idle_headers(current, before, ours)


def undo_default(
    current: Document, before: Document, ours: Document, runtimes: Runtimes, unnamed: str
) -> None:
    """The same for the default runtime alone. `unnamed`, if given, stands for one never set."""
    original, written, runtimes = _follow_migration(current, before.table, ours.table, runtimes)
    earlier = lookup(original, runtimes.default) or unnamed or None
    taken = lookup(written, runtimes.default)
    if earlier != taken and lookup(current.table, runtimes.default) == taken:
        _undo_values(current, runtimes.default, earlier, taken, set())
        _drop_idle_headers(current, before, ours)


def _follow_migration(
    current: Document, original: Table, written: Table, runtimes: Runtimes
) -> tuple[Table, Table, Runtimes]:
    """The record in the terms of the file as it is: a new config version renames its plugin."""
    plugins = current.table.get("plugins")
    is_moved = runtimes.table[0] == "plugins" and not lookup(current.table, runtimes.table)
    if not is_moved or not isinstance(plugins, dict):
        return original, written, runtimes
    old, within = runtimes.table[1], runtimes.table[2:]
    new = next((name for name in plugins if lookup(plugins[name], within)), old)

    def renamed(table: Table) -> Table:
        return {**table, "plugins": {new: lookup(table, ("plugins", old)) or {}}}

    keys = Runtimes(
        ("plugins", new, *within), runtimes.program, ("plugins", new, *runtimes.default[2:])
    )
    return renamed(original), renamed(written), keys


def _drop_idle_headers(current: Document, before: Document, ours: Document) -> None:
    if current.syntax == "toml":
        current.drop_idle_headers(ours.headers() - before.headers())


def _undo_added_runtimes(
    current: Document, original: Table, written: Table, runtimes: Runtimes
) -> set[Key]:
    """Returns the entries that we added and that are now the user's."""
    before, ours, now = (
        lookup(table, runtimes.table) or {} for table in (original, written, current.table)
    )
    if not isinstance(now, dict):
        return set()
    added = [name for name in ours if name not in before and name in now]
    wrappers = [name for name in added if lookup(ours[name], runtimes.program)]
    gone = {
        name
        for name in wrappers
        if lookup(now[name], runtimes.program) == lookup(ours[name], runtimes.program)
    }
    # The rest spell out a built-in runtime, which any entry that stays would hide.
    if now.keys() - gone <= {*before, *added} - {*wrappers}:
        gone |= {name for name in added if now[name] == ours[name]}
    for name in gone:
        current.remove((*runtimes.table, name))
    return {(*runtimes.table, name) for name in added if name not in gone}


def _undo_values(
    current: Document, key: Key, original: object, written: object, kept: set[Key]
) -> None:
    if original == written or key in kept:
        return
    if isinstance(written, dict):
        for name, value in written.items():
            _undo_values(current, (*key, name), lookup(original, (name,)), value, kept)
        if key and original is None and lookup(current.table, key) == {}:
            current.remove(key)
    elif lookup(current.table, key) == written:
        if original is not None:
            current.put(key, original)
        # Whatever the user has added was written for the version that we declared.
        elif key != ("version",):
            current.remove(key)
