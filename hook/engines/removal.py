"""Planning an uninstall: what the record knows, what it does not, and what has to stay a while."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

from hook.engines import disk, shim_runtime, strays, verdict
from hook.engines.base import Edit, Engine
from hook.engines.change import Change, plan_uninstall
from hook.engines.install_record import Entry, Installed, InstallRecord
from hook.engines.links_and_units import LinksAndUnits
from hook.engines.preflight import require_working_engines
from hook.engines.transaction import Restart, obstacle
from hook.engines.view import View, place
from hook.errors import ConfigError


def plan(
    engines: Mapping[str, Engine], names: Sequence[str], record: InstallRecord, restart: Restart
) -> list[Change]:
    """`engines` are all that there are, and `names` those that are to go; if empty, all."""
    host = plan_uninstall(LinksAndUnits(), record)
    # A user's own record is of rootless engines, and has none of the host's files.
    is_root = os.geteuid() == 0
    if is_root:
        _add(
            host, LinksAndUnits().strays(record.parts.get(host.engine.name), bool(record.installed))
        )
    links = {place(edit.path) for edit in host.edits if edit.kind == "link"}

    found = [
        change
        for engine in engines.values()
        if (is_root or engine.name in record.parts) and (change := _plan(engine, record, links))
    ]
    changes = [change for change in found if change.engine.name in names or not names]
    _drop_repeats(changes)
    stays = any(
        change not in changes and (change.edits or change.engine.name in record.installed)
        for change in found
    )
    if not stays and (host.edits or host.engine.name in record.parts):
        for change in changes:
            _hand_over_links(host, change, restart)
        _keep_links_in_use(host, [path for one in engines.values() for path in one.shims_in_use()])
        changes.append(host)
    for change in changes:
        if count := len(change.engine.shims_in_use()):
            change.engine.notes.append(
                f"running containers still go through the shim ({count}); stop them before you "
                "delete gpuhook's files"
            )
    require_working_engines(changes)
    return changes


def remove_runtime_links(change: Change) -> None:
    """Last of all: without them, a container that was started through them could not stop."""
    engine = change.engine
    directory, links = shim_runtime.directory_of(engine.name), shim_runtime.links_of(engine.name)
    if links and (change.state == "restart-needed" or {*links} & {*engine.shims_in_use()}):
        engine.notes.append(f"{directory} stays while it is in use; run this again later")
        return
    for path in links:
        change.edits.append(Edit(path, "link", disk.read(path, is_link=True), None))
        disk.write(path, None, is_link=True)
        change.state = "written" if change.state == "unchanged" else change.state
    with suppress(OSError):
        for _ in range(3 if links else 0):
            os.rmdir(directory)
            directory = os.path.dirname(directory)


def _plan(engine: Engine, record: InstallRecord, links: set[str]) -> Change | None:
    change = plan_uninstall(engine, record)
    runtime_links = shim_runtime.links_of(engine.name)
    change.edits = [edit for edit in change.edits if edit.path not in runtime_links]
    recorded = record.parts.get(engine.name, Installed()).entries
    try:
        view = View({edit.path: edit.after for edit in change.edits})
        _add(change, strays.find(engine, view, recorded, links))
    except ConfigError:
        # A broken file of an engine that gpuhook never touched is no obstacle.
        if not recorded and b"gpuhook" in _content(engine.config_file):
            raise
    if change.edits or runtime_links or engine.name in record.parts:
        return change
    process = engine.process()
    roster = engine.in_force(process) if process and engine.follows_path else None
    calls_a_link = roster and links & {*map(place, roster.programs.values())}
    return change if calls_a_link or (process and verdict.unmet(engine, process, None)) else None


def _content(path: str) -> bytes:
    with suppress(ConfigError):
        return (path and disk.read_file(path)) or b""
    return b""


def _add(change: Change, edits: list[Edit]) -> None:
    """From here on each file counts as "the result, and our part", as a recorded one does."""
    for edit in edits:
        change.edits = [*(one for one in change.edits if one.path != edit.path), edit]
        change.entries[edit.path] = Entry(edit.kind, edit.after, (edit.before,), edit.runtimes)
        if isinstance(edit.before, bytes) and "gpuhook" not in os.path.basename(edit.path):
            change.backups[edit.path] = edit.before


def _drop_repeats(changes: list[Change]) -> None:
    """Podman and CRI-O may read one hooks.d file. The engine that recorded it knows best."""
    taken: set[str] = set()
    for change in changes:
        restored = {
            edit.path for other in changes for edit in other.edits if edit.after is not None
        }
        for edit in [*change.edits]:
            if edit.path in taken or (edit.after is None and edit.path in restored):
                change.edits.remove(edit)
                change.backups.pop(edit.path, None)
                del change.entries[edit.path]
        taken |= {edit.path for edit in change.edits}


def _hand_over_links(host: Change, change: Change, restart: Restart) -> None:
    """k3s would find the links again as it restarts, so they go in its own transaction."""
    engine = change.engine
    process = engine.process() if engine.follows_path else None
    if not process or not (roster := engine.in_force(process)):
        return
    needed = engine.shims_in_use()
    if obstacle(engine, process, engine.unit(process), restart):
        needed.append(roster.programs.get(roster.default, ""))
    _keep_links_in_use(host, needed)
    called = {*map(place, roster.programs.values())}
    for edit in [edit for edit in host.edits if place(edit.path) in called]:
        host.edits.remove(edit)
        change.edits.append(edit)
        change.entries[edit.path] = host.entries[edit.path]


def _keep_links_in_use(host: Change, called: list[str]) -> None:
    places = {place(View().find(program)) for program in called if program}
    for edit in [edit for edit in host.edits if place(edit.path) in places]:
        host.edits.remove(edit)
        host.engine.notes.append(f"{edit.path} stays while it is in use; run this again later")
