"""The text of the config.toml that the toolkit's programs go by."""

import os
from collections.abc import Sequence

import tomlkit

from hook.config import Config, parse, schema
from hook.engines.base import Roster
from hook.engines.edit import Table
from hook.node import chart_config
from hook.node.toolkit.variables import (
    HARDENING,
    RUNTIMES,
    SKIP_DETECTION,
    VOLUME_MOUNTS,
    Wishes,
)

# NVIDIA's programs read no file of the host's under the operator, so none may steer these.
_DEFAULTS = {
    HARDENING: True,
    VOLUME_MOUNTS: False,
    SKIP_DETECTION: True,
    "nvidia-container-runtime.mode": "auto",
    "nvidia-container-cli.no-cgroups": False,
    "swarm-resource": "",
    "nvidia-container-runtime.modes.cdi.default-kind": Config.default_kind,
    "nvidia-container-runtime.modes.cdi.spec-dirs": [*Config.spec_dirs],
    "features.allow-cuda-compat-libs-from-container": False,
}


def text(wishes: Wishes, runtimes: Sequence[str]) -> str:
    """A variable wins over the pod's `config`, and that over the defaults."""
    data = wishes.config.encode(errors="surrogateescape")
    own = parse.parse(data, chart_config.TOOLKIT)
    table = parse.load_toml(parse.decode(data, chart_config.TOOLKIT), chart_config.TOOLKIT)
    defaults = {**_DEFAULTS, RUNTIMES: [*runtimes]}
    unset = {key: value for key, value in defaults.items() if schema.KEYS[key].setting not in own}
    for key, value in {**unset, **wishes.settings}.items():
        *path, name = key.split(".")
        inner: Table = table
        for part in path:
            inner = inner.setdefault(part, {})
        inner[name] = value
    return tomlkit.dumps(table)


def runtimes(roster: Roster | None, earlier: Sequence[str], is_in_use: bool) -> Sequence[str]:
    """What the shim is to wrap. `earlier` is what the last toolkit wrapped, ours or NVIDIA's.

    runc and crun cannot stop each other's containers, so that stays while any are running.
    """
    usual = Config().runtimes
    own = ""
    if roster:
        # Where the default names no program, CRI-O goes by its name, and the others run runc.
        own = roster.programs.get(roster.default) or (roster.default if roster.entries else "runc")
    is_plain = any(name in os.path.basename(own) for name in usual)
    if earlier and (is_in_use or not is_plain):
        return earlier
    return [*dict.fromkeys([own, *usual])] if is_plain else usual
