"""Podman: an entry in a hooks.d directory that it reads. It has no daemon to restart."""

import glob
import os
import re

from hook import programs
from hook.engines import daemons, disk
from hook.engines.base import Edit, Engine, Options
from hook.engines.edit import lookup
from hook.engines.edit.document import Document

# The only directory that Podman reads unasked, with and without root.
DEFAULT_DIRECTORY = "/usr/share/containers/oci/hooks.d"
LOCAL_DIRECTORY = "/etc/containers/oci/hooks.d"
FILE_NAME = "gpuhook.json"
DEFAULT_FILE = "/etc/containers/containers.conf"
_VENDOR_FILE = "/usr/share/containers/containers.conf"
_HOOKS_DIR = ("engine", "hooks_dir")


def hook_entry(document: Document, program: str, name: str = "gpuhook") -> Edit:
    """Point a hooks.d file at gpuhook. The conditions of an existing one stay."""
    is_new = not document.table
    if is_new:
        document.put(("version",), "1.0.0")
    document.put(("hook", "path"), program)
    document.put(("hook", "args"), [name, "prestart"])
    # With no env of its own, a hook could inherit one that is not the host's.
    if not document.get(("hook", "env"), list):
        document.put(("hook", "env"), [f"PATH={programs.FALLBACK_PATH}"])
    if is_new:
        document.put(("when", "always"), True)
        document.put(("stages",), ["prestart"])
    return Edit.of(document)


class Podman(Engine):
    name = "podman"
    programs = ("podman",)

    def plan(self, options: Options) -> list[Edit]:
        if options.set_as_default:
            self.notes.append("it needs no default runtime: the hook sees every container")
        main = self.config_file or DEFAULT_FILE
        reported = [] if self.config_file else _reported_directories()
        directories = reported or _configured_directories(main) or [DEFAULT_DIRECTORY]
        edits = []
        if not any(map(disk.is_writable, directories)):
            directories = [*directories, LOCAL_DIRECTORY]
            drop_in = disk.read_document(f"{main}.d/zz-gpuhook.conf", "toml")
            drop_in.put(_HOOKS_DIR, directories)
            edits.append(Edit.of(drop_in))
        writable = [*filter(disk.is_writable, directories)]
        paths = _existing_entries(writable) or [f"{[*writable, LOCAL_DIRECTORY][0]}/{FILE_NAME}"]
        documents = [disk.read_document(path, "json") for path in paths]
        return [*(hook_entry(document, programs.own()) for document in documents), *edits]


class HooksFile(Podman):
    """One hooks.d file, wherever the user says."""

    def __init__(self, path: str, program: str) -> None:
        super().__init__()
        self._path = path
        self._program = program

    def plan(self, options: Options) -> list[Edit]:
        document = disk.read_document(self._path, "json")
        return [hook_entry(document, self._program, os.path.basename(self._program))]


def _reported_directories() -> list[str]:
    """A build may have its own places for everything. Its help shows the setting in force."""
    for program in programs.find("podman")[:1]:
        usage = daemons.run(program, "--help").stdout
        if found := re.search(r"--hooks-dir .*\(default \[(/.*)\]\)", usage):
            return [os.path.normpath(directory) for directory in found[1].split(",")]
    return []


def _configured_directories(main: str) -> list[str]:
    directories: list[str] = []
    for path in (_VENDOR_FILE, main, *sorted(glob.glob(f"{glob.escape(main)}.d/*.conf"))):
        listed = disk.read_document(path, "toml").get(_HOOKS_DIR, list)
        if listed is not None:
            appends = {"append": True} in listed
            inherited = (directories or [DEFAULT_DIRECTORY]) if appends else []
            directories = inherited + [item for item in listed if isinstance(item, str)]
    return [os.path.normpath(directory) for directory in directories]


def _existing_entries(directories: list[str]) -> list[str]:
    """Ours, and NVIDIA's, which we take over so that no container is served twice."""
    found = []
    for directory in directories:
        for path in sorted(glob.glob(f"{glob.escape(directory)}/*.json")):
            program = lookup(disk.read_document(path, "json").table, ("hook", "path"))
            if os.path.basename(str(program)) in ("gpuhook", *programs.HOOK_NAMES):
                found.append(path)
    return found
