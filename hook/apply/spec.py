"""Putting a plan into an OCI spec, for the runtime to carry out.

The links and library entries go straight into the root, so that most starts need no hook of ours.
"""

from __future__ import annotations

import os

from hook import config as configuration
from hook import files, log, places
from hook.apply import access, procfs
from hook.apply import image as image_writer
from hook.apply.note import Additions
from hook.image import layout, ldcache
from hook.image.root import Image
from hook.linux.namespaces import FileOwner
from hook.plan.image import DRIVER_DIR, plan_image

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hook.config import Config
    from hook.oci import Spec
    from hook.plan import Mount, Plan
    from hook.plan.image import ImageEdits

_MASKED_PARAMS = "params"


def apply(plan: Plan, spec: Spec, config: Config, systemd: bool) -> None:
    additions = Additions(spec)
    pending = []
    present = {device.get("path") for device in spec.items("linux.devices", dict)}
    additions.extend(
        "linux.devices",
        [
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
        ],
    )
    if access.is_ours_to_grant(config) and access.add_to_spec(
        plan.nodes, spec, additions, config, systemd
    ):
        pending.append("access")
    if config.no_additional_gids or spec.has_namespace("user"):
        access.warn_of_groups(plan.nodes, spec)
    else:
        additions.extend("process.user.additionalGids", [*access.missing_groups(plan.nodes, spec)])

    mounts = _edit_root(plan, spec) if _can_do_without_hook(plan) else None
    if mounts is None:
        pending.append("files")
    else:
        additions.extend("mounts", [_mount_entry(mount) for mount in mounts])
        _add_params_mask(spec, additions)
    if pending:
        additions.extend("hooks.createRuntime", [_hook("prestart", "--finish")])
    additions.note(access.encode(plan.nodes), pending)


def _can_do_without_hook(plan: Plan) -> bool:
    """A spec cannot hold links under /dev, and only the bundle has a cheap hook for /proc."""
    return places.is_bundle() and not plan.node_links


def _edit_root(plan: Plan, spec: Spec) -> list[Mount] | None:
    """The mounts to add, or None where only a hook can see or change what the container gets."""
    destinations = {destination for _, destination in spec.mounts()}
    with Image(spec.rootfs()) as image, files.Umask(), FileOwner(_mapped_root(spec)):
        edits = plan_image(plan, layout.inspect(image))
        if _is_hidden(edits, destinations):
            return None
        try:
            image.mount_point(DRIVER_DIR, is_directory=True)
        except OSError as error:
            if error.errno not in image_writer.IN_THE_WAY:
                raise
            return None
        outcome = image_writer.write(image, edits)
    if outcome.unwritten_cache or outcome.skipped:
        return None
    for warning in edits.warnings:
        log.warning("image", warning)
    mounts = (*edits.mounts, *outcome.covers)
    return [mount for mount in mounts if not _is_on_volume(mount.target, spec)]


def _is_hidden(edits: ImageEdits, destinations: set[str]) -> bool:
    """Whether one of the spec's mounts would lie over something that we write."""
    paths = [DRIVER_DIR, ldcache.PATH, *(one.path for one in edits.links)]
    paths += [file.path for file in edits.files]
    ours = "\n" + "".join(f"{path.removeprefix('/usr')}/\n" for path in paths)
    return any(f"\n{one.removeprefix('/usr').rstrip('/')}/" in ours for one in destinations)


def _is_on_volume(target: str, spec: Spec) -> bool:
    """The runtime would make the mount point there, and the mount might show on the host."""
    aliases = {target, target.replace("/var/run/", "/run/", 1)}
    return any(
        mount.get("type") != "tmpfs" and any(f"{one}/".startswith(f"{place}/") for one in aliases)
        for mount, (_, place) in zip(spec.items("mounts", dict), spec.mounts(), strict=True)
    )


def _mapped_root(spec: Spec) -> tuple[int, int] | None:
    if places.is_rootless():
        return None
    ids = [
        next(
            (one.get("hostID") for one in spec.items(field, dict) if not one.get("containerID")), 0
        )
        for field in ("linux.uidMappings", "linux.gidMappings")
    ]
    return (ids[0], ids[1]) if any(ids) and all(type(one) is int for one in ids) else None


def _mount_entry(mount: Mount) -> dict[str, object]:
    options = ["bind", "rw" if mount.writable else "ro", "nosuid", "nodev", "private"]
    return {
        "destination": mount.target,
        "type": "bind",
        "source": mount.source,
        "options": options if mount.executable else [*options, "noexec"],
    }


def _add_params_mask(spec: Spec, additions: Additions) -> None:
    """runc refuses mounts inside /proc, so the launcher makes this one, with no Python started."""
    own_proc = any(
        mount.get("destination") == "/proc" and mount.get("type") == "proc"
        for mount in spec.items("mounts", dict)
    )
    path, params = f"{places.run_dir()}/{_MASKED_PARAMS}", procfs.masked_params()
    if not own_proc or not params:
        return
    if files.read_text(path) == params or places.remember(_MASKED_PARAMS, os.fsencode(params)):
        additions.extend("hooks.createContainer", [_hook("mask-params", path, spec.rootfs())])


def _hook(*args: str) -> dict[str, object]:
    # With no env of its own, a hook may be given the container's.
    env = [f"PATH={places.FALLBACK_PATH}"]
    for name in (configuration.PATH_VARIABLE, "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"):
        if name in os.environ:
            env.append(f"{name}={os.environ[name]}")
    return {"path": places.program(), "args": ["gpuhook", *args], "env": env}
