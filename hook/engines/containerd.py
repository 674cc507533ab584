"""containerd: a runtime for its CRI plugin, in config versions 1 to 4. It has no reload."""

import glob
import os
import re
import tomllib
from functools import cached_property, reduce
from typing import Any

from hook import programs
from hook.engines import daemons, disk, shim_runtime
from hook.engines.base import NO_ANSWER, Daemon, Edit, Options, Reader, same_file
from hook.engines.daemons import Process
from hook.engines.docker import Docker
from hook.engines.edit import Key, Table, lookup
from hook.engines.edit.document import Document
from hook.engines.edit.undo import Runtimes

DEFAULT_SOCKET = "/run/containerd/containerd.sock"
RUNC_TYPE = "io.containerd.runc.v2"
CRI_PLUGINS = {
    1: "cri",
    2: "io.containerd.grpc.v1.cri",
    3: "io.containerd.cri.v1.runtime",
    4: "io.containerd.cri.v1.runtime",
}
_PROGRAM = ("options", "BinaryName")
# Docker, k3s and RKE2 start a containerd of their own, and write its file anew each time.
_GENERATED = re.compile(r"/docker/containerd/|/rancher/")


def configure(
    documents: list[Document], options: Options, major: int | None, notes: list[str]
) -> tuple[Edit, str]:
    """The edit, and the program that the default runtime uses.

    `documents` are the main file and its imports, in loading order. `major` is containerd's own
    version, if known.
    """
    main = documents[0]
    mentioning = _mentioning(documents)
    target = mentioning[-1] if mentioning else main
    tables = [_cri_table(document, main) or {} for document in _in_force(mentioning, major)]
    cri: Table = reduce(_merge, tables, {})
    if _needs_version(documents):
        main.put(("version",), 2 if major in (1, None) else 3)

    plugin = _plugin_key(target, main)
    keys = _runtime_keys(plugin)
    for document in mentioning:
        runtimes = (*_plugin_key(document, main), "containerd", "runtimes")
        for name in document.get(runtimes, dict) or {}:
            document.get((*runtimes, name, "options"), dict)
    present: Table = lookup(cri, ("containerd", "runtimes")) or {}
    default = str(lookup(cri, ("containerd", "default_runtime_name")) or "runc")
    model = _model(present, default, options.runtime_name)

    if not present and major in (1, None):
        # In 1.x the first runtime in the file hides the built-in runc.
        target.put((*keys.table, "runc"), {"runtime_type": RUNC_TYPE})
    entry = _merge(_inheritance(model), present.get(options.runtime_name, {}))
    if not _is_runc(entry):
        key = (*keys.table, options.runtime_name, "runtime_type")
        raise target.error(key, f"The shim needs the runtime type {RUNC_TYPE}")
    entry = _merge(entry, {"options": {"BinaryName": options.shim}})
    target.put((*keys.table, options.runtime_name), entry)
    if not any(name.lower() == "systemdcgroup" for name in entry["options"]):
        notes.append(
            "the default runtime sets no SystemdCgroup, so neither does ours; if the kubelet "
            "uses the systemd cgroup driver, set it to true in both"
        )
    if options.set_as_default:
        target.put(keys.default, options.runtime_name)
    if options.enable_cdi:
        target.put((*plugin, "enable_cdi"), True)
    return Edit.of(target, keys), str(lookup(model, _PROGRAM) or "runc")


def load(path: str, read: Reader = disk.read_document) -> list[Document]:
    """The file and all that it imports."""
    documents: list[Document] = []
    pending = [path]
    while pending:
        path = pending.pop(0)
        if any(same_file(path, document.path) for document in documents):
            continue
        documents.append(read(path, "toml"))
        for pattern in documents[-1].get(("imports",), list) or []:
            pending += sorted(glob.glob(os.path.join(os.path.dirname(path), str(pattern))))
    return documents


def _plugin_key(document: Document, main: Document) -> Key:
    declaring = document if document.get(("version",), int) else main
    version = declaring.get(("version",), int) or 1
    if version not in CRI_PLUGINS:
        raise declaring.error(("version",), "This gpuhook knows config versions 1 to 4 only")
    return ("plugins", CRI_PLUGINS[version])


def _runtime_keys(plugin: Key) -> Runtimes:
    table = (*plugin, "containerd")
    return Runtimes((*table, "runtimes"), _PROGRAM, (*table, "default_runtime_name"))


def _cri_table(document: Document, main: Document) -> Table | None:
    table: Table | None = document.get(_plugin_key(document, main), dict)
    return table


def _mentioning(documents: list[Document]) -> list[Document]:
    return [one for one in documents if _cri_table(one, documents[0]) is not None]


def _in_force(mentioning: list[Document], major: int | None) -> list[Document]:
    """In 1.x the last file to mention a plugin replaces its whole table. In 2.x it wins by key."""
    return mentioning[-1:] if major == 1 else mentioning


def _needs_version(documents: list[Document]) -> bool:
    """A file with no version is version 1, unless it has nothing that a version changes."""
    versioned = ("version", "plugins", "disabled_plugins", "required_plugins")
    return not any(document.get((name,)) for document in documents for name in versioned)


