"""CRI-O: a runtime handler in a drop-in file. A reload would skip its search for conmon."""

import os
import tomllib
from dataclasses import replace

from hook import programs
from hook.engines import daemons, disk, hooks_d, shim_runtime
from hook.engines.base import DROP_IN_STEM, NO_ANSWER, Daemon, Edit, Options, Reader, Roster
from hook.engines.daemons import Process
from hook.engines.edit import Table, lookup
from hook.engines.edit.document import Document
from hook.engines.edit.undo import Runtimes
from hook.engines.view import View
from hook.errors import ConfigError

DEFAULT_FILE = "/etc/crio/crio.conf"
DEFAULT_SOCKET = "/var/run/crio/crio.sock"
RUNTIMES = Runtimes(
    ("crio", "runtime", "runtimes"), ("runtime_path",), ("crio", "runtime", "default_runtime")
)
# Each of these would put another program in the shim's place.
_NOT_INHERITED = ("platform_runtime_paths", "inherit_default_runtime", "runtime_config_path")
_HOOKS_DIR = ("crio", "runtime", "hooks_dir")
_PLACES = ("runtime_path", "runtime_root", "monitor_path")


def model_of(earlier: list[Document], options: Options, running: Roster | None = None) -> Table:
    """The default handler, and over it whatever an earlier file has under our runtime's name."""
    handlers: Table = {}
    default = ""
    for document in earlier:
        # A handler that is repeated replaces the earlier one whole.
        for name in document.get(RUNTIMES.table, dict) or {}:
            handlers[name] = document.get((*RUNTIMES.table, name), dict)
        default = document.get(RUNTIMES.default, str) or default
    if running and running.default != options.runtime_name:
        # The built-in default depends on the release, and no file has its places.
        default = default or running.default
        known = running.entries.get(default) or {}
        handlers.setdefault(default, {key: known[key] for key in _PLACES if known.get(key)})
    candidates = [
        name
        for name in (default, "crun", "runc")
        if name not in ("", options.runtime_name)
        and (name in handlers or name == default)
        and handlers.get(name, {}).get("runtime_type", "") in ("", "oci")
    ]
    name = [*candidates, "crun"][0]
    model = handlers.get(name, {})
    # The same runtime_root as before, so that running containers are still found.
    program = {"runtime_path": model.get("runtime_path") or name}
    return {**model, **handlers.get(options.runtime_name, {}), **program}


def configure(model: Table, drop_in: Document, options: Options) -> None:
    inherited = {key: value for key, value in model.items() if key not in _NOT_INHERITED}
    for name, shim in options.runtimes.items():
        entry = inherited | (drop_in.get((*RUNTIMES.table, name), dict) or {})
        drop_in.put((*RUNTIMES.table, name), entry | {"runtime_path": shim, "runtime_type": "oci"})
    if options.set_as_default:
        drop_in.put(RUNTIMES.default, options.runtime_name)


