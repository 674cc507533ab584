"""`install` and `uninstall` across engines: plan every change first, then make them in turn."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence

from hook import files
from hook.engines import install_record, links_and_units, removal
from hook.engines.base import Engine, Options
from hook.engines.change import Change, plan_install, plan_uninstall
from hook.engines.containerd import Containerd, generator_of
from hook.engines.crio import Crio
from hook.engines.daemons import EngineError
from hook.engines.docker import Docker
from hook.engines.install_record import InstallRecord
from hook.engines.k0s import K0s
from hook.engines.links_and_units import LinksAndUnits
from hook.engines.microk8s import MicroK8s
from hook.engines.podman import Podman
from hook.engines.preflight import require_working_engines
from hook.engines.rancher import K3s, Rke2
from hook.engines.transaction import Restart, Transaction
from hook.errors import GpuhookError, InputError

# containerd comes before Docker, which may restart with it.
ENGINES: dict[str, Callable[[str], Engine]] = {
    engine.name: engine for engine in (Containerd, Docker, Crio, Podman, K3s, Rke2, K0s, MicroK8s)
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
        ENGINES[name](config_file) if config_file else _as_it_runs(name, record.installed.get(name))
        for name in ENGINES
        if name in names
    ] or present(record)
    for engine in engines if config_file else ():
        if not engine.process() and ENGINES[engine.name]("").process():
            engine.notes.append(f"the {engine.name} that is running does not read {config_file}")
    if not engines:
        raise EngineError(
            f"none of {', '.join(ENGINES)} was found", "install one, or name it with --engine"
        )
    return engines


def present(record: InstallRecord) -> list[Engine]:
    """The engines that are found, or that were set up."""
    engines = []
    for name in ENGINES:
        part = record.installed.get(name)
        if part and name == Containerd.name and generator_of(part.config_file):
            part = None  # Release 0.1 took a distribution's containerd for the host's own.
        engine = _as_it_runs(name, part)
        if engine.is_found() or (part and not engine.is_displaced()):
            engines.append(engine)
    return engines


def _as_it_runs(name: str, part: install_record.Installed | None) -> Engine:
    """With the file of the last install, unless the engine runs with another and not with that."""
    make = ENGINES[name]
    found = make("")
    if part is None:
        return found
    recorded = make(part.config_file)
    return found if found.process() and not recorded.process() else recorded


def plan(engines: Sequence[Engine], options: Options, record: InstallRecord) -> list[Change]:
    changes: list[Change] = []
    for engine in engines:
        change = plan_install(engine, options, record)
        # Podman and CRI-O may read one hooks.d file.
        taken = {edit.path for other in changes for edit in other.edits}
        for edit in [edit for edit in change.edits if edit.path in taken]:
            change.edits.remove(edit)
            if edit.path not in change.released:
                del change.entries[edit.path]
        changes.append(change)
    require_working_engines(changes)
    return changes


def plan_removal(names: Sequence[str], record: InstallRecord, restart: Restart) -> list[Change]:
    engines = {
        name: make(record.parts.get(name, install_record.Installed()).config_file)
        for name, make in ENGINES.items()
    }
    return removal.plan(engines, names, record, restart)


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
    if change.options is None:
        removal.remove_runtime_links(change)
    is_host = change.engine.name == LinksAndUnits.name and change.state != "unchanged"
    if is_host and any(entry.kind == "whole" for entry in change.entries.values()):
        links_and_units.sync_units()
