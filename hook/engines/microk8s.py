"""MicroK8s: at each start it makes containerd's file from a template, which is itself TOML."""

import os
from dataclasses import replace

from hook.engines import containerd, disk, shim_runtime
from hook.engines.base import Edit, Options, Reader
from hook.engines.daemons import EngineError
from hook.engines.distribution import Distribution
from hook.engines.edit.document import Document
from hook.engines.edit.undo import Runtimes

# Through `current`, since each refresh of the snap copies its data to a new directory.
DEFAULT_FILE = f"/var/snap/microk8s/current/args/{containerd.MICROK8S_TEMPLATE}"


class MicroK8s(Distribution):
    name = "microk8s"
    default_socket = "/var/snap/microk8s/common/run/containerd.sock"
    state_directories = ("/var/snap/microk8s/common/run/containerd",)

    def __init__(self, config_file: str = "") -> None:
        super().__init__(config_file or DEFAULT_FILE)

    def is_found(self) -> bool:
        return os.path.exists(self.config_file)

    def plan(self, options: Options) -> list[Edit]:
        containerd.require_lasting(self.config_file)
        if not self.is_found():
            raise EngineError(f"there is no {self.config_file}", "install MicroK8s first")
        documents, major = containerd.load(self.config_file, disk.read_document), self._major()
        runtime = containerd.own_runtime(documents, options, major)
        choice = shim_runtime.choose(self, options, runtime)
        options = replace(options, shim=choice.shim)
        return [*choice.links, containerd.configure(documents, options, major, self.notes)]

    def runtime_files(self, read: Reader) -> list[tuple[Document, Runtimes]]:
        return containerd.runtime_files(containerd.load(self.config_file, read), self._major())

    def _major(self) -> int | None:
        process = self.process()
        path = process.program if process else "/snap/microk8s/current/bin/containerd"
        return containerd.major_of(path)
