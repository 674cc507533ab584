"""Bringing what a running container sees into line with a plan. Each step can be done again."""

import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from hook import files, log
from hook.apply import root as root_writer
from hook.apply import trees
from hook.apply.running_root import RunningRoot, Target, no_open_tree
from hook.driver.kernel import PROC
from hook.driver.nodes import Node, make_node
from hook.driver.store.manifest import MIRROR
from hook.errors import ContainerError, describe
from hook.image import ldcache
from hook.image.confined import Root
from hook.linux import workshop
from hook.linux.mount_table import Entry
from hook.plan.model import NO_PROCFS, Mount, Plan, RootEdits
from hook.plan.root import DRIVER_DIR, SCRATCH_DIR, SPARE_DRIVER_DIR, main_library

_BY_PATH = "/dev/dri/by-path"
_VERSION = r"\d{3,}(?:\.\d+){1,2}"
_VIEW = re.compile(r"/([^/]+)/views/([a-z0-9+]+)$")
_STORED_FILE = re.compile(
    rf"/(?:{_VERSION}/files/|files/{MIRROR})|/lib(?:cuda|nv)[^/]*\.so\.{_VERSION}$"
)
_DRIVER_PLACES = (DRIVER_DIR.removeprefix("/usr"), SPARE_DRIVER_DIR)


def view_of(entry: Entry) -> tuple[str, list[str]] | None:
    """The version and the capabilities, if this mount is the driver directory."""
    found = _VIEW.search(entry.root) if entry.point.endswith(_DRIVER_PLACES) else None
    return found and (found[1], [name for name in found[2].split("+") if name != "none"])


def has_node(root: Root, node: Node) -> bool:
    """On a volume too: a container may have the host's /dev."""
    try:
        with Root.open(root, node.path) as fd:
            status = os.fstat(fd)
    except OSError:
        return False
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == os.makedev(node.major, node.minor)


def set_nodes(target: Target, nodes: Sequence[Node], gone: Sequence[Node]) -> None:
    with _inside(target) as root:
        _set_nodes(root, nodes, gone)


def apply(target: Target, plan: Plan, gone: Sequence[Node], with_driver: bool) -> None:
    """All but the rules. `gone` are nodes to remove, and `with_driver` mounts the driver anew."""
    if with_driver and not workshop.is_possible():
        raise no_open_tree("put the driver in a running container")
    outcome = root_writer.Outcome()
    with _inside(target) as root:
        if "nodes" not in plan.without:
            _set_nodes(root, plan.nodes, gone)
            _set_node_links(root, plan, gone, outcome)
        if with_driver:
            _set_driver(root, plan, outcome)
        left = _set_own_mounts(root, plan, with_driver, outcome)
    outcome.report()
    if left:
        log.warning("fallback", no_open_tree(f"bring {' and '.join(left)} up to date").cause)


def remove_driver(target: Target, plan: Plan) -> None:
    """Its links stay in the root, as they do when a container stops."""
    with _inside(target) as root:
        _unmount_driver(root)
        for path in (*(mount.target for mount in plan.mounts), ldcache.PATH):
            root.unmount(path, _unless_a_volume(root))
        for path in (PROC, os.path.dirname(PROC)):
            root.unmount(path, _is_procfs_cover(root))


@contextmanager
def _inside(target: Target) -> Iterator[RunningRoot]:
    try:
        with ExitStack() as stack:
            yield RunningRoot(target, stack)
    except OSError as error:
        raise ContainerError(
            f"cannot change the container's files: {describe(error)}",
            "check that path in the container",
        ) from None


def _set_nodes(root: RunningRoot, nodes: Sequence[Node], gone: Sequence[Node]) -> None:
    image = root.image
    for node in (one for one in gone if has_node(image, one)):
        # Where it cannot be removed, as from the host's own /dev, the rules still deny it.
        with root_writer.Outcome().attempt(node.path):
            root.unmount(node.path, lambda _: True)
            parent, name = image.place(node.path)
            files.remove(name, parent)
    for node in (one for one in nodes if not has_node(image, one)):
        if root.can_mknod:
            root.unmount(node.path, _unless_a_volume(root))
            try:
                make_node(node, *image.place(node.path))
            except OSError as error:
                raise OSError(error.errno, error.strerror, node.path) from None
        elif node.source:
            with trees.of_node(root.workshop, node.source) as tree:
                root.make_mount_point(node.path, is_directory=False)
                root.mount(tree, node.path, _unless_a_volume(root))
        elif not node.is_spare:
            raise ContainerError(
                f"the host has no {node.path}, and a user namespace cannot make one",
                "run `nvidia-ctk system create-device-nodes --control-devices` as root",
            )


def _set_node_links(
    root: RunningRoot, plan: Plan, gone: Sequence[Node], outcome: root_writer.Outcome
) -> None:
    image = root.image
    if plan.node_links or "graphics" in plan.capabilities:
        # The shim mounts one directory of links for each set of GPUs.
        root.unmount(_BY_PATH, lambda one: "/gpuhook/links/" in one.root)
    dead = {f"../{os.path.basename(node.path)}" for node in gone}
    for name in image.names(_BY_PATH, 1024):
        with suppress(OSError):
            if image.link_target(_BY_PATH, name) in dead:
                files.remove(name, image.directory(_BY_PATH))
    for link in plan.node_links if not root.mounted_at(_BY_PATH) else ():
        with outcome.attempt(link.path):
            image.symlink(link.path, link.target)


def _unless_a_volume(root: RunningRoot) -> Callable[[Entry], bool]:
    return lambda entry: root.target.volumes is not None and not root.is_volume(entry)


