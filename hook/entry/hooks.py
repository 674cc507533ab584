"""What the prestart hook and the hook of our CDI spec do with the container that is on stdin."""

from __future__ import annotations

import os

from hook import config, files, log, oci, paths, start
from hook.config import cdi_cache, cdi_specs
from hook.config.settings import CDI_DIRECTORIES, CDI_KIND
from hook.errors import DeviceError, InputError, describe
from hook.request import cdi, environment
from hook.request.model import CDI, SHIM


def run(way: str, config_path: str = "", only_bundle: str = "") -> int:
    """The way SHIM finishes what the shim began. With `only_bundle`, any other is refused."""
    log.Sinks.stderr = True
    try:
        state = oci.parse_state(oci.read_stdin())
        log.Sinks.container = state.id
        if only_bundle and not os.path.samefile(state.bundle, only_bundle):
            raise InputError("the state is not of the shim's container", "start that again")
        spec = oci.Spec.load(state.bundle)
        spec.require("process", "root")
        settings = config.load_or_last_good(config_path)
        log.Sinks.debug_file = settings.hook_log
        container = start.Container(spec, state.pid)
        if way == SHIM:
            start.finish(container, spec, settings)
        elif way == CDI:
            _require_no_rival()
            start.serve(cdi.read(spec, paths.is_rootless()), container, settings)
        elif oci.SHIM_FIELD not in spec.document:
            start.serve(environment.read(spec, way), container, settings)
    except Exception as error:
        # crun drops a hook's stderr.
        log.event("error", "refusal", describe(error))
        raise
    return 0


def _require_no_rival() -> None:
    """Until the next refresh, our published spec hides one that was written after it."""
    if cdi_specs.PUBLISHED_VARIABLE not in os.environ:
        return
    for rival in cdi_specs.rivals(cdi_cache.load(CDI_DIRECTORIES), CDI_KIND):
        # A copy of it has that variable too, and outlives it.
        if cdi_specs.is_untouched(files.read_text(cdi_specs.PUBLISHED)):
            raise DeviceError(
                f"{cdi_specs.PUBLISHED} hides {rival.path}, which also defines {CDI_KIND}",
                "run `gpuhook refresh`, which leaves that file in force",
            )
