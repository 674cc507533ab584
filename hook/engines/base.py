"""What the transaction needs to know of an engine."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from hook import files, programs
from hook.config import Config
from hook.config.settings import CDI_DIRECTORIES
from hook.engines import daemons
from hook.engines.daemons import Process
from hook.engines.disk import Content
from hook.engines.edit import Table, lookup
from hook.engines.edit.document import Document, Syntax
from hook.engines.edit.undo import Runtimes
from hook.engines.install_record import Kind
from hook.engines.view import View

NO_ANSWER = "it does not answer"
# The last file wins, and NVIDIA's is 99-nvidia.toml.
DROP_IN_STEM = "zz-gpuhook"
# Restarting these stops no container.
_HARMLESS_UNITS = ("kubelet.service",)
_MONITORS = ("conmon", "conmonrs", "containerd-shim")

Reader = Callable[[str, Syntax], Document]


@dataclass(frozen=True)
class Options:
    shim: str
    _: KW_ONLY
    runtime_name: str = "nvidia"
    set_as_default: bool = False
    restore_default: bool = False
    enable_cdi: bool = False
    hook: bool = False
    # Write the shim under NVIDIA's name, which scripts look for.
    by_nvidias_name: bool = False
    # `shim` is the user's own choice, and is written as it is.
    is_given: bool = False
    # Further runtimes with the same settings: by name, the path of each one's shim.
    more_runtimes: Mapping[str, str] = field(default_factory=dict)
    # Patterns of the container annotations that containerd is to pass on to the shim.
    annotations: Sequence[str] = ()
    # The drop-in of NVIDIA's toolkit pod, where that has not its usual name.
    nvidias_drop_in: str = ""
    settings: Config = field(default_factory=Config)

    @property
    def runtimes(self) -> dict[str, str]:
        return {self.runtime_name: self.shim, **self.more_runtimes}


@dataclass(frozen=True)
class Roster:
    """An engine's runtimes, as its files have them or as it says itself."""

    # By name. "" where the runtime names no program.
    programs: dict[str, str]
    default: str
    hook_directories: Sequence[str] = ()
    entries: Table = field(default_factory=dict)


@dataclass(frozen=True)
class Edit:
    path: str
    kind: Kind
    before: Content
    after: Content
    runtimes: Runtimes | None = None

    @classmethod
    def of(cls, document: Document, runtimes: Runtimes | None = None) -> Edit:
        after = document.to_bytes() or document.source
        return cls(document.path, document.syntax, document.source, after, runtimes)


