"""Docker: a runtime in daemon.json, which SIGHUP reloads."""

import os
import signal
from dataclasses import replace
from typing import Any

from hook import programs
from hook.engines import daemons, disk, shim_runtime
from hook.engines.base import NO_ANSWER, Daemon, Edit, Options, Reader, Roster
from hook.engines.daemons import EngineError, Process
from hook.engines.edit import lookup
from hook.engines.edit.document import Document
from hook.engines.edit.undo import Runtimes
from hook.engines.view import View
from hook.errors import ConfigError

DEFAULT_SOCKET = "/var/run/docker.sock"
_CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
# The shim cannot put a GPU into these.
_SANDBOXES = ("runsc", "kata")
RUNTIMES = Runtimes(("runtimes",), ("path",), ("default-runtime",))
_FLAGS = {"runtimes": "--add-runtime", "default-runtime": "--default-runtime"}
_CDI = ("features", "cdi")
_HOOK = "nvidia-container-runtime-hook"


def configure(document: Document, options: Options) -> None:
    for name, shim in options.runtimes.items():
        document.put((*RUNTIMES.table, name, *RUNTIMES.program), shim)
        # dockerd refuses an entry with both a path and this.
        if document.get(key := (*RUNTIMES.table, name, "runtimeType")):
            raise document.error(key, "A runtime with a path takes no runtimeType")
    if options.set_as_default:
        document.put(RUNTIMES.default, options.runtime_name)
    if options.enable_cdi:
        document.put(_CDI, True)


