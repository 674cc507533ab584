"""containerd: a runtime for its CRI plugin, in config versions 1 to 4. It has no reload."""

import glob
import os
import tomllib
from dataclasses import replace
from functools import cached_property, reduce
from pathlib import PurePath
from typing import Any

from hook import programs
from hook.engines import daemons, disk, distribution, shim_runtime
from hook.engines.base import (
    DROP_IN_STEM,
    NO_ANSWER,
    Daemon,
    Edit,
    Options,
    Reader,
    Roster,
    same_file,
)
from hook.engines.daemons import EngineError, Process
from hook.engines.docker import Docker
from hook.engines.edit import Key, Table, lookup
from hook.engines.edit.document import Document
from hook.engines.edit.undo import Runtimes
from hook.engines.view import View
from hook.errors import ConfigError

DEFAULT_SOCKET = "/run/containerd/containerd.sock"
RUNC_TYPE = "io.containerd.runc.v2"
CRI_PLUGINS = {
    1: "cri",
    2: "io.containerd.grpc.v1.cri",
    3: "io.containerd.cri.v1.runtime",
    4: "io.containerd.cri.v1.runtime",
}
_PROGRAM = ("options", "BinaryName")
NVIDIAS_DROP_IN = "99-nvidia.toml"
K0S_FILE = "/etc/k0s/containerd.toml"
MICROK8S_TEMPLATE = "containerd-template.toml"
# The second is filled in by MicroK8s.
_RUNC_TYPES = ("io.containerd.runc.", "${RUNTIME_TYPE}")


def generator_of(path: str) -> str:
    """The engine that writes this file anew at each start, if one does."""
    directory, name = os.path.split(path)
    owner = distribution.owner_of_path(path)
    if name == "containerd.toml" and os.path.exists(f"{directory}/{MICROK8S_TEMPLATE}"):
        return "microk8s"
    if owner in ("k3s", "rke2", "docker"):
        return owner if name in ("config.toml", "containerd.toml") else ""
    data = disk.read_file(path)
    lines = (data or b"").splitlines()
    is_managed = b"# k0s_managed=true" in lines[:1] or (path == K0S_FILE and data is None)
    return "k0s" if is_managed or path.startswith("/run/k0s/") else ""


def require_lasting(path: str) -> None:
    if owner := generator_of(path):
        raise ConfigError(
            f"{owner} writes {path} anew at each start, so an edit would be lost",
            f"run `gpuhook install --engine {owner}`",
        )


def major_of(program: str) -> int | None:
    version = daemons.version_of(program)
    return version[0] if version else None


def own_runtime(documents: list[Document], options: Options, major: int | None) -> str:
    """The program of the runtime that ours is modelled on."""
    present, default = _runtimes(documents, major)
    return distribution.binary_name(_model(present, default, options.runtime_name)) or "runc"


def runtime_files(documents: list[Document], major: int | None) -> list[tuple[Document, Runtimes]]:
    in_force = _in_force(_mentioning(documents), major)
    return [(one, _runtime_keys(_plugin_key(one, documents[0]))) for one in in_force]


def configure(
    documents: list[Document],
    options: Options,
    major: int | None,
    notes: list[str],
    target: Document | None = None,
) -> Edit:
    """`documents` are the main file and its imports, in loading order, and `target` is one of
    them; by default the one that would win. `major` is containerd's own version, if known.
    """
    main = documents[0]
    target = target or [main, *_mentioning(documents)][-1]
    present, default = _runtimes(documents, major)
    if _needs_version(documents):
        main.put(("version",), 2 if major in (1, None) else 3)

    plugin = _plugin_key(target, main)
    keys = _runtime_keys(plugin)
    model = _model(present, default, options.runtime_name)

    if not present and major in (1, None):
        # In 1.x the first runtime in the file hides the built-in runc.
        target.put((*keys.table, "runc"), {"runtime_type": RUNC_TYPE})
    for name, shim in options.runtimes.items():
        entry = _merge(_inheritance(model), present.get(name, {}))
        if not _is_runc(entry):
            key = (*keys.table, name, "runtime_type")
            raise target.error(key, f"The shim needs the runtime type {RUNC_TYPE}")
        if options.annotations:
            passed = [*entry.get("container_annotations", ()), *options.annotations]
            entry["container_annotations"] = [*dict.fromkeys(passed)]
        target.put((*keys.table, name), _merge(entry, {"options": {"BinaryName": shim}}))
    ours = target.get((*keys.table, options.runtime_name, "options"), dict)
    if not any(name.lower() == "systemdcgroup" for name in ours):
        notes.append(
            "the default runtime sets no SystemdCgroup, so neither does ours; if the kubelet "
            "uses the systemd cgroup driver, set it to true in both"
        )
    if options.set_as_default:
        target.put(keys.default, options.runtime_name)
    if options.enable_cdi:
        target.put((*plugin, "enable_cdi"), True)
    return Edit.of(target, keys)


def drop_in_after_nvidias(
    documents: list[Document], options: Options, merges_by_key: bool
) -> Document | None:
    """A new file to follow the drop-in of NVIDIA's toolkit pod, if that has the last word.

    As it ends, that pod deletes its drop-in, and takes its runtimes out of the main file too.
    """
    main, last = documents[0], [documents[0], *_mentioning(documents)][-1]
    directory, name = os.path.split(last.path)
    if last is main or not (name == NVIDIAS_DROP_IN or last.path == options.nvidias_drop_in):
        return None
    path = f"{directory}/{DROP_IN_STEM}.toml"
    patterns = [
        os.path.join(os.path.dirname(one.path), str(pattern))
        for one in documents
        for pattern in one.get(("imports",), list) or []
    ]
    # A file that is imported by its own name cannot be one that comes and goes.
    if path < last.path or not any(PurePath(path).match(pattern) for pattern in patterns):
        return None
    drop_in = disk.read_document(path, "toml")
    if version := last.get(("version",), int):
        drop_in.put(("version",), version)
    if not merges_by_key:
        drop_in.put(_plugin_key(drop_in, main), _cri_table(last, main))
    return drop_in


