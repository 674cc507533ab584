"""k3s and RKE2: at each start they write containerd's file anew, with what is on their PATH."""

import os
import re

import yaml

from hook.engines import disk, own
from hook.engines.base import DROP_IN_STEM, Edit, Options, Roster
from hook.engines.distribution import Distribution
from hook.engines.view import View
from hook.errors import ConfigError

_DEFAULT_RUNTIME = b"# Written by gpuhook install.\ndefault-runtime: nvidia\n"
_TEMPLATES = ("config-v3.toml.tmpl", "config.toml.tmpl")
_BASE = r'\{\{-?\s*template\s+"base"'


class Rancher(Distribution):
    follows_path = True
    default_socket = "/run/k3s/containerd/containerd.sock"
    state_directories = ("/run/k3s/containerd",)

    def __init__(self, config_file: str = "") -> None:
        super().__init__(config_file or f"/etc/rancher/{self.name}/config.yaml")

    def plan(self, options: Options) -> list[Edit]:
        """The runtime itself comes from the link on PATH."""
        self.require_its_containerd()
        wanted = {"the runtimes that it finds": r"\.ExtraRuntimes|runtimes\.['\"]?nvidia\b(?!-)"}
        if options.set_as_default:
            wanted["its default-runtime"] = r"\.DefaultRuntime|default_runtime_name\s*=\s*.nvidia"
        for what, pattern in wanted.items():
            if template := self._template_without(pattern):
                raise ConfigError(
                    f"{self.name} configures containerd from {template}, which leaves out {what}",
                    'base that file on {{ template "base" . }}, and run this again',
                )
        if not options.set_as_default:
            return []
        path = self.default_drop_in()
        return [Edit(path, "whole", disk.read_file(path), _DEFAULT_RUNTIME)]

    def default_drop_in(self) -> str:
        return f"{self.config_file}.d/{DROP_IN_STEM}.yaml"

    def drop_ins(self) -> list[str]:
        return [self.default_drop_in()]

    def configured(self, view: View) -> Roster:
        shim = view.find(own.NVIDIAS_SHIM, self.process())
        is_listed = shim and not self._template_without(r"\.ExtraRuntimes|runtimes\.['\"]?nvidia")
        default = self._setting("default-runtime", view)
        return Roster({"nvidia": shim} if is_listed else {}, default)

    def where_to_look(self) -> str:
        found = f"the first {own.NVIDIAS_SHIM} on its service's PATH"
        return " and ".join([*self._templates()[:1], found, self.config_file])

    def _templates(self) -> list[str]:
        data = self._setting("data-dir", View()) or f"/var/lib/rancher/{self.name}"
        process = self.process()
        # A flag may have moved it, and its programs are unpacked there.
        if process and (found := re.fullmatch(r"(.+)/data/[^/]+/bin/[^/]+", process.program)):
            data = found[1]
        paths = [f"{data}/agent/etc/containerd/{name}" for name in _TEMPLATES]
        return [*filter(os.path.exists, paths)]

    def _template_without(self, pattern: str) -> str:
        """The administrator's template, if neither it nor a drop-in that it imports has this."""
        for path in self._templates()[:1]:
            text = _without_comments(path)
            if re.search(r"(?m)^\s*imports\s*=", text):
                for directory in View().list(os.path.dirname(path), "*.d"):
                    text += "".join(map(_without_comments, View().list(directory, "*.toml")))
            if not re.search(f"{_BASE}|{pattern}", text):
                return path
        return ""

    def _setting(self, key: str, view: View) -> str:
        value = ""
        for path in self.config_file, *view.list(f"{self.config_file}.d", "*.y*ml"):
            try:
                table = yaml.load(view.data(path) or b"", yaml.BaseLoader)
            except (yaml.YAMLError, RecursionError) as error:
                mark = getattr(error, "problem_mark", None)
                where = f"{path}:{mark.line + 1}" if mark else path
                raise ConfigError(f"{where} is not YAML", "correct it and run this again") from None
            if isinstance(table, dict):
                value = str(table.get(key, value))
        return value


class K3s(Rancher):
    name = "k3s"
    programs = ("k3s",)
    supervisors = ("k3s-server", "k3s-agent", "k3s")


class Rke2(Rancher):
    name = "rke2"
    programs = ("rke2", "/opt/rke2/bin/rke2")
    supervisors = ("rke2",)


def _without_comments(path: str) -> str:
    text = (disk.read_file(path) or b"").decode("utf-8-sig", "replace")
    return re.sub(r"(?s:\{\{-? ?/\*.*?\*/ ?-?\}\})|(?m:^\s*#[^{\n]*$)", "", text)
