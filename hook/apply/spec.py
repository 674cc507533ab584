"""Putting a plan into an OCI spec, for the runtime to carry out.

The links and library entries go straight into the root, so that most starts need no hook of ours.
"""

from __future__ import annotations

import errno
import os

from hook import config as configuration
from hook import files, log, places
from hook.apply import access, procfs
from hook.apply import image as image_writer
from hook.apply.note import Additions
from hook.image.confined import path_error
from hook.image.root import Image
from hook.linux import selinux
from hook.linux.namespaces import FileOwner
from hook.plan import Mount
from hook.plan.image import DRIVER_DIR

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.config import Config
    from hook.oci import Spec
    from hook.plan import Link, Plan

_MASKED_PARAMS = "params"
_KERNEL_PLACES = ("/proc/", "/dev/", "/sys/")
_LARGE_PRIME = 2**128 - 159


def apply(plan: Plan, spec: Spec, rootfs: str, config: Config, systemd: bool) -> None:
    additions = Additions(spec)
    pending = []
    present = {str(device.get("path")) for device in spec.items("linux.devices", dict)}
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
            # In a user namespace the runtime mounts the host's node.
            and (node.source or not node.is_spare or not spec.has_namespace("user"))
        ],
    )
    if access.is_ours_to_grant(config) and access.add_to_spec(
        plan.nodes, spec, additions, config, systemd
    ):
        pending.append("access")
    if not config.no_additional_gids and not spec.has_namespace("user"):
        additions.extend("process.user.additionalGids", [*access.missing_groups(plan.nodes, spec)])
    access.warn_of_groups(plan.nodes, spec)

    mounts = _edit_root(plan, spec, rootfs) if _can_do_without_hook(plan) else None
    if mounts is None:
        pending.append("files")
    else:
        additions.extend("mounts", [_mount_entry(mount) for mount in mounts])
        _add_params_mask(spec, rootfs, additions)
    if pending:
        additions.extend("hooks.createRuntime", [_hook("prestart", "--finish")])
    additions.note(access.encode(plan.nodes), pending)


def _can_do_without_hook(plan: Plan) -> bool:
    """Only the bundle has a cheap hook for /proc. And a runtime opens a mount's source by name,
    which as root will not do for a writable one in /tmp: its owner could swap it for a link."""
    is_open_to_swaps = any(mount.writable for mount in plan.mounts) and not places.is_rootless()
    return places.is_bundle() and not is_open_to_swaps


def _edit_root(plan: Plan, spec: Spec, rootfs: str) -> list[Mount] | None:
    """The mounts to add, or None where only a hook can see or change what the container gets."""
    try:
        links = [_links_as_mount(plan.node_links)] if plan.node_links else []
        with Image(rootfs) as image, files.Umask(), FileOwner(_mapped_root(spec)):
            image.mount_point(DRIVER_DIR, is_directory=True)
            edits = image_writer.edits_for(plan, image)
            outcome = image_writer.write(image, edits)
            needed = _resolved(image, [DRIVER_DIR, *image_writer.paths_of(edits), *edits.borrowed])
            covered = _destinations(image, spec)
            is_hidden = any(f"\n{place}/" in needed for place in covered)
            if outcome.unwritten_cache or outcome.skipped or is_hidden:
                return None
            mounts = [
                mount
                for mount in (*edits.mounts, *outcome.covers, *links)
                if mount.target.startswith(DRIVER_DIR) or _has_place(image, mount, covered)
            ]
    except OSError:
        return None  # The hook has other means, and else names the fault.
    for warning in edits.warnings:
        log.warning("image", warning)
    return mounts


def _resolved(image: Image, paths: Sequence[str]) -> str:
    """Where these really are, as one text to search: each after a newline, and before a slash."""
    parts = [path.rpartition("/") for path in paths]
    real = {parent: image.resolve(f"{parent}/").rstrip("/") for parent in {one[0] for one in parts}}
    return "".join(f"\n{real[parent]}/{name}/" for parent, _, name in parts)


def _destinations(image: Image, spec: Spec) -> dict[str, bool]:
    """Where the spec's mounts will lie, and whether each is a tmpfs of the container's own."""
    destinations = {}
    for mount, (_, place) in zip(spec.items("mounts", dict), spec.mounts(), strict=True):
        destinations[place] = mount.get("type") == "tmpfs"
        if not f"{place}/".startswith(_KERNEL_PLACES) and place.isprintable():
            destinations[image.resolve(place)] = destinations[place]
    return destinations


def _has_place(image: Image, mount: Mount, covered: dict[str, bool]) -> bool:
    """False on a volume, where the runtime would make the mount point, and the mount might show on
    the host. Raises OSError where the runtime would fail."""
    real = image.resolve(mount.target)
    for place, is_own in covered.items():
        if not is_own and f"{real}/".startswith(f"{place}/"):
            return False
    if image.status(real) and image.is_directory(real) != mount.is_directory:
        raise path_error(errno.EEXIST, mount.target)
    return True


def _links_as_mount(links: Sequence[Link]) -> Mount:
    """A spec cannot hold links, but it can mount a directory of them. They share one parent."""
    text = "".join(f"{link.path} {link.target}\n" for link in links)
    directory = f"{places.run_dir()}/links/{int.from_bytes(text.encode()) % _LARGE_PRIME:x}"
    files.make_directories(directory)
    selinux.share(directory)
    for link in links:
        path = f"{directory}/{os.path.basename(link.path)}"
        try:
            os.symlink(link.target, path)
        except FileExistsError:
            continue
        selinux.share(path)
    return Mount(directory, os.path.dirname(links[0].path), is_directory=True)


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


def _add_params_mask(spec: Spec, rootfs: str, additions: Additions) -> None:
    """runc refuses mounts inside /proc, so the launcher makes this one, with no Python started."""
    own_proc = any(
        mount.get("destination") == "/proc" and mount.get("type") == "proc"
        for mount in spec.items("mounts", dict)
    )
    path, params = f"{places.run_dir()}/{_MASKED_PARAMS}", procfs.masked_params()
    if not own_proc or not params:
        return
    if files.read_text(path) == params or places.remember(_MASKED_PARAMS, os.fsencode(params)):
        selinux.share(path)
        additions.extend("hooks.createContainer", [_hook("mask-params", path, rootfs)])


def _hook(*args: str) -> dict[str, object]:
    # With no env of its own, a hook may be given the container's.
    env = [f"PATH={places.FALLBACK_PATH}"]
    for name in (configuration.PATH_VARIABLE, "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"):
        if name in os.environ:
            env.append(f"{name}={os.environ[name]}")
    return {"path": places.program(), "args": ["gpuhook", *args], "env": env}
