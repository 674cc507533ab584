"""Editing a container that the runtime has created, and not yet confined to its root."""

from __future__ import annotations

import errno
import os
import stat

from hook import files, log, paths
from hook.apply import procfs
from hook.apply import root as root_writer
from hook.driver.nodes import make_node
from hook.errors import ContainerError, describe
from hook.image import ldcache
from hook.image.root import Image
from hook.image.search import LOADER_CONF
from hook.linux import descriptors, mounts
from hook.linux.namespaces import FileOwner, MountNamespace
from hook.plan.model import NO_PROCFS
from hook.plan.root import DRIVER_DIR, SCRATCH_DIR, SPARE_DRIVER_DIR, main_library, written_paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from hook.apply.overlay import Layers
    from hook.apply.own_directory import OwnDirectory
    from hook.driver.nodes import Node
    from hook.plan.model import Mount, Plan, RootEdits


def apply_files(plan: Plan, pid: int, rootfs: str, selinux_label: str = "") -> None:
    """Everything but the device rules, which `access.grant` writes."""
    try:
        namespace = MountNamespace(pid)
        layers = _layers_for(f"/proc/{pid}/root{rootfs}", selinux_label)
    except FileNotFoundError:
        raise ContainerError(f"process {pid} is gone", "start the container again") from None
    own = _own_directory(plan, selinux_label)
    masks = procfs.read_masks(plan.procfs)
    root_writer.keep_texts(plan.mounts)
    sources = _Sources(
        [
            plan.view.directory,
            os.devnull,
            *(file.source for file in plan.view.files),
            *(mount.source for mount in plan.mounts),
            *(node.source for node in plan.nodes),
            *masks.sources,
        ]
    )
    can_mknod = namespace.owner is None and not paths.is_rootless()
    try:
        with namespace, Image(rootfs) as image, files.Umask(), FileOwner(namespace.owner):
            image.claim(namespace)
            if "nodes" not in plan.without:
                _add_nodes(image, plan, sources, can_mknod)
            _uncover_volumes(image, plan.volumes)
            edits = root_writer.edits_for(plan, image)
            if layers:
                places = [*written_paths(edits), *(mount.target for mount in edits.mounts)]
                layers.lay(image, places)
            if not _has_room(image, edits.mounts[0], sources):
                edits = root_writer.edits_for(plan, image, SPARE_DRIVER_DIR)
            outcome = _add_driver(image, edits, sources, own)
            _require_findable(image, plan, edits, outcome)
            if layers:
                layers.seal()
            if plan.procfs_mode != NO_PROCFS:
                procfs.cover(image, masks, sources.open, selinux_label)
    except OSError as error:
        raise ContainerError(
            f"cannot add the driver to {rootfs}: {describe(error)}", "check that path in the image"
        ) from None
    outcome.report()
    for notice in edits.notices:
        log.warning(notice.kind, notice.message)


def _layers_for(root: str, selinux_label: str) -> Layers | None:
    """For a root on a read-only filesystem. Nothing can be imported once we are inside."""
    if not os.path.exists(root) or not os.statvfs(root).f_flag & os.ST_RDONLY:
        return None
    from hook.apply.overlay import Layers

    return Layers(selinux_label)


def _own_directory(plan: Plan, selinux_label: str) -> OwnDirectory | None:
    if plan.view.directory:
        return None
    from hook.apply.own_directory import OwnDirectory

    return OwnDirectory(plan.view, selinux_label)


class _Sources:
    """The host's files. A mount's source must be opened in the namespace where it is mounted,
    and in there a path could be made to mean something else."""

    def __init__(self, sources: Iterable[str]) -> None:
        self._identities = {}
        for path in filter(None, sources):
            try:
                self._identities[path] = descriptors.identity(os.stat(path))
            except OSError:
                continue  # Reported if it turns out to be needed.

    def has(self, path: str) -> bool:
        return path in self._identities

    def is_at(self, path: str, image: Image, target: str) -> bool:
        """Whether an earlier hook has mounted it already."""
        try:
            with image.open_anywhere(target) as fd:
                return descriptors.identity(os.fstat(fd)) == self._identities.get(path)
        except OSError:
            return False

    def open(self, path: str, follow: bool = True) -> files.Descriptor:
        fd = files.Descriptor(os.open(path, os.O_PATH | (0 if follow else os.O_NOFOLLOW)))
        if descriptors.identity(os.fstat(fd)) != self._identities.get(path):
            os.close(fd)
            raise ContainerError(
                f"{path} is not the host's file in the container's namespace",
                "gpuhook must run before the container's root is switched",
            )
        return fd


