"""The engine behind the operator's RUNTIME, and what it is to get.

The pod's paths to its files are not used: the running engine says which files it reads.
"""

import os
from collections.abc import Sequence
from contextlib import suppress

from hook.config import Config
from hook.engines import daemons, disk, own, setup
from hook.engines.base import Edit, Engine, Options
from hook.engines.change import Change
from hook.engines.crio import Crio
from hook.engines.daemons import EngineError
from hook.engines.links_and_units import LINK_DIRECTORY, LinksAndUnits
from hook.engines.view import View
from hook.kube import identity
from hook.node.toolkit.variables import PREFIXES, Wishes
from hook.node.toolkit_layout import Layout

_CONTAINERDS = ("containerd", "k3s", "rke2", "k0s", "microk8s")


class _ShimOnPath(LinksAndUnits):
    """For k3s and RKE2. It leads through the toolkit's directory, as every handler does."""

    def plan(self, options: Options) -> list[Edit]:
        path = f"{LINK_DIRECTORY}/{own.NVIDIAS_SHIM}"
        before = disk.read(path, is_link=True)
        # They look in the toolkit's usual directory by themselves, so they may do without.
        if isinstance(before, bytes) or not disk.is_writable(LINK_DIRECTORY):
            return []
        return [Edit(path, "link", before, disk.Link(options.shim))]


def find(wishes: Wishes) -> Engine:
    names = _CONTAINERDS if wishes.engine == "containerd" else [wishes.engine]
    engines = [
        Crio(takes_hooks=False) if one == "crio" else setup.ENGINES[one]("") for one in names
    ]
    running = {process.pid: engine for engine in engines if (process := engine.process())}
    if not running:
        raise EngineError(
            f"RUNTIME is {wishes.engine}, and none runs on this node",
            "keep the toolkit to nodes with that engine",
        )
    if len(running) == 1:
        return running.popitem()[1]
    listener = daemons.listener_at(identity.in_pod(wishes.socket)) if wishes.socket else None
    if not listener or listener.pid not in running:
        raise EngineError(
            f"{' and '.join(engine.name for engine in running.values())} run on this node",
            "set CONTAINERD_SOCKET in the operator's toolkit.env to the one that the kubelet uses",
        )
    return running[listener.pid]


def add_handlers(engine: Engine, wishes: Wishes, settings: Config) -> list[Change]:
    layout = Layout(wishes.root)
    shims = {name: layout.program(program) for name, program in wishes.handlers.items()}
    name = next(iter(shims))
    if engine.follows_path and name != "nvidia":
        raise EngineError(
            f"{engine.name} makes the handler itself, and calls it nvidia",
            "leave the operator's runtimeClass at nvidia",
        )
    options = Options(
        shims.pop(name),
        runtime_name=name,
        more_runtimes=shims,
        set_as_default=wishes.set_as_default,
        restore_default=not wishes.set_as_default,
        enable_cdi=wishes.cdi_in_engine,
        annotations=[f"{one}*" for one in settings.annotation_prefixes]
        if PREFIXES in wishes.settings
        else (),
        nvidias_drop_in=wishes.nvidias_drop_in,
        is_given=True,
        settings=settings,
    )
    with setup.locked_record() as record:
        changes = setup.plan([*[_ShimOnPath()] * engine.follows_path, engine], options, record)
        setup.carry_out(changes, record, wishes.restart)
    return changes


def hook_path(engine: Engine, wishes: Wishes) -> str:
    """NVIDIA's own name, so that its pod replaces the entry and no container is served twice."""
    directories = engine.hook_directories(View())
    usable = [*_mounted(directories, wishes), *filter(disk.is_writable, directories)]
    if not usable:
        raise EngineError(
            "CRI-O reads hooks from no directory that can be written",
            "add one to its hooks_dir, or set CRIO_CONFIG_MODE=config in toolkit.env",
        )
    return f"{usable[0]}/{wishes.hook_file}"


def _mounted(directories: Sequence[str], wishes: Wishes) -> list[str]:
    """The one that the operator has mounted into the pod."""
    for directory in directories:
        with suppress(OSError):
            if os.path.samefile(directory, identity.in_pod(wishes.hooks_directory)):
                return [directory]
    return []