def _unmount_driver(root: RunningRoot) -> None:
    """The directory, and the files that cover the image's own."""

    def is_ours(entry: Entry) -> bool:
        is_drivers = view_of(entry) or _STORED_FILE.search(entry.root)
        return bool(is_drivers) and not root.is_volume(entry)

    for point in sorted({one.point for one in root.mounts.values() if is_ours(one)}):
        root.unmount(point, is_ours)


def _set_driver(root: RunningRoot, plan: Plan, outcome: root_writer.Outcome) -> None:
    """From here on it is a second start on the same root."""
    _unmount_driver(root)
    place = DRIVER_DIR
    try:
        root.make_mount_point(place, is_directory=True)
    except OSError as error:
        if error.errno not in root_writer.IN_THE_WAY:
            raise
        root.make_mount_point(place := SPARE_DRIVER_DIR, is_directory=True)
    edits = root_writer.edits_for(plan, root.image, place)
    directory, *others = (one for one in edits.mounts if one not in plan.mounts)
    inner = [one for one in others if one.target.startswith(f"{place}/")]
    with trees.of_mount(root.workshop, directory, inner) as tree:
        written = root_writer.write(root.writer, edits)
        root.mount(tree, place)
    outcome.skipped += written.skipped
    has_cache = not written.unwritten_cache
    if written.unwritten_cache:
        with (
            outcome.attempt(ldcache.PATH),
            trees.of_data(root.workshop, written.unwritten_cache) as tree,
        ):
            root.make_mount_point(ldcache.PATH, is_directory=False)
            root.mount(tree, ldcache.PATH, _is_made_by_us)
            has_cache = True
    for mount in (one for one in others if one not in inner):
        with outcome.attempt(mount.target), trees.of_mount(root.workshop, mount) as tree:
            root.make_mount_point(mount.target, mount.is_directory)
            root.mount(tree, mount.target, _unless_a_volume(root))
    _drop_dead_links(root, edits)
    _require_findable(root, plan, edits, has_cache)


def _is_made_by_us(entry: Entry) -> bool:
    signs = ("/egl-profile-", f"/{os.path.basename(SCRATCH_DIR)}/")
    return entry.source == workshop.NAME or any(sign in entry.root for sign in signs)


def _drop_dead_links(root: RunningRoot, edits: RootEdits) -> None:
    """Those by an earlier driver's full version, which a program's search would find."""
    planned = {link.path for link in edits.links}
    for directory in edits.default_directories:
        for name in root.writer.names(directory):
            if f"{directory}/{name}" not in planned and re.search(rf"\.so\.{_VERSION}$", name):
                with suppress(OSError):
                    if "gpuhook-driver/" in root.writer.link_target(directory, name):
                        files.remove(name, root.writer.directory(directory))


def _require_findable(root: RunningRoot, plan: Plan, edits: RootEdits, has_cache: bool) -> None:
    name = main_library(plan)
    # What is written from outside may lie beneath a volume.
    if not name or (has_cache and root.image.status(ldcache.PATH)):
        return
    for directory in (edits.default_directories[0], *plan.library_path):
        with suppress(OSError), root.image.open_anywhere(f"{directory}/{name}"):
            return
    raise ContainerError(
        f"programs could not find {name}: neither {ldcache.PATH} nor "
        f"{edits.default_directories[0]} can be written",
        f"free one of them, or start it with {edits.mounts[0].target}/lib in LD_LIBRARY_PATH",
    )


def _set_own_mounts(
    root: RunningRoot, plan: Plan, with_driver: bool, outcome: root_writer.Outcome
) -> list[str]:
    """Those that differ from one container to the next. Returns what this kernel cannot do."""
    wanted = [mount for mount in plan.mounts if mount.text or with_driver]
    covered = "" if plan.procfs_mode == NO_PROCFS else _procfs_place(root, with_driver)
    if not root.can_mount:
        return [*(mount.target for mount in wanted), *[PROC] * bool(covered)]
    for mount in wanted:
        with outcome.attempt(mount.target):
            _set_mount(root, mount)
    if covered:
        label = root.target.selinux_label
        with (
            outcome.attempt(PROC),
            trees.of_procfs(root.workshop, plan.procfs, covered, label) as tree,
        ):
            root.mount(tree, covered, _is_procfs_cover(root))
    return []


def _set_mount(root: RunningRoot, mount: Mount) -> None:
    """A service that was restarted with the driver has a new socket, so shares are renewed too."""
    text, shop = mount.text.encode(), root.workshop
    with trees.of_data(shop, text) if text else trees.of_mount(shop, mount) as tree:
        root.make_mount_point(mount.target, mount.is_directory)
        is_ours = _is_made_by_us if text else _unless_a_volume(root)
        root.mount(tree, mount.target, is_ours)


def _procfs_place(root: RunningRoot, with_driver: bool) -> str:
    """Where it is covered, or is to be. The shim leaves every GPU showing, and that stays so."""
    places = (PROC, os.path.dirname(PROC))
    for path in places:
        if (entry := root.mounted_at(path)) and _is_procfs_cover(root)(entry):
            return path
    return next(filter(root.image.is_directory, places), "") if with_driver else ""


def _is_procfs_cover(root: RunningRoot) -> Callable[[Entry], bool]:
    """Ours or NVIDIA's, and not the empty tmpfs of a path that the runtime masks."""
    return lambda entry: (
        entry.id in root.image.own_mounts
        and entry.filesystem == "tmpfs"
        and root.image.is_directory(f"{PROC}/gpus")
    )