def _is_runc(entry: Table) -> bool:
    return str(entry.get("runtime_type") or RUNC_TYPE).startswith("io.containerd.runc.")


def _model(present: Table, default: str, name: str) -> Table:
    """The runtime to inherit from: the default, unless that is ours, Kata, gVisor or the like."""
    for candidate in (default, "runc"):
        if candidate != name and candidate in present and _is_runc(present[candidate]):
            model: Table = present[candidate]
            return model
    return {}


def _inheritance(model: Table) -> Table:
    options = {k: v for k, v in model.get("options", {}).items() if k.lower() != "binaryname"}
    return {**model, "runtime_type": model.get("runtime_type") or RUNC_TYPE, "options": options}


def _merge(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return {**base, **{name: _merge(base.get(name), value) for name, value in over.items()}}


class Containerd(Daemon):
    name = "containerd"
    programs = ("containerd",)
    default_file, file_flags = "/etc/containerd/config.toml", ("--config", "-config", "-c")

    def __init__(self, config_file: str = "", program: str = "") -> None:
        super().__init__(config_file)
        process = self.process()
        found = [process.program] if process else programs.find("containerd")
        self.program = program or [*found, "containerd"][0]

    def _is_meant(self, process: Process) -> bool:
        if not self.config_file and _GENERATED.search(f"{self.file_of(process)} {process.program}"):
            return False
        return super()._is_meant(process) and not {"config", "oci-hook", "publish"} & {
            *process.args
        }

    def is_found(self) -> bool:
        """The one that Docker's packages bring has no CRI plugin, and so nothing to configure."""
        return super().is_found() and not self._is_cri_disabled()

    def plan(self, options: Options) -> list[Edit]:
        if self._is_cri_disabled():
            self.notes.append("its CRI plugin is disabled, and only that plugin uses the runtime")
        edit, runtime = configure(self._load(disk.read_document), options, self._major, self.notes)
        return [edit, *shim_runtime.agree(options, runtime, self.notes)]

    def runtime_files(self, read: Reader) -> list[tuple[Document, Runtimes]]:
        documents = self._load(read)
        in_force = _in_force(_mentioning(documents), self._major)
        return [(one, _runtime_keys(_plugin_key(one, documents[0]))) for one in in_force]

    def config_problem(self, options: Options | None) -> str:
        dump, problem = self._dump()
        if not dump or not options or self._is_cri_disabled():
            return problem
        plugins = dump.get("plugins", {})
        key = ("containerd", "runtimes", options.runtime_name, *_PROGRAM)
        if any(lookup(plugin, key) == options.shim for plugin in plugins.values()):
            return ""
        return (
            "`containerd config dump` does not show the new runtime; bring the file and its "
            "imports to one config version, with `containerd config migrate`"
        )

    def faults(self, process: Process) -> set[str]:
        beside = f"{os.path.dirname(self.program)}/ctr"
        clients = programs.find(beside) or programs.find("ctr")
        if not clients:
            return set()
        address = disk.read_document(self.config_file, "toml").get(("grpc", "address"), str)
        address = process.path_flag("--address", "-a", default=address or DEFAULT_SOCKET)
        listing = daemons.run(clients[0], "--address", address, "plugins", "ls")
        if listing.returncode:
            return {NO_ANSWER}
        # containerd stays up when a plugin fails to load.
        rows = [line.split() for line in listing.stdout.splitlines()]
        return {f"its plugin {row[0]}.{row[1]} failed" for row in rows if row[-1:] == ["error"]}

    def _is_at_stake(self, unit: str) -> bool:
        docker = Docker()
        process = docker.process()
        if process and process.service() == unit:
            return bool(docker.containers_at_stake(process))
        return super()._is_at_stake(unit)

    def _load(self, read: Reader) -> list[Document]:
        main, *imports = load(self.config_file, read)
        if imports and self._major == 1 and (loaded := self._dump()[0].get("imports")):
            # Early releases do not expand a relative pattern. Their dump lists what they read.
            imports = [one for one in imports if any(same_file(one.path, p) for p in loaded)]
        return [main, *imports]

    def _dump(self) -> tuple[Table, str]:
        """The configuration as containerd understands it, or else why it does not."""
        if not programs.find(self.program):
            return {}, ""
        path = self.config_file if os.path.exists(self.config_file) else os.devnull
        dump = daemons.run(self.program, "--config", path, "config", "dump")
        try:
            return tomllib.loads(dump.stdout), daemons.complaint(dump)
        except tomllib.TOMLDecodeError:
            return {}, daemons.complaint(dump)

    def _is_cri_disabled(self) -> bool:
        main = disk.read_document(self.config_file, "toml")
        disabled = main.get(("disabled_plugins",), list) or []
        return any(name in disabled for name in CRI_PLUGINS.values())

    @cached_property
    def _major(self) -> int | None:
        version = re.search(r" v?(\d+)\.\d+", daemons.run(self.program, "--version").stdout)
        return int(version[1]) if version else None
