"""Looking at a running container from outside. Nothing in it is opened for reading."""

import copy
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import cgroups
from hook import files
from hook.apply import access, running, spec_record
from hook.apply.grant import Grant
from hook.apply.running_root import Target
from hook.containers.discovery import Container
from hook.containers.facts import Facts
from hook.driver.nodes import Node
from hook.image.confined import Root
from hook.linux import descriptors, mount_table, open_devices, processes
from hook.linux.mount_table import Entry
from hook.oci import Spec

# No driver has these numbers, so only a cgroup that filters nothing allows them.
_ANY_DEVICE = cgroups.Rule("c", 4095, 1048575)
_NVIDIAS_MOUNT = re.compile(r"/lib(?:cuda|nvidia-ml)\.so\.(\d{3,}(?:\.\d+){1,2})$")


@dataclass(frozen=True)
class Process:
    pid: int
    name: str

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid})"


@dataclass(frozen=True)
class Observed:
    # The numbers in its grant, revoked or not, that its cgroup refuses.
    refused: frozenset[tuple[int, int]] = frozenset()
    is_unfiltered: bool = False
    # Its files cannot be seen while it is being created, nor once it has moved to another root.
    has_root: bool = True
    has_left_root: bool = False
    missing_nodes: Sequence[Node] = ()
    # Of the driver that is mounted in it, and whether as our directory.
    version: str = ""
    is_ours: bool = False
    capabilities: Sequence[str] = ()
    lacks_files: bool = False
    with_old_libraries: Sequence[Process] = ()


def target_of(container: Container, given: Grant) -> Target:
    target = Target(container.pid, container.rootfs, given.root)
    if not container.spec:
        return target
    spec = container.spec
    as_sent = Spec(b"{}", spec.bundle, spec.path)
    as_sent.document = copy.deepcopy(spec.document)
    spec_record.undo(as_sent)
    volumes = [place for _, place in as_sent.mounts()]
    return replace(target, volumes=volumes, selinux_label=spec.get("linux.mountLabel", str))


def observe(container: Container, given: Grant, facts: Facts) -> Observed:
    rules = {access.rule_for(node) for node in (*given.nodes, *given.revoked)}
    refused = cgroups.denied(container.cgroup, [*rules, _ANY_DEVICE])
    seen = Observed(
        frozenset((rule.major or 0, rule.minor or 0) for rule in refused),
        is_unfiltered=_ANY_DEVICE not in refused,
    )
    try:
        return _with_files(seen, container, given, facts)
    except (FileNotFoundError, ProcessLookupError):
        return replace(seen, has_root=False)  # It is ending.


def _with_files(seen: Observed, container: Container, given: Grant, facts: Facts) -> Observed:
    target = Target(container.pid, container.rootfs, given.root)
    with Root(f"/proc/{container.pid}/root") as root:
        identity = descriptors.identity(os.fstat(root.fd))
        if (roots := target.roots()) and identity not in roots:
            outer = [os.stat(f"/proc/{one}/root") for one in target.outsiders()]
            is_starting = identity in map(descriptors.identity, outer)
            return replace(seen, has_root=False, has_left_root=not is_starting)
        missing = [node for node in given.held() if not running.has_node(root, node)]
        table = mount_table.parse(files.read_text(f"/proc/{container.pid}/mountinfo"))
        if not table:
            return replace(seen, has_root=False)
        seen = _with_driver(replace(seen, missing_nodes=missing), root, table, facts)
    old = {*given.earlier_versions, seen.version} - {"", facts.version} if facts.version else ()
    return replace(seen, with_old_libraries=[*_with_libraries(container, [*old])])


def _with_driver(seen: Observed, root: Root, table: Sequence[Entry], facts: Facts) -> Observed:
    for entry in reversed(table):
        if view := running.view_of(entry):
            version, capabilities = view
            known = facts.files.view(capabilities).files if facts.files else ()
            lacks_files = entry.is_deleted or any(
                not (status := root.status(f"{entry.point}/{file.path}")) or not status.st_size
                for file in known
                if version == facts.version and file.names
            )
            ours = replace(seen, version=version, is_ours=True, capabilities=capabilities)
            return replace(ours, lacks_files=lacks_files)
    versions = (found[1] for entry in table if (found := _NVIDIAS_MOUNT.search(entry.point)))
    return replace(seen, version=next(versions, ""))


def _with_libraries(container: Container, versions: Sequence[str]) -> Iterator[Process]:
    endings = tuple(f".so.{version}" for version in versions)
    for process, thread in _processes(container) if versions else ():
        with suppress(OSError):
            paths = open_devices.mapped_files(thread).values()
            if any(path.removesuffix(" (deleted)").endswith(endings) for path in paths):
                yield process


def users(container: Container, nodes: Sequence[Node]) -> list[Process]:
    """The processes that have one of these devices open or mapped."""
    wanted = {(node.major, node.minor) for node in nodes}
    found = []
    for process, thread in _processes(container) if wanted else ():
        with suppress(FileNotFoundError, ProcessLookupError):
            # The maps only if need be: those of a process that is stuck in the driver can block.
            if any(
                not wanted.isdisjoint(held(thread))
                for held in (open_devices.opened, open_devices.mapped)
            ):
                found.append(process)
    return found


def _processes(container: Container) -> Iterator[tuple[Process, int]]:
    """Each with a thread that shows its files."""
    for pid in container.pids():
        if status := processes.status(pid):
            name = os.fsencode(status.name).decode(errors="replace")
            yield Process(pid, name), processes.live_thread(pid) if status.state == "Z" else pid
