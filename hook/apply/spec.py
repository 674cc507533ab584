"""Putting a plan into an OCI spec, for the runtime to carry out.

The links and library entries go straight into the root, so that most starts need no hook of ours.
"""

from __future__ import annotations

import os

from hook import config, files, paths, programs
from hook.apply import access, procfs
from hook.apply import root as root_writer
from hook.driver import nodes
from hook.image.root import Image
from hook.linux import selinux
from hook.linux.namespaces import FileOwner
from hook.plan.model import ACCESS, CHAR_LINKS, FILES, PARAMS, Mount
from hook.plan.root import DRIVER_DIR

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from hook.oci import Spec
    from hook.plan.model import Link, Plan

_MASKED_PARAMS = "params"
_LARGE_PRIME = 2**128 - 159


def edits(plan: Plan, spec: Spec, rootfs: str) -> dict[str, list[Any]]:
    """What to append to each list of the spec, by its dotted name. Nothing is changed."""
    present = {str(device.get("path")) for device in spec.items("linux.devices", dict)}
    # runc refuses mounts inside /proc, so the launcher makes this one, with no Python started.
    mask = _hook("mask-params", f"{paths.run_dir()}/{_MASKED_PARAMS}", rootfs)
    added: dict[str, list[Any]] = {
        "linux.devices": [
            {
                "path": node.path,
                "type": "c",
                "major": node.major,
                "minor": node.minor,
                "fileMode": node.mode,
                "uid": node.uid,
                "gid": node.gid,
            }
            for node in plan.nodes
            if node.path not in present
            # In a user namespace the runtime mounts the host's node.
            and (node.source or not node.is_spare or not spec.has_namespace("user"))
        ],
        "linux.resources.devices": [*map(access.spec_rule, plan.nodes)]
        * (ACCESS in plan.spec_steps),
        "process.user.additionalGids": [*plan.groups],
        "mounts": [*map(_mount_entry, mounts_of(plan))],
        "hooks.createContainer": [mask] * (plan.procfs_mode == PARAMS),
        "hooks.createRuntime": [_hook("prestart", "--finish")] * bool(plan.live_steps),
    }
    return {field: items for field, items in added.items() if items}


def mounts_of(plan: Plan) -> list[Mount]:
    if plan.root is None or FILES not in plan.spec_steps:
        return []
    return [*plan.root.mounts, *([_links_mount(plan.node_links)] if plan.node_links else [])]


def prepare(plan: Plan, spec: Spec, rootfs: str) -> bool:
    """Make what the edits refer to, on the host and in the root. False if some of that failed."""
    if CHAR_LINKS in plan.spec_steps:
        nodes.link_by_number(plan.nodes)
    if plan.root is None or FILES not in plan.spec_steps:
        return True
    try:
        if plan.node_links:
            _make_links(plan.node_links)
        with Image(rootfs) as image, files.Umask(), FileOwner(_mapped_root(spec)):
            image.mount_point(DRIVER_DIR, is_directory=True)
            outcome = root_writer.write(image, plan.root)
    except OSError:
        return False
    is_whole = not outcome.unwritten_cache and not outcome.skipped
    return (
        is_whole
        and root_writer.keep_texts(plan.root.mounts)
        and (plan.procfs_mode != PARAMS or _keep_masked_params())
    )


def _keep_masked_params() -> bool:
    path, params = f"{paths.run_dir()}/{_MASKED_PARAMS}", procfs.masked_params()
    is_kept = files.read_text(path) == params or paths.remember(_MASKED_PARAMS, os.fsencode(params))
    selinux.share(path)
    return is_kept


def _links_mount(links: Sequence[Link]) -> Mount:
    text = "".join(f"{link.path} {link.target}\n" for link in links)
    directory = f"{paths.run_dir()}/links/{int.from_bytes(text.encode()) % _LARGE_PRIME:x}"
    return Mount(directory, os.path.dirname(links[0].path), is_directory=True)


def _make_links(links: Sequence[Link]) -> None:
    directory = _links_mount(links).source
    files.make_directories(directory)
    selinux.share(directory)
    for link in links:
        path = f"{directory}/{os.path.basename(link.path)}"
        try:
            os.symlink(link.target, path)
        except FileExistsError:
            continue
        selinux.share(path)


def _mapped_root(spec: Spec) -> tuple[int, int] | None:
    if paths.is_rootless():
        return None
    ids = [
        next(
            (one.get("hostID") for one in spec.items(field, dict) if not one.get("containerID")), 0
        )
        for field in ("linux.uidMappings", "linux.gidMappings")
    ]
    return (ids[0], ids[1]) if any(ids) and all(type(one) is int for one in ids) else None


def _mount_entry(mount: Mount) -> dict[str, object]:
    options = ["bind", "rw" if mount.writable else "ro", "nosuid", "private"]
    options += ["nodev"] * (mount.source != os.devnull)
    return {
        "destination": mount.target,
        "type": "bind",
        "source": mount.source,
        "options": options if mount.executable else [*options, "noexec"],
    }


def _hook(*args: str) -> dict[str, object]:
    # With no env of its own, a hook may be given the container's.
    env = [f"PATH={programs.FALLBACK_PATH}"]
    for name in (config.PATH_VARIABLE, "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"):
        if name in os.environ:
            env.append(f"{name}={os.environ[name]}")
    return {"path": programs.own(), "args": ["gpuhook", *args], "env": env}
