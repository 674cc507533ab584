"""Editing a container that the runtime has created, and not yet confined to its root."""

from __future__ import annotations

import errno
import os
import stat

from hook import files, log, places
from hook.apply import image as image_writer
from hook.apply import procfs
from hook.driver.nodes import make_node
from hook.errors import ContainerError, describe
from hook.image import layout, ldcache
from hook.image.root import Image
from hook.linux import descriptors, mounts
from hook.linux.namespaces import FileOwner, MountNamespace
from hook.plan.image import DRIVER_DIR, READ_ONLY_DRIVER_DIR, SCRATCH_DIR, plan_image

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from hook.driver.nodes import Node
    from hook.plan import Mount, Plan
    from hook.plan.image import ImageEdits


def apply_files(plan: Plan, pid: int, rootfs: str, selinux_label: str = "") -> None:
    """Everything but the device rules, which `access.grant` writes."""
    try:
        namespace = MountNamespace(pid)
    except FileNotFoundError:
        raise ContainerError(f"process {pid} is gone; start the container again") from None
    masks = procfs.read_masks(plan)
    sources = _Sources(
        [
            plan.view.directory,
            *(file.source for file in plan.view.files),
            *(mount.source for mount in plan.mounts),
            *(node.source for node in plan.nodes),
            *masks.sources,
        ]
    )
    can_mknod = namespace.owner is None and not places.is_rootless()
    try:
        with namespace, Image(rootfs) as image, files.Umask(), FileOwner(namespace.owner):
            if descriptors.identity(os.fstat(image.fd)) == descriptors.identity(os.stat("/")):
                raise ContainerError(f"{rootfs} is the host's root; give the container its own")
            image.own_mounts = own_mounts = namespace.claim(image.fd)
            if "nodes" not in plan.without:
                _add_nodes(image, plan, sources, can_mknod)
            edits = plan_image(plan, layout.inspect(image), _driver_directory(image))
            outcome = _add_driver(image, edits, sources, own_mounts)
            procfs.cover(image, masks, sources.open, own_mounts, selinux_label)
    except OSError as error:
        raise ContainerError(
            f"cannot add the driver to {rootfs}: {describe(error)}; check that path in the image"
        ) from None
    outcome.report()
    for warning in edits.warnings:
        log.warning("image", warning)


class _Sources:
    """The host's files. A mount's source must be opened in the namespace where it is mounted,
    and in there a path could be made to mean something else."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._identities = {}
        for path in filter(None, paths):
            try:
                self._identities[path] = descriptors.identity(os.stat(path))
            except OSError:
                continue  # Reported if it turns out to be needed.

    def open(self, path: str) -> files.Descriptor:
        fd = files.Descriptor(os.open(path, os.O_PATH))
        if descriptors.identity(os.fstat(fd)) != self._identities.get(path):
            os.close(fd)
            raise ContainerError(
                f"{path} is not the host's file in the container's namespace; "
                "gpuhook must run before the container's root is switched"
            )
        return fd


def _add_nodes(image: Image, plan: Plan, sources: _Sources, can_mknod: bool) -> None:
    for node in plan.nodes:
        if _is_present(image, node):
            continue
        if can_mknod:
            make_node(node, *image.place(node.path))
        elif node.source:
            with sources.open(node.source) as source:
                place = image.mount_point(node.path, is_directory=False)
                mounts.bind(source, *place, mounts.READ_ONLY | mounts.NO_SUID | mounts.NO_EXEC)
        else:
            raise ContainerError(
                f"the host has no {node.path}, and a user namespace cannot make one; "
                "run `nvidia-ctk system create-device-nodes --control-devices` as root"
            )
    for link in plan.node_links:
        try:
            image.symlink(link.path, link.target)
        except OSError as error:
            if error.errno != errno.EXDEV:  # The host's own /dev/dri has these links.
                raise


def _is_present(image: Image, node: Node) -> bool:
    """A privileged container has them all, as has one with the host's /dev."""
    try:
        with image.open_anywhere(node.path) as fd:
            status = os.fstat(fd)
    except OSError:
        return False
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == os.makedev(node.major, node.minor)


def _driver_directory(image: Image) -> str:
    try:
        image.mount_point(DRIVER_DIR, is_directory=True)
    except OSError as error:
        if error.errno not in image_writer.IN_THE_WAY:
            raise
        return READ_ONLY_DRIVER_DIR
    return DRIVER_DIR


def _add_driver(
    image: Image, edits: ImageEdits, sources: _Sources, own_mounts: set[str]
) -> image_writer.Outcome:
    outcome = image_writer.write(image, edits)
    directory, *others = edits.mounts
    _bind(image, directory, sources)
    image.forget_directories()
    with image.open_anywhere(directory.target) as mounted:
        own_mounts.add(descriptors.mount_id(mounted))
    for mount in (*others, *outcome.covers):
        try:
            _bind(image, mount, sources)
        except OSError as error:
            if mount.target.startswith(f"{directory.target}/"):
                raise
            outcome.skip(mount.target, error)
    if outcome.unwritten_cache:
        try:
            _cover_cache(image, outcome.unwritten_cache)
        except OSError as error:
            outcome.skip(ldcache.PATH, error)
    return outcome


def _bind(image: Image, mount: Mount, sources: _Sources) -> None:
    try:
        os.close(image.open(mount.target))
    except OSError as error:
        if error.errno == errno.EXDEV:
            raise  # A mount on a shared volume would show on the host.
    flags = mounts.NO_SUID | mounts.NO_DEV
    flags |= (0 if mount.writable else mounts.READ_ONLY) | (
        0 if mount.executable else mounts.NO_EXEC
    )
    with sources.open(mount.source) as source:
        mounts.bind(source, *image.mount_point(mount.target, mount.is_directory), flags)


def _cover_cache(image: Image, cache: bytes) -> None:
    copy = f"{SCRATCH_DIR}/ld.so.cache"
    image.write(copy, cache)
    with image.open(copy) as source:
        place = image.mount_point(ldcache.PATH, is_directory=False)
        mounts.bind(source, *place, mounts.READ_ONLY | mounts.NO_SUID | mounts.NO_DEV)