def _runtimes(documents: list[Document], major: int | None) -> tuple[Table, str]:
    """The runtimes that the files define, and the default's name."""
    main, mentioning = documents[0], _mentioning(documents)
    for document in mentioning:
        runtimes = (*_plugin_key(document, main), "containerd", "runtimes")
        for name in document.get(runtimes, dict) or {}:
            document.get((*runtimes, name, "options"), dict)
    tables = [_cri_table(document, main) or {} for document in _in_force(mentioning, major)]
    cri: Table = reduce(_merge, tables, {})
    default = str(lookup(cri, ("containerd", "default_runtime_name")) or "runc")
    return lookup(cri, ("containerd", "runtimes")) or {}, default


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
    return str(entry.get("runtime_type") or RUNC_TYPE).startswith(_RUNC_TYPES)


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
    runtime_request, cdi_request = "runtime handler", "CDI device"
    state_directories, namespaces = ("/run/containerd",), "k8s.io"

    def __init__(self, config_file: str = "", program: str = "") -> None:
        super().__init__(config_file)
        process = self.process()
        found = [process.program] if process else self._installed()
        self.program = program or [*found, "containerd"][0]
        self._shim = ""

    def process(self) -> Process | None:
        for process in filter(self._is_meant, distribution.containerds()):
            if not distribution.owner_of(process):
                return process
        return None

    def is_found(self) -> bool:
        """The one that Docker's packages bring has no CRI plugin, and so nothing to configure."""
        is_there = self.process() or (self._installed() and not self._rival())
        return bool(is_there) and not self._is_cri_disabled()

    def is_displaced(self) -> bool:
        return self.config_file == self.default_file and bool(self._rival())

    def plan(self, options: Options) -> list[Edit]:
        require_lasting(self.config_file)
        if self.is_displaced():
            rival = self._rival()
            cause = (
                f"the containerd that runs here is {rival}'s, and does not read {self.config_file}"
            )
            error = EngineError(cause, f"run `gpuhook install --engine {rival}`")
            # Scripts for k3s call nvidia-ctk all the same, and NVIDIA's does not fail them.
            if not (options.by_nvidias_name or options.is_given):
                raise error
            self.notes.append(error.message)
        if self._is_cri_disabled():
            self.notes.append("its CRI plugin is disabled, and only that plugin uses the runtime")
        documents = self._load(disk.read_document)
        choice = shim_runtime.choose(self, options, own_runtime(documents, options, self._major))
        self._shim = choice.shim
        merges_by_key = (daemons.version_of(self.program) or (0, 0)) >= (2, 1)
        target = drop_in_after_nvidias(documents, options, merges_by_key)
        options = replace(options, shim=choice.shim)
        return [*choice.links, configure(documents, options, self._major, self.notes, target)]

    def runtime_files(self, read: Reader) -> list[tuple[Document, Runtimes]]:
        if generator_of(self.config_file):
            return []
        return runtime_files(self._load(read), self._major)

    def can_be_asked(self, process: Process) -> bool:
        return not self._is_cri_disabled()

    def in_force(self, process: Process) -> Roster | None:
        return distribution.roster(process, self._address(process))

    def cdi_directories(self, view: View) -> list[str]:
        version = daemons.version_of(self.program) or (2, 0)
        is_on, directories = version >= (2, 0), super().cdi_directories(view)
        for document, keys in self.runtime_files(view.read):
            plugin = document.get(keys.table[:2], dict)
            is_on = plugin.get("enable_cdi", is_on)
            directories = plugin.get("cdi_spec_dirs", directories)
        return directories if is_on and version >= (1, 7) else []

    def gpus_flag(self, view: View, has_cdi: bool) -> str:
        by_cdi = (daemons.version_of(self.program) or (2, 0)) >= (2, 3)
        return "ctr --gpus" * bool(has_cdi if by_cdi else view.find("nvidia-container-cli"))

    def config_problem(self, options: Options | None) -> str:
        dump, problem = self._dump()
        if not dump or not options or self._is_cri_disabled():
            return problem
        plugins = dump.get("plugins", {})
        key = ("containerd", "runtimes", options.runtime_name, *_PROGRAM)
        if any(lookup(plugin, key) == self._shim for plugin in plugins.values()):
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
        listing = daemons.run(clients[0], "--address", self._address(process), "plugins", "ls")
        if listing.returncode:
            return {NO_ANSWER}
        # containerd stays up when a plugin fails to load.
        rows = [line.split() for line in listing.stdout.splitlines()]
        return {f"its plugin {row[0]}.{row[1]} failed" for row in rows if row[-1:] == ["error"]}

    def _address(self, process: Process) -> str:
        main = disk.read_document(self.config_file, "toml")
        newer = lookup(main.table, ("plugins", "io.containerd.server.v1.grpc", "address"))
        address = newer or main.get(("grpc", "address"), str) or DEFAULT_SOCKET
        return process.path_flag("--address", "-a", default=str(address))

    def _installed(self) -> list[str]:
        return [one for one in programs.find("containerd") if not distribution.owner_of_path(one)]

    def _rival(self) -> str:
        """The distribution whose containerd runs here, where no other does."""
        owners = [*map(distribution.owner_of, distribution.containerds())]
        return "" if "" in owners else next((one for one in owners if one != "docker"), "")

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
        return major_of(self.program)