class Docker(Daemon):
    name = "docker"
    programs = ("dockerd",)
    builtin_default = "runc"
    default_file, file_flags = "/etc/docker/daemon.json", ("--config-file",)
    runtime_request, cdi_request = "--runtime", "--device"
    state_directories, namespaces = ("/run/containerd", "/run/docker/containerd/daemon"), "moby"

    def plan(self, options: Options) -> list[Edit]:
        document = disk.read_document(self.config_file, "json")
        had_runtime = document.get((*RUNTIMES.table, options.runtime_name))
        had_cdi = document.get(_CDI) if options.enable_cdi else True
        choice = shim_runtime.choose(self, options, self._own_runtime(document))
        configure(document, replace(options, shim=choice.shim))
        if process := self.process():
            for key, flag in _FLAGS.items():
                if key in document.table and process.flags(flag):
                    raise ConfigError(
                        f"dockerd runs with {flag}, and would not start again with {key} in "
                        f"{self.config_file} too",
                        "move the flag's value into that file",
                    )
            # For `--gpus`, dockerd looks for the hook only when it starts.
            self.must_restart = not had_cdi or not (had_runtime or process.could_find(_HOOK))
        return [*choice.links, Edit.of(document, RUNTIMES)]

    def _own_runtime(self, document: Document) -> str:
        process = self.process()
        flagged = process.flags(_FLAGS["default-runtime"]) if process else []
        name = [document.get(RUNTIMES.default, str) or self.builtin_default, *flagged][-1]
        path = str(lookup(document.table, (*RUNTIMES.table, name, *RUNTIMES.program)) or "")
        is_sandbox = any(word in os.path.basename(path) for word in _SANDBOXES)
        return path if path and not is_sandbox else self.builtin_default

    def caller(self, process: Process) -> Process:
        address = process.path_flag("--containerd", default=_CONTAINERD_SOCKET)
        found = daemons.listener(process, address)
        return found if found and found.name == "containerd" else process

    def can_be_asked(self, process: Process) -> bool:
        return bool(self._address(process))

    def in_force(self, process: Process) -> Roster | None:
        if (info := self._info(process)) is None:
            return None
        return Roster(_added_paths(info.get("Runtimes") or {}), str(info.get("DefaultRuntime")))

    def cdi_directories(self, view: View) -> list[str]:
        document, version = view.read(self.config_file, "json"), self._version()
        chosen = document.get(_CDI)
        if version < (25, 0) or not (version >= (28, 2) if chosen is None else chosen):
            return []
        listed = document.get(("cdi-spec-dirs",), list)
        return super().cdi_directories(view) if listed is None else [*map(str, listed)]

    def gpus_flag(self, view: View, has_cdi: bool) -> str:
        process = self.process()
        by_cdi = has_cdi and self._version() >= (29, 2) and view.find("nvidia-cdi-hook", process)
        return "--gpus" * bool(by_cdi or view.find(_HOOK, process))

    def _version(self) -> tuple[int, int]:
        process = self.process()
        return daemons.version_of(process.program if process else "dockerd") or (28, 2)

    def runtime_files(self, read: Reader) -> list[tuple[Document, Runtimes]]:
        return [(read(self.config_file, "json"), RUNTIMES)]

    def config_problem(self, options: Options | None) -> str:
        process = self.process()
        found = programs.find(process.program if process else "dockerd")
        if not found:
            return ""
        # It judges the file and its flags together.
        flags = [*process.args[1:]] if process else []
        if os.path.exists(self.config_file):
            flags += ["--config-file", self.config_file]
        result = daemons.run(found[0], "--validate", *flags)
        # Before Docker 23 only a reload can tell.
        return "" if "unknown flag" in result.stderr else daemons.complaint(result)

    def interim_edit(self, process: Process) -> Edit | None:
        """On a reload, a key that has gone from the file keeps its value."""
        info = self._info(process) or {}
        interim = disk.read_document(self.config_file, "json")
        leftovers: dict[str, object] = {}
        if _added_paths(info.get("Runtimes") or {}):
            leftovers["runtimes"] = {}
        if info.get("DefaultRuntime") not in (None, "", self.builtin_default):
            leftovers["default-runtime"] = self.builtin_default
        for key, neutral in leftovers.items():
            if interim.get((key,)) is None and not process.flags(_FLAGS[key]):
                interim.put((key,), neutral)
        edit = Edit.of(interim, RUNTIMES)
        return edit if edit.before != edit.after else None

    def reload(self, process: Process, is_edited: bool) -> bool:
        table = disk.read_document(self.config_file, "json").table
        if self._info(process) is None:
            return False
        os.kill(process.pid, signal.SIGHUP)
        if not daemons.wait_until(lambda: _is_in_force(table, self._info(process))):
            raise EngineError(f"dockerd did not take up {self.config_file} (its log says why)")
        return True

    def faults(self, process: Process) -> set[str]:
        return set() if self._info(process) else {NO_ANSWER}

    def restart_risk(self, process: Process, unit: str) -> str:
        return self.containers_at_stake(process) or super().restart_risk(process, unit)

    def containers_at_stake(self, process: Process) -> str:
        info = self._info(process)
        if info is None:
            return "it does not say whether containers are running"
        count = info.get("ContainersRunning", 0) + info.get("ContainersPaused", 0)
        if count and not info.get("LiveRestoreEnabled"):
            return f"that would stop {count} running container{'s' * (count > 1)}"
        return ""

    def _info(self, process: Process) -> dict[str, Any] | None:
        address = self._address(process)
        return daemons.get_json(process, address, "/info") if address else None

    def _address(self, process: Process) -> str:
        """Empty if it listens only on the network."""
        hosts = process.flags("-H", "--host")
        try:
            hosts += disk.read_document(self.config_file, "json").get(("hosts",), list) or []
        except ConfigError:
            pass
        named = [str(host)[len("unix://") :] for host in hosts if str(host).startswith("unix://")]
        if hosts and not named and not any(str(host).startswith("fd://") for host in hosts):
            return ""
        return [*named, ""][0] or DEFAULT_SOCKET


def _is_in_force(table: dict[str, Any], info: dict[str, Any] | None) -> bool:
    if info is None:
        return False
    default = lookup(table, RUNTIMES.default)
    if default and default != info.get("DefaultRuntime"):
        return False
    if (wanted := lookup(table, RUNTIMES.table)) is None:
        return True
    return _added_paths(wanted) == _added_paths(info.get("Runtimes") or {})


def _added_paths(runtimes: dict[str, Any]) -> dict[str, Any]:
    added = [name for name in runtimes if name != "runc" and "io.containerd." not in name]
    return {name: lookup(runtimes[name], ("path",)) or "" for name in added}
