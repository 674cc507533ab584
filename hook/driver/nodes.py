"""The driver's device nodes on the host: finding them, and making those that are missing."""

from __future__ import annotations

import os
import stat

from hook import files, paths
from hook.driver import kernel
from hook.errors import UnavailableError
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.config import Config

_GPU_MAJOR = 195


class Node(Record):
    path: str
    major: int
    minor: int
    mode: int = 0o666
    uid: int = 0
    gid: int = 0
    # The host's node with these numbers, or "" when it has none yet.
    source: str = ""
    # A module to load first, without which it does not open.
    module: str = ""
    # For a MIG instance that may be made later. A start can do without it.
    is_spare: bool = False


class HostNodes:
    """Looks nodes up, and changes nothing."""

    def __init__(self, config: Config, driver_root: str) -> None:
        roots = [config.dev_root] if config.dev_root else ["/", driver_root]
        self._dev_roots = [root.rstrip("/") for root in dict.fromkeys(roots)]
        self._majors = {"nvidia": _GPU_MAJOR, **kernel.majors()}
        self._params: dict[str, str] | None = None

    def has_driver(self, name: str) -> bool:
        return name in self._majors

    def major(self, driver: str) -> int | None:
        return self._majors.get(driver)

    def node(self, path: str, driver: str, minor: int, mode: int | None = None) -> Node:
        """The kernel gives the numbers. The host's node, if it agrees, gives owner and mode."""
        if driver not in self._majors:
            raise UnavailableError(
                f"{path} cannot be made, since /proc/devices has no {driver}",
                "check that this driver has that feature, and that its module is loaded",
            )
        numbers = self._majors[driver], minor
        for found in self.existing(path):
            if (found.major, found.minor) == numbers:
                return found
        if mode is not None:
            return Node(path, *numbers, mode)
        owner = self.param("DeviceFileUID", 0), self.param("DeviceFileGID", 0)
        return Node(path, *numbers, self.param("DeviceFileMode", 0o666), *owner)

    def param(self, name: str, default: int) -> int:
        if self._params is None:
            self._params = kernel.parse_fields(files.read_text(f"{kernel.PROC}/params"))
        value = self._params.get(name, "")
        return int(value) if value.isdecimal() else default

    def nodes_named(self, prefix: str) -> list[Node]:
        """The host's nodes whose path starts with `prefix`."""
        directory, start = os.path.split(prefix)
        names = {
            name for root in self._dev_roots for name in files.list_directory(root + directory)
        }
        named = [f"{directory}/{name}" for name in sorted(names) if name.startswith(start)]
        return [node for path in named for node in self.existing(path)[:1]]

    def existing(self, path: str) -> list[Node]:
        found = []
        for root in self._dev_roots:
            try:
                status = os.stat(root + path)
            except OSError:
                continue
            if stat.S_ISCHR(status.st_mode):
                numbers = os.major(status.st_rdev), os.minor(status.st_rdev)
                access = stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid
                found.append(Node(path, *numbers, *access, root + path))
        return found


def make_node(node: Node, parent: int, name: str) -> None:
    """Put `node` in the place of whatever is there, in one step."""
    with files.Replacement(name, parent) as draft, files.Umask():
        os.mknod(draft, stat.S_IFCHR | node.mode, os.makedev(node.major, node.minor), dir_fd=parent)
        if node.uid or node.gid:
            os.chown(draft, node.uid, node.gid, dir_fd=parent, follow_symlinks=False)


def create_missing(nodes: Sequence[Node], config: Config) -> list[Node]:
    """Make the nodes that the host lacks, as nvidia-modprobe would. User namespaces need them."""
    if not config.load_kmods or paths.is_rootless():
        return list(nodes)
    for module in (node.module for node in nodes if node.module):
        from hook.driver import modprobe

        modprobe.load(module)
    missing = [node for node in nodes if node.source != node.path]
    if not missing or not HostNodes(config, "/").param("ModifyDeviceFiles", 1):
        return list(nodes)
    made = set()
    for node in missing:
        directory, name = os.path.split(node.path)
        try:
            files.make_directories(directory)
            with files.Descriptor(os.open(directory, os.O_PATH)) as parent:
                make_node(node, parent, name)
        except OSError:
            continue  # Most containers get nodes of their own.
        made.add(node.path)
    return [node.replace(source=node.path) if node.path in made else node for node in nodes]


def link_by_number(nodes: Sequence[Node]) -> None:
    """runc 1.1.3 to 1.1.6 and systemd before 240 drop a device that /dev/char does not have."""
    for node in nodes:
        link = f"/dev/char/{node.major}:{node.minor}"
        if node.source and not os.path.exists(link):
            try:
                files.make_directories("/dev/char")
                if os.path.islink(link) and not os.path.exists(link):
                    os.unlink(link)
                os.symlink(os.path.relpath(node.source, "/dev/char"), link)
            except OSError:
                continue
