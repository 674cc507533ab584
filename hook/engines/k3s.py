"""k3s: at each start it writes containerd's file anew, with a runtime for what is on its PATH."""

from __future__ import annotations

import os

from hook.engines import daemons, disk
from hook.engines.base import Edit, Engine, Options
from hook.engines.daemons import Process

DEFAULT_FILE = "/etc/rancher/k3s/config.yaml"
GENERATED_FILE = "/var/lib/rancher/k3s/agent/etc/containerd/config.toml"
_SHIM = "nvidia-container-runtime"
_DEFAULT_RUNTIME = b"# Written by gpuhook install.\ndefault-runtime: nvidia\n"


class K3s(Engine):
    name = "k3s"
    programs = ("k3s",)

    def process(self) -> Process | None:
        return next(daemons.processes("k3s-server", "k3s-agent"), None)

    def plan(self, options: Options) -> list[Edit]:
        # The runtime itself comes from the link on PATH.
        if process := self.process():
            is_listed = _SHIM.encode() in (disk.read_file(GENERATED_FILE) or b"")
            self.must_restart = not is_listed and not process.could_find(_SHIM)
        if not options.set_as_default:
            return []
        path = os.path.join(f"{self.config_file or DEFAULT_FILE}.d", "zz-gpuhook.yaml")
        return [Edit(path, "whole", disk.read_file(path), _DEFAULT_RUNTIME)]
