"""The ways in which a container can ask an engine for a GPU, each as a short phrase."""

import os
from collections.abc import Callable, Sequence

from hook import programs
from hook.config import Config
from hook.engines import hooks_d
from hook.engines.base import Engine
from hook.engines.edit import lookup
from hook.engines.view import View
from hook.request.devices import MOUNT_ROOT


def ways(
    engine: Engine, view: View, settings: Config, has_gpus: Callable[[Sequence[str]], bool]
) -> list[str]:
    """`has_gpus` tells whether the CDI specs in some directories define nvidia.com/gpu."""
    has_cdi = has_gpus(engine.cdi_directories(view))
    found = [f"{engine.cdi_request} nvidia.com/gpu=ID" * has_cdi, engine.gpus_flag(view, has_cdi)]

    process = engine.process()
    caller = engine.caller(process) if process else None
    roster = engine.configured(view)
    routes = [
        "by default" if name == roster.default else f"with {engine.runtime_request} {name}"
        for name, program in roster.programs.items()
        if programs.has_shim_name(program) and view.find(program, caller)
    ]
    for entry in hooks_d.entries(engine.hook_directories(view), view):
        program = hooks_d.program_of(entry)
        # The engine passes over an entry whose program is missing. Ours is there by then.
        if view.find(program) or view.data(entry.path) != View().data(entry.path):
            is_always = lookup(entry.table, ("when",)) == {"always": True}
            name = os.path.basename(entry.path)
            routes.append("by default" if is_always else f"where {name} matches")
    variable = "NVIDIA_VISIBLE_DEVICES or CUDA_VERSION, even the image's"
    if not settings.accept_envvar_unprivileged:
        variable = "NVIDIA_VISIBLE_DEVICES in a privileged container only"
    means = [variable, *[f"a mount in {MOUNT_ROOT}"] * settings.accept_volume_mounts]
    found += [f"{one}, {route}" for route in routes for one in means]
    return [*dict.fromkeys(filter(None, found))]
