"""k0s: a drop-in, while k0s manages containerd's main file. k0s watches the drop-ins."""

from dataclasses import replace

from hook.engines import containerd, daemons, disk, shim_runtime
from hook.engines.base import DROP_IN_STEM, Edit, Options, Reader
from hook.engines.daemons import EngineError, Process
from hook.engines.distribution import Distribution
from hook.engines.edit.document import Document
from hook.engines.edit.undo import Runtimes
from hook.engines.view import View

# k0s waits for 3 s of quiet, and its supervisor for 5 s more.
_WATCH_SECONDS = 20
# k0s merges its drop-ins key by key, as containerd 2 does, whichever containerd it has.
_BY_KEY = 2


class K0s(Distribution):
    name = "k0s"
    programs = supervisors = ("k0s",)
    default_socket = "/run/k0s/containerd.sock"
    state_directories = ("/run/k0s/containerd",)

    def __init__(self, config_file: str = "") -> None:
        super().__init__(config_file or containerd.K0S_FILE)
        self._drop_in = f"{self.config_file.removesuffix('.toml')}.d/{DROP_IN_STEM}.toml"

    def plan(self, options: Options) -> list[Edit]:
        self.require_its_containerd()
        if disk.read_file(self.config_file) is None:
            raise EngineError(
                f"k0s has not written {self.config_file} yet, so its config version is unknown",
                "start k0s as a worker once, and run this again",
            )
        documents, target = self._load(disk.read_document), None
        if self._is_managed():
            target = next(one for one in documents if one.path == self._drop_in)
            target.put(("version",), documents[0].get(("version",), int) or 2)
        runtime = containerd.own_runtime(documents, options, self._major())
        choice = shim_runtime.choose(self, options, runtime)
        options = replace(options, shim=choice.shim)
        edit = containerd.configure(documents, options, self._major(), self.notes, target)
        return [*choice.links, edit]

    def runtime_files(self, read: Reader) -> list[tuple[Document, Runtimes]]:
        return containerd.runtime_files(self._load(read), self._major())

    def drop_ins(self) -> list[str]:
        return [self._drop_in]

    def where_to_look(self) -> str:
        return f"{self.config_file} and the files beside {self._drop_in}"

    def reload(self, process: Process, is_edited: bool) -> bool:
        """It restarts containerd alone, which is gentler than a restart of its unit."""

        def has_restarted() -> bool:
            now = self.process()
            return bool(now and now.identity != process.identity and self.in_force(now))

        return (
            is_edited and self._is_managed() and daemons.wait_until(has_restarted, _WATCH_SECONDS)
        )

    def _is_managed(self) -> bool:
        return containerd.generator_of(self.config_file) == self.name

    def _major(self) -> int | None:
        if self._is_managed():
            return _BY_KEY
        process = self.process()
        return containerd.major_of(process.program if process else "/var/lib/k0s/bin/containerd")

    def _load(self, read: Reader) -> list[Document]:
        if not self._is_managed():
            return containerd.load(self.config_file, read)
        paths = {*View().list(self._drop_in.rpartition("/")[0], "*.toml"), self._drop_in}
        return [read(path, "toml") for path in (self.config_file, *sorted(paths))]