class Crio(Daemon):
    name = "crio"
    programs = ("crio",)
    default_file, file_flags = DEFAULT_FILE, ("--config", "-c")
    searches_path = False
    runtime_request, cdi_request = "runtime handler", "CDI device"

    def __init__(self, config_file: str = "", drop_in: str = "", takes_hooks: bool = True) -> None:
        super().__init__(config_file)
        self.takes_hooks = takes_hooks
        process = self.process()
        directory = f"{self.config_file}.d"
        if process:
            directory = process.path_flag("--config-dir", "-d", default=f"{DEFAULT_FILE}.d")
        self.drop_in = drop_in or f"{directory}/{DROP_IN_STEM}.conf"

    def plan(self, options: Options) -> list[Edit]:
        earlier, later = self._other_files()
        drop_in = disk.read_document(self.drop_in, "toml")
        process = self.process()
        model = model_of(earlier, options, self.in_force(process) if process else None)
        choice = shim_runtime.choose(self, options, runtime := str(model["runtime_path"]))
        is_handback = options.restore_default and drop_in.get(RUNTIMES.default)
        # CRI-O looks a running container's default handler up again after a restart.
        is_handover = options.set_as_default and process and not drop_in.get(RUNTIMES.default)
        if choice.is_mismatched and is_handover:
            raise ConfigError(
                f"CRI-O would lose track of its running containers: its default runtime is "
                f"{choice.engines_own}, but the shim wraps {choice.wraps}",
                "remove `runtimes` from config.toml, and stop the containers that use the shim",
            )
        configure(model, drop_in, replace(options, shim=choice.shim))
        if choice.is_mismatched and is_handback and self.shims_in_use():
            raise ConfigError(
                f"CRI-O would lose track of the containers that run through the shim, since its "
                f"own default runtime is now {runtime}",
                "stop them first",
            )
        for document in later:
            if lookup(document.table, (*RUNTIMES.table, options.runtime_name)) or (
                options.set_as_default and lookup(document.table, RUNTIMES.default)
            ):
                raise ConfigError(
                    f"{document.path} would override {self.drop_in}", "give it an earlier name"
                )
        hooks = []
        if self.takes_hooks:
            present = self.hook_directories(View())
            directories = hooks_d.with_a_writable(present, options)
            if directories != present:
                drop_in.put(_HOOKS_DIR, directories)
            hooks = hooks_d.plan(directories, options, self.notes)
        return [*choice.links, *hooks, Edit.of(drop_in, RUNTIMES)]

    def drop_ins(self) -> list[str]:
        return [self.drop_in] if DROP_IN_STEM in self.drop_in else []

    def hook_directories(self, view: View) -> list[str]:
        process = self.process()
        flagged = process.flags("--hooks-dir") if process else []
        listed = [one for value in flagged for one in value.split(",")]
        if not listed:
            listed = self._setting(_HOOKS_DIR, view, [hooks_d.DEFAULT_DIRECTORY])
        return [*map(os.path.normpath, listed)]

    def cdi_directories(self, view: View) -> list[str]:
        usual = super().cdi_directories(view)
        return self._setting(("crio", "runtime", "cdi_spec_dirs"), view, usual)

    def in_force(self, process: Process) -> Roster | None:
        try:
            table = tomllib.loads(
                os.fsdecode(daemons.get(process, self._address(process), "/config") or b"")
            )
        except tomllib.TOMLDecodeError:
            return None
        if not isinstance(handlers := lookup(table, RUNTIMES.table), dict):
            return None
        return Roster(
            {name: str(lookup(one, RUNTIMES.program) or "") for name, one in handlers.items()},
            str(lookup(table, RUNTIMES.default)),
            lookup(table, _HOOKS_DIR) or (),
            handlers,
        )

    def shims_in_use(self) -> list[str]:
        """As each running container's monitor was told."""
        monitors = daemons.processes("conmon", "conmonrs")
        runtimes = [path for monitor in monitors for path in monitor.flags("-r", "--runtime")]
        return [path for path in runtimes if programs.has_shim_name(path)]

    def runtime_files(self, read: Reader) -> list[tuple[Document, Runtimes]]:
        earlier, later = self._other_files(read)
        return [(one, RUNTIMES) for one in (*earlier, read(self.drop_in, "toml"), *later)]

    def faults(self, process: Process) -> set[str]:
        return set() if self.in_force(process) else {NO_ANSWER}

    def _setting(self, key: tuple[str, ...], view: View, default: list[str]) -> list[str]:
        lists = [document.get(key, list) for document, _ in self.runtime_files(view.read)]
        return [*map(str, [default, *(one for one in lists if one is not None)][-1])]

    def _address(self, process: Process) -> str:
        earlier, later = self._other_files()
        named = [document.get(("crio", "api", "listen"), str) for document in earlier + later]
        return process.path_flag("--listen", default=[DEFAULT_SOCKET, *filter(None, named)][-1])

    def restart_risk(self, process: Process, unit: str) -> str:
        """As it starts, CRI-O deletes each pod whose handler is gone."""
        handled = self.configured(View()).programs.values()
        # It keeps a handler's name, so the shim may have moved.
        if (count := len(self.shims_in_use())) and not any(map(programs.has_shim_name, handled)):
            return f"it would drop the running containers of a handler that is gone ({count})"
        return super().restart_risk(process, unit)

    def _other_files(
        self, read: Reader = disk.read_document
    ) -> tuple[list[Document], list[Document]]:
        """What CRI-O reads before our drop-in and after it: every file, whatever its suffix."""
        paths = [
            f"{directory}/{name}"
            for directory, _, names in os.walk(os.path.dirname(self.drop_in))
            for name in names
        ]
        paths = sorted({*paths, self.drop_in}, key=lambda path: path.split("/"))
        ours = paths.index(self.drop_in)
        return (
            [read(path, "toml") for path in [self.config_file, *paths[:ours]]],
            [read(path, "toml") for path in paths[ours + 1 :]],
        )
