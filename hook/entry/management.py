"""The hook of the management spec: the whole driver, for a container that has its nodes already.

It names no GPU, so it stays true while the operator changes the MIG partitions.
"""

from __future__ import annotations

from hook import config, log, oci, start
from hook.apply import given_access, live
from hook.errors import describe
from hook.plan.root import PROFILE
from hook.request import environment
from hook.request.model import CDI

_PROCFS = ("gpus", "capabilities")


def run() -> int:
    log.Sinks.stderr = True
    try:
        state = oci.parse_state(oci.read_stdin())
        log.Sinks.container = state.id
        spec = oci.Spec.load(state.bundle)
        spec.require("process", "root")
        settings = config.load_or_last_good()
        log.Sinks.debug_file = settings.hook_log
        # These pods report on any GPU and any driver, and are of no use without one.
        asked = environment.needs_of_image(spec, spec.environment(), CDI).replace(
            exemption="", named=(), requirements=None, on_unavailable="fail"
        )
        container, rootfs = start.Container(spec, state.pid), spec.rootfs()
        plan = start.decide(start.request_of(asked, settings), container, settings)
        # The profile would hide every GPU from EGL.
        mounts = [mount for mount in plan.mounts if mount.target != PROFILE]
        plan = plan.replace(nodes=(), mounts=mounts, procfs=_PROCFS)
        live.apply_files(plan, state.pid, rootfs, spec.get("linux.mountLabel", str))
        given_access.keep(state.pid, spec, settings)
    except Exception as error:
        # crun drops a hook's stderr.
        log.event("error", "refusal", describe(error))
        raise
    return 0
