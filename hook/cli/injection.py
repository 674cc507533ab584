"""What `gpuhook` and `nvidia-container-cli` share: from flags to a configured container."""

from __future__ import annotations

import os
from collections.abc import Sequence

from hook import pipeline
from hook.apply import access, live
from hook.config import Config
from hook.errors import ContainerError, InputError, quote
from hook.plan import Plan
from hook.request import Request, capabilities, devices


def make_request(
    config: Config,
    device_lists: Sequence[str],
    capability_names: Sequence[str],
    conditions: Sequence[str] = (),
    imex_channels: Sequence[str] = (),
    mig_config: Sequence[str] = (),
    mig_monitor: Sequence[str] = (),
    without: Sequence[str] = (),
) -> Request:
    names = devices.normalise(devices.split(device_lists)) or ()
    management = {"config": mig_config, "monitor": mig_monitor}
    for kind, values in management.items():
        for value in values:
            devices.check_mig_management(f"--mig-{kind}", value, names)
    chosen = capabilities.with_implied(capability_names, config)
    return Request(
        names,
        chosen,
        chosen,
        tuple(("--require", condition) for condition in conditions),
        tuple(kind for kind, values in management.items() if values),
        devices.parse_channels(devices.split(imex_channels)),
        without=without,
        on_unavailable=config.on_unavailable,
    )


def configure(request: Request, pid: int, rootfs: str, config: Config) -> Plan | None:
    """None when the container goes on without a GPU."""
    if not os.path.isabs(rootfs) or not os.path.normpath(rootfs).strip("/"):
        raise InputError(f"invalid rootfs directory {quote(rootfs)}; give its absolute path")
    if not os.path.exists(f"/proc/{pid}/ns/mnt"):
        raise ContainerError(f"there is no process {pid}; give --pid the container's first process")
    if not os.path.isdir(f"/proc/{pid}/root{rootfs}"):
        raise InputError(f"{quote(rootfs)} is not a directory for process {pid}; check ROOTFS")
    if plan := pipeline.plan_for_start(request, config):
        live.apply_files(plan, pid, rootfs)
        access.grant(pid, plan.nodes, config)
    return plan


def listing(plan: Plan) -> dict[str, list[str]]:
    """The host's paths that a plan draws on, in the order that nvidia-container-cli lists them."""

    def files_in(folder: str) -> list[str]:
        return [file.origin for file in plan.view.files if file.path.startswith(f"{folder}/")]

    return {
        "devices": [node.source or node.path for node in plan.nodes],
        "binaries": files_in("bin"),
        "libraries": files_in("lib"),
        "libraries32": files_in("lib32"),
        "ipcs": [mount.source for mount in plan.mounts],
        "firmwares": files_in("firmware"),
        "data": files_in("share"),
    }
