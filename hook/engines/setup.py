"""`install` and `uninstall` across engines: plan every change first, then make them in turn."""

import contextlib
import glob
import os
from collections.abc import Callable, Iterator, Sequence

from hook import files, programs
from hook.engines import install_record, links_and_units
from hook.engines.base import Engine, Options
from hook.engines.change import Change, plan_install, plan_uninstall
from hook.engines.containerd import Containerd
from hook.engines.crio import Crio, shims_in_use
from hook.engines.daemons import EngineError
from hook.engines.docker import Docker
from hook.engines.install_record import InstallRecord
from hook.engines.k3s import K3s
from hook.engines.links_and_units import LinksAndUnits
from hook.engines.podman import Podman
from hook.engines.preflight import require_working_engines
from hook.engines.transaction import Restart, Transaction
from hook.errors import GpuhookError, InputError

_TASKS = "/run/containerd/io.containerd.runtime.v2.task"
# containerd comes before Docker, which may restart with it.
ENGINES: dict[str, Callable[[str], Engine]] = {
    engine.name: engine for engine in (Containerd, Docker, Crio, Podman, K3s)
}


@contextlib.contextmanager
def locked_record(dry_run: bool = False) -> Iterator[InstallRecord]:
    """One run at a time: a second waits for the first."""
    directory = install_record.default_directory()
    if dry_run:
        yield InstallRecord(directory)
        return
    files.make_directories(directory)
    with files.lock(f"{directory}/install.lock"):
        yield InstallRecord(directory)


def require_root(command: str) -> None:
    if os.geteuid() != 0:
        raise InputError(f"{command} changes the host's configuration", "run it with sudo")


def choose(names: Sequence[str], config_file: str, record: InstallRecord) -> list[Engine]:
    """The engines that are named, or else those that are found."""
    engines = [
        make(config_file) if config_file else _as_it_runs(make, record.installed.get(name))
        for name, make in ENGINES.items()
        if name in names or not names
    ]
    if not names:
        engines = [one for one in engines if one.name in record.installed or one.is_found()]
    if not engines:
        raise EngineError(
            f"none of {', '.join(ENGINES)} was found", "install one, or name it with --engine"
        )
    return engines


def _as_it_runs(make: Callable[[str], Engine], part: install_record.Installed | None) -> Engine:
    """With the file of the last install, unless the engine runs with another and not with that."""
    found = make("")
    if part is None:
        return found
    recorded = make(part.config_file)
    return found if found.process() and not recorded.process() else recorded


def plan(engines: Sequence[Engine], options: Options, record: InstallRecord) -> list[Change]:
    changes: list[Change] = []
    for engine in engines:
        change = plan_install(engine, options, record)
        # Two engines may want the same change in gpuhook's own config.toml.
        taken = {edit.path for other in changes for edit in other.edits}
        for edit in [edit for edit in change.edits if edit.path in taken]:
            change.edits.remove(edit)
            del change.entries[edit.path]
        changes.append(change)
    require_working_engines(changes)
    return changes


def plan_removal(names: Sequence[str], record: InstallRecord) -> list[Change]:
    going = [name for name in ENGINES if name in record.parts and (name in names or not names)]
    engines = [ENGINES[name](record.parts[name].config_file) for name in going]
    if record.installed.keys() - {*going} == {LinksAndUnits.name}:
        engines.append(LinksAndUnits())
    for engine in engines:
        if count := _tasks_on_shim(engine.name):
            engine.notes.append(
                f"running containers still go through the shim ({count}); stop them before you "
                "delete gpuhook's files"
            )
    changes = [plan_uninstall(engine, record) for engine in engines]
    require_working_engines(changes)
    return changes


def _tasks_on_shim(engine: str) -> int:
    """containerd notes each task's runtime, and calls it for every later exec and stop."""
    if engine == Crio.name:
        return len(shims_in_use())
    namespace = {Docker.name: "moby", Containerd.name: "k8s.io"}.get(engine)
    notes = glob.glob(f"{_TASKS}/{namespace}/*/runtime") if namespace else []
    return sum(programs.has_shim_name(files.read_text(path)) for path in notes)


def carry_out(changes: Sequence[Change], record: InstallRecord, restart: Restart) -> None:
    """Stops at the first engine that fails. Those before it stay as they have become."""
    for index, change in enumerate(changes):
        try:
            _run(change, record, restart)
        except GpuhookError as error:
            done = [other.engine.name for other in changes[:index] if other.engine.name in ENGINES]
            if change.options and record.installed.keys() == {LinksAndUnits.name}:
                _run(plan_uninstall(LinksAndUnits(), record), record, restart)
            if done:
                cause = f"{error.cause} (done before it: {', '.join(done)})"
                raise type(error)(cause, error.remedy) from None
            raise


def _run(change: Change, record: InstallRecord, restart: Restart) -> None:
    Transaction(change, record, restart).run()
    is_host = change.engine.name == LinksAndUnits.name and change.state != "unchanged"
    if is_host and any(entry.kind == "whole" for entry in change.entries.values()):
        links_and_units.sync_units()
