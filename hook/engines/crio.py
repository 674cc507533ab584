"""CRI-O: a runtime handler in a drop-in file. A reload would skip its search for conmon."""

import os

from hook import programs
from hook.engines import daemons, disk, shim_runtime
from hook.engines.base import NO_ANSWER, Daemon, Edit, Options, Reader
from hook.engines.daemons import Process
from hook.engines.edit import Table, lookup
from hook.engines.edit.document import Document
from hook.engines.edit.undo import Runtimes
from hook.errors import ConfigError

DEFAULT_FILE = "/etc/crio/crio.conf"
DEFAULT_SOCKET = "/var/run/crio/crio.sock"
# The last file wins, and NVIDIA's is 99-nvidia.toml.
DROP_IN_NAME = "zz-gpuhook.conf"
RUNTIMES = Runtimes(
    ("crio", "runtime", "runtimes"), ("runtime_path",), ("crio", "runtime", "default_runtime")
)
# Each of these would put another program in the shim's place.
_NOT_INHERITED = ("platform_runtime_paths", "inherit_default_runtime", "runtime_config_path")


def configure(earlier: list[Document], drop_in: Document, options: Options) -> str:
    """Fill the drop-in, and return the program of the handler that it is modelled on."""
    handlers: Table = {}
    default = ""
    for document in earlier:
        # A handler that is repeated replaces the earlier one whole.
        for name in document.get(RUNTIMES.table, dict) or {}:
            handlers[name] = document.get((*RUNTIMES.table, name), dict)
        default = document.get(RUNTIMES.default, str) or default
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
    entry = {**model, **handlers.get(options.runtime_name, {})}
    entry = {key: value for key, value in entry.items() if key not in _NOT_INHERITED}
    key = (*RUNTIMES.table, options.runtime_name)
    entry |= drop_in.get(key, dict) or {}
    drop_in.put(key, entry | {"runtime_path": options.shim, "runtime_type": "oci"})
    if options.set_as_default:
        drop_in.put(RUNTIMES.default, options.runtime_name)
    return str(model.get("runtime_path") or name)


def shims_in_use() -> list[str]:
    """The shim of each running container that has one, as its monitor was told."""
    monitors = daemons.processes("conmon", "conmonrs")
    runtimes = [path for monitor in monitors for path in monitor.flags("-r", "--runtime")]
    return [path for path in runtimes if programs.has_shim_name(path)]


class Crio(Daemon):
    name = "crio"
    programs = ("crio",)
    default_file, file_flags = DEFAULT_FILE, ("--config", "-c")

    def __init__(self, config_file: str = "", drop_in: str = "") -> None:
        super().__init__(config_file)
        process = self.process()
        directory = f"{self.config_file}.d"
        if process:
            directory = process.path_flag("--config-dir", "-d", default=f"{DEFAULT_FILE}.d")
        self.drop_in = drop_in or f"{directory}/{DROP_IN_NAME}"

    def plan(self, options: Options) -> list[Edit]:
        earlier, later = self._other_files()
        drop_in = disk.read_document(self.drop_in, "toml")
        runtime = configure(earlier, drop_in, options)
        is_handback = options.restore_default and drop_in.get(RUNTIMES.default)
        if is_handback and shims_in_use() and shim_runtime.differs(options, runtime):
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
        # CRI-O looks a running container's default handler up again after a restart.
        is_handover = options.set_as_default and self.process() is not None
        agreed = shim_runtime.agree(options, runtime, self.notes, required=is_handover)
        return [Edit.of(drop_in, RUNTIMES), *agreed]

    def runtime_files(self, read: Reader) -> list[tuple[Document, Runtimes]]:
        earlier, later = self._other_files(read)
        return [(one, RUNTIMES) for one in (*earlier, read(self.drop_in, "toml"), *later)]

    def faults(self, process: Process) -> set[str]:
        earlier, later = self._other_files()
        named = [document.get(("crio", "api", "listen"), str) for document in earlier + later]
        listen = process.path_flag("--listen", default=[DEFAULT_SOCKET, *filter(None, named)][-1])
        return set() if daemons.get_json(listen, "/info") else {NO_ANSWER}

    def restart_risk(self, process: Process, unit: str) -> str:
        """As it starts, CRI-O deletes each pod whose handler is gone."""
        handled = {
            str(lookup(handler, RUNTIMES.program))
            for document, _ in self.runtime_files(disk.read_document)
            for handler in (document.get(RUNTIMES.table, dict) or {}).values()
        }
        if count := sum(shim not in handled for shim in shims_in_use()):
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
