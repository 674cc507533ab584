"""What `gpuhook` and `nvidia-container-cli` share: from flags to a configured container."""

import os
from collections.abc import Mapping
from typing import Any

from hook import log, start
from hook.apply import target
from hook.cli.running import is_another_driver
from hook.config import Config
from hook.driver import ready_driver
from hook.driver.facts import Driver
from hook.driver.gpus.inventory import Need
from hook.driver.nodes import Node
from hook.errors import InputError, quote
from hook.linux import namespaces
from hook.plan.model import Plan
from hook.request import builder, flags


def query_driver(config: Config, migs: bool) -> Driver:
    return ready_driver(
        config.replace(wait_seconds=0), (), Need(migs=migs), _is_only_looking(config)
    )


def _is_only_looking(config: Config) -> bool:
    """What is learnt of another driver than the host's goes in no cache, and in no log."""
    if is_other := is_another_driver(config):
        log.Sinks.events = False
    return is_other


def configure(
    options: Mapping[str, Any], named_pid: int | None, rootfs: str, config: Config
) -> Plan | None:
    """None when the container goes on without a GPU. With no pid, it is our parent's."""
    if not os.path.isabs(rootfs) or not os.path.normpath(rootfs).strip("/"):
        raise InputError(f"invalid rootfs directory {quote(rootfs)}", "give its absolute path")
    pid = target.find(named_pid)
    if not os.path.isdir(f"/proc/{pid}/root{rootfs}"):
        raise InputError(
            f"{quote(rootfs)} is not a directory for process {named_pid or os.getppid()}",
            "check ROOTFS",
        )
    namespaces.Caller.is_inside = namespaces.shares(pid, "mnt")
    return start.serve(
        flags.read(options), start.Container(None, pid, rootfs), config.replace(warnings=())
    )


def listing(options: Mapping[str, Any], config: Config) -> dict[str, list[str]]:
    """The host's paths that a plan draws on, in the order that nvidia-container-cli lists them."""
    request = builder.build(flags.read(options), config).replace(needed=(), on_unavailable="fail")
    at_once = config.replace(wait_seconds=0)
    plan = start.decide(request, start.Container(), at_once, _is_only_looking(config))

    def is_absent(node: Node) -> bool:
        return node.is_spare and not node.source

    def files_in(folder: str) -> list[str]:
        return [file.origin for file in plan.view.files if file.kind() == folder]

    return {
        "devices": [node.source or node.path for node in plan.nodes if not is_absent(node)],
        "binaries": files_in("bin"),
        "libraries": files_in("lib"),
        "libraries32": files_in("lib32"),
        "ipcs": [mount.source for mount in plan.mounts if not mount.text],
        "firmwares": files_in("firmware"),
        "data": files_in("share"),
    }