class Engine:
    """The defaults suit an engine with no daemon."""

    name = ""
    programs: tuple[str, ...] = ()
    # It looks for NVIDIA's programs on its PATH once, when it starts.
    must_restart = False
    # Its default runtime's name, if a reload keeps the last default where the file names none.
    builtin_default = ""
    # It makes the runtime itself, from the program that it finds on its PATH as it starts.
    follows_path = False
    # It takes a runtime's program by name, and hands its PATH on to it.
    searches_path = True
    takes_hooks = False
    # What its users type, or its clients send.
    runtime_request = ""
    cdi_request = ""
    # Those of its containerd, and the namespaces there that are its own.
    state_directories: tuple[str, ...] = ()
    namespaces = "*"

    def __init__(self, config_file: str = "") -> None:
        self.config_file = config_file
        self.notes: list[str] = []

    def is_found(self) -> bool:
        return any(map(programs.find, self.programs)) or self.process() is not None

    def is_displaced(self) -> bool:
        """Whether another engine runs here in its place."""
        return False

    def plan(self, options: Options) -> list[Edit]:
        raise NotImplementedError

    def process(self) -> Process | None:
        return None

    def unit(self, process: Process) -> str:
        return process.unit()

    def caller(self, process: Process) -> Process:
        """The process whose root and PATH the shim is run with."""
        return process

    def can_be_asked(self, process: Process) -> bool:
        return True

    def in_force(self, process: Process) -> Roster | None:
        """What the running engine says, or None if it does not answer."""
        return None

    def configured(self, view: View) -> Roster:
        """What it would have after a restart."""
        found: dict[str, str] = {}
        default = ""
        for document, keys in self.runtime_files(view.read):
            default = document.get(keys.default, str) or default
            for name, entry in (document.get(keys.table, dict) or {}).items():
                found[name] = str(lookup(entry, keys.program) or found.get(name, ""))
        return Roster(found, default)

    def where_to_look(self) -> str:
        """What may have overridden our edit."""
        return f"its flags, and the files that it reads besides {self.config_file}"

    def hook_directories(self, view: View) -> list[str]:
        return []

    def cdi_directories(self, view: View) -> list[str]:
        """None, if it has CDI off."""
        return [*CDI_DIRECTORIES]

    def gpus_flag(self, view: View, has_cdi: bool) -> str:
        """Its own flag for GPUs, if it has one and that would work."""
        return ""

    def shims_in_use(self) -> list[str]:
        """containerd notes each task's runtime, and calls it for every later exec and stop."""
        tasks = f"io.containerd.runtime.v2.task/{self.namespaces}/*/runtime"
        notes = [path for one in self.state_directories for path in glob.glob(f"{one}/{tasks}")]
        return [*filter(programs.has_shim_name, map(files.read_text, notes))]

    def drop_ins(self) -> list[str]:
        """The files that are ours from end to end, whatever they hold."""
        return []

    def runtime_files(self, read: Reader) -> list[tuple[Document, Runtimes]]:
        """The files that define its runtimes, in loading order, and where in each they are."""
        return []

    def default_drop_in(self) -> str:
        """The file of ours that does nothing but set the default runtime, where there is one."""
        return ""

    def config_problem(self, options: Options | None) -> str:
        """What the engine's own checker says of the files on disk; "" if nothing, or it has none.

        With `options`, the runtime must also be in force.
        """
        return ""

    def interim_edit(self, process: Process) -> Edit | None:
        """What a file has to hold during a reload, where its content on disk will not do."""
        return None

    def reload(self, process: Process, is_edited: bool) -> bool:
        """Bring the files on disk into force. False if that takes a restart."""
        return False

    def faults(self, process: Process) -> set[str]:
        return set()

    def restart_risk(self, process: Process, unit: str) -> str:
        """Why a restart could stop containers, or "" if it would not."""
        names = ("KillMode", "RequiredBy", "BoundBy", "ConsistsOf")
        properties = daemons.unit_properties(unit, *names)
        if properties.get("KillMode") not in ("process", "none") and any(
            monitor.service() == unit for monitor in daemons.processes(*_MONITORS)
        ):
            return f"{unit} has no KillMode=process, so its containers would stop with it"
        # systemd restarts these along with it.
        for other in sorted({u for name in names[1:] for u in properties.get(name, "").split()}):
            if other.endswith(".service") and self._is_at_stake(other):
                return f"{other} would restart with it, and may stop containers"
        return ""

    def _is_at_stake(self, unit: str) -> bool:
        state = daemons.unit_properties(unit, "ActiveState").get("ActiveState")
        return unit not in _HARMLESS_UNITS and state not in ("inactive", "failed")


class Daemon(Engine):
    """An engine whose process names its configuration file."""

    default_file = ""
    file_flags: tuple[str, ...] = ()

    def __init__(self, config_file: str = "") -> None:
        super().__init__(config_file)
        process = self.process()
        self.config_file = config_file or (self.file_of(process) if process else self.default_file)

    def file_of(self, process: Process) -> str:
        return process.path_flag(*self.file_flags, default=self.default_file)

    def process(self) -> Process | None:
        return next(filter(self._is_meant, daemons.processes(*self.programs)), None)

    def _is_meant(self, process: Process) -> bool:
        return not self.config_file or same_file(self.file_of(process), self.config_file)


def same_file(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)