def _add_nodes(image: Image, plan: Plan, sources: _Sources, can_mknod: bool) -> None:
    for node in plan.nodes:
        if _is_present(image, node):
            continue
        if can_mknod:
            _make_node(image, node)
        elif node.source:
            with sources.open(node.source) as source:
                place = image.mount_point(node.path, is_directory=False)
                mounts.bind(source, *place, mounts.READ_ONLY | mounts.NO_SUID | mounts.NO_EXEC)
        elif not node.is_spare:
            raise ContainerError(
                f"the host has no {node.path}, and a user namespace cannot make one",
                "run `nvidia-ctk system create-device-nodes --control-devices` as root",
            )
    for link in plan.node_links:
        try:
            image.symlink(link.path, link.target)
        except OSError as error:
            if error.errno != errno.EXDEV:  # The host's own /dev/dri has these links.
                raise


def _make_node(image: Image, node: Node) -> None:
    try:
        make_node(node, *image.place(node.path))
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        if not node.is_spare:
            raise ContainerError(
                f"the container's /dev is a mount from the host, which has no {node.path}",
                "run `nvidia-ctk system create-device-nodes --control-devices` as root",
            ) from None


def _is_present(image: Image, node: Node) -> bool:
    """A privileged container has them all, as has one with the host's /dev."""
    try:
        with image.open_anywhere(node.path) as fd:
            status = os.fstat(fd)
    except OSError:
        return False
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == os.makedev(node.major, node.minor)


def _has_room(image: Image, directory: Mount, sources: _Sources) -> bool:
    try:
        image.mount_point(directory.target, is_directory=True)
    except OSError as error:
        if error.errno not in root_writer.IN_THE_WAY:
            raise
        return sources.is_at(directory.source, image, directory.target)
    return True


def _add_driver(
    image: Image, edits: RootEdits, sources: _Sources, own: OwnDirectory | None
) -> root_writer.Outcome:
    outcome = root_writer.write(image, edits)
    if outcome.unwritten_cache:
        try:
            _cover_with(image, ldcache.PATH, outcome.unwritten_cache)
        except OSError as error:
            outcome.skip(ldcache.PATH, error)
    directory, *others = edits.mounts
    if own:
        others = own.lay(image, edits.mounts, lambda mount: _bind(image, mount, sources))
    else:
        _bind(image, directory, sources)
        with image.open_anywhere(directory.target) as mounted:
            image.adopt(mounted)
    for mount in others:
        try:
            _bind(image, mount, sources)
        except OSError as error:
            if mount.target.startswith(f"{directory.target}/"):
                raise
            outcome.skip(mount.target, error)
    return outcome


def _uncover_volumes(image: Image, volumes: Sequence[str]) -> None:
    """The runtime follows the links of an earlier start, to beneath where the driver will go."""
    for path in volumes if image.status(DRIVER_DIR) else ():
        with root_writer.Outcome().attempt(path):
            if not image.link_target(*os.path.split(path)):
                continue
            with image.open_anywhere(path) as volume:
                is_mounted = descriptors.mount_id(volume) != descriptors.mount_id(image.fd)
                if is_mounted and f"{DRIVER_DIR.removeprefix('/usr')}/" in descriptors.path_of(
                    volume
                ):
                    place = image.mount_point(path, stat.S_ISDIR(os.fstat(volume).st_mode))
                    mounts.bind(volume, *place, 0)


def _require_findable(
    image: Image, plan: Plan, edits: RootEdits, outcome: root_writer.Outcome
) -> None:
    skipped = dict(outcome.skipped)
    index = edits.files[0].path if edits.files[0].path != LOADER_CONF else ldcache.PATH
    if index not in skipped or not (name := main_library(plan)):
        return
    for directory in (edits.default_directories[0], *plan.library_path):
        path = f"{directory}/{name}"
        with root_writer.Outcome().attempt(path), image.open_anywhere(path) as found:
            if os.fstat(found).st_size:
                return
    raise ContainerError(
        f"programs could not find {name}: neither {index} nor {edits.default_directories[0]} "
        f"can be written ({skipped[index].strerror})",
        f"free one of them, or add {edits.mounts[0].target}/lib to LD_LIBRARY_PATH",
    )


def _bind(image: Image, mount: Mount, sources: _Sources) -> None:
    if mount.text and not sources.has(mount.source):
        _cover_with(image, mount.target, mount.text.encode())
        return
    try:
        place = image.mount_point(mount.target, mount.is_directory)
    except OSError:
        if sources.is_at(mount.source, image, mount.target):
            return
        raise
    flags = mounts.NO_SUID | (0 if mount.source == os.devnull else mounts.NO_DEV)
    flags |= 0 if mount.writable else mounts.READ_ONLY
    flags |= 0 if mount.executable else mounts.NO_EXEC
    # What is writable lies in /tmp, where its owner could swap it for a link.
    with sources.open(mount.source, follow=not mount.writable) as source:
        mounts.bind(source, *place, flags)


def _cover_with(image: Image, path: str, data: bytes) -> None:
    copy = f"{SCRATCH_DIR}/{os.path.basename(path)}"
    place = image.mount_point(path, is_directory=False)
    image.write(copy, data)
    with image.open_file(copy) as source:
        mounts.bind(source, *place, mounts.READ_ONLY | mounts.NO_SUID | mounts.NO_DEV)
