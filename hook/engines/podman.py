"""Podman: it needs only the CDI spec. It has no daemon to restart."""

import glob
import os
import re

from hook import programs
from hook.engines import daemons, disk, hooks_d
from hook.engines.base import DROP_IN_STEM, Edit, Engine, Options
from hook.engines.view import View

DEFAULT_FILE = "/etc/containers/containers.conf"
_VENDOR_FILE = "/usr/share/containers/containers.conf"
_HOOKS_DIR = ("engine", "hooks_dir")


class Podman(Engine):
    name = "podman"
    programs = ("podman",)
    takes_hooks = True
    cdi_request = "--device"

    def plan(self, options: Options) -> list[Edit]:
        if options.set_as_default:
            self.notes.append("it has no default runtime to set; --hook serves every container")
        if self._version() == (5, 5):
            self.notes.append(
                "Podman 5.5 reads CDI specs only from /etc/cdi; give it --cdi-spec-dir "
                "/var/run/cdi, or upgrade it"
            )
        present = self.hook_directories(View())
        directories = hooks_d.with_a_writable(present, options)
        edits = hooks_d.plan(directories, options, self.notes)
        if directories != present:
            drop_in = disk.read_document(self._drop_in, "toml")
            drop_in.put(_HOOKS_DIR, directories)
            edits.append(Edit.of(drop_in))
        return edits

    def drop_ins(self) -> list[str]:
        return [self._drop_in]

    def hook_directories(self, view: View) -> list[str]:
        listed = view.read(self._drop_in, "toml").get(_HOOKS_DIR, list)
        if listed and view.data(self._drop_in) != disk.read_file(self._drop_in):
            return [*map(str, listed)]  # Podman has yet to see it.
        reported = [] if self.config_file else _reported_directories()
        main = self.config_file or DEFAULT_FILE
        return reported or _configured_directories(main) or [hooks_d.DEFAULT_DIRECTORY]

    def cdi_directories(self, view: View) -> list[str]:
        main = view.read(self.config_file or DEFAULT_FILE, "toml")
        usual = super().cdi_directories(view)
        listed = main.get(("engine", "cdi_spec_dirs"), list)
        return [*map(str, listed or (usual[:1] if self._version() == (5, 5) else usual))]

    def gpus_flag(self, view: View, has_cdi: bool) -> str:
        return "--gpus" * (has_cdi and (self._version() or (5, 0)) >= (5, 0))

    @property
    def _drop_in(self) -> str:
        return f"{self.config_file or DEFAULT_FILE}.d/{DROP_IN_STEM}.conf"

    def _version(self) -> tuple[int, int] | None:
        return daemons.version_of("podman")


class HooksFile(Podman):
    """One hooks.d file, wherever the user says."""

    def __init__(self, path: str, program: str) -> None:
        super().__init__()
        self._path = path
        self._program = program

    def plan(self, options: Options) -> list[Edit]:
        document = disk.read_document(self._path, "json")
        return [hooks_d.entry(document, self._program, os.path.basename(self._program))]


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
            inherited = (directories or [hooks_d.DEFAULT_DIRECTORY]) if appends else []
            directories = inherited + [item for item in listed if isinstance(item, str)]
    return [os.path.normpath(directory) for directory in directories]
