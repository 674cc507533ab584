"""k3s: at each start it writes containerd's file anew, with a runtime for what is on its PATH."""

import os
import re

from hook import programs
from hook.engines import daemons, disk
from hook.engines.base import Edit, Engine, Options, same_file
from hook.engines.daemons import Process

DEFAULT_FILE = "/etc/rancher/k3s/config.yaml"
GENERATED_FILE = "/var/lib/rancher/k3s/agent/etc/containerd/config.toml"
_SHIM = "nvidia-container-runtime"
_DEFAULT_RUNTIME = b"# Written by gpuhook install.\ndefault-runtime: nvidia\n"


class K3s(Engine):
    name = "k3s"
    programs = ("k3s",)
    # The program of the nvidia runtime that it runs with.
    _listed = ""

    def process(self) -> Process | None:
        return next(daemons.processes("k3s-server", "k3s-agent"), None)

    def plan(self, options: Options) -> list[Edit]:
        # The runtime itself comes from the link on PATH.
        if process := self.process():
            generated = os.fsdecode(disk.read_file(GENERATED_FILE) or b"")
            self._listed = [*re.findall(f"""["']([^"'\n]*{_SHIM})["']""", generated), ""][0]
            self.must_restart = not self._listed and not process.could_find(_SHIM)
        if not options.set_as_default:
            return []
        path = self.default_drop_in()
        return [Edit(path, "whole", disk.read_file(path), _DEFAULT_RUNTIME)]

    def default_drop_in(self) -> str:
        return f"{self.config_file or DEFAULT_FILE}.d/zz-gpuhook.yaml"

    def needs_restart(self) -> bool:
        """It also keeps NVIDIA's program, by its full path, after our link has hidden that."""
        ours, process = programs.own(_SHIM), self.process()
        if not self._listed or not process or same_file(self._listed, ours):
            return self.must_restart
        links = [path for path in programs.find(_SHIM) if same_file(path, ours)]
        return any(os.lstat(path).st_ctime >= process.started_at for path in links)
