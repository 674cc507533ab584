"""A plan: every decision about what one container gets, as plain data."""

from __future__ import annotations

from hook.config.settings import COMPAT_DIR
from hook.driver.gpus.inventory import Gpu, gpu_from
from hook.driver.nodes import Node
from hook.driver.store.manifest import DriverFile, View
from hook.paths import SYSTEM_RUN_DIR
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from hook.image.ldcache import Entry
    from hook.request.model import Notice

# The parts of the work: all that the container sees, and the rules that let it open its nodes.
FILES, ACCESS = "files", "access"
# All that is left of ACCESS where the runtime has told systemd the rules, on cgroup v1.
GUARD = "guard"
# The links in /dev/char by which systemd finds the nodes of a spec's rules.
CHAR_LINKS = "char-links"
# What becomes of /proc/driver/nvidia: it shows only the container's GPUs, or only its `params` file
# is covered, or it stays as it is.
OWN_GPUS, PARAMS, NO_PROCFS = "own-gpus", "params", "none"


class Host(Record):
    """What a plan must know of the host and the runtime, apart from the driver."""

    is_rootless: bool = False
    run_dir: str = SYSTEM_RUN_DIR
    # The rest matters only to the shim.
    has_launcher: bool = True
    has_cgroup_v1: bool = False
    uses_systemd: bool = False
    uses_crun: bool = False


class Mount(Record):
    source: str
    target: str
    is_directory: bool = False
    writable: bool = False
    executable: bool = False
    # What the source must hold, where it is a file of our own making.
    text: str = ""


class Link(Record):
    path: str
    # "" where nothing may be found.
    target: str
    # The host's file, to mount instead where the image has something of its own.
    source: str = ""


class TextFile(Record):
    path: str
    text: str
    mode: int = 0o644


class RootEdits(Record):
    """The part of a plan that depends on the image."""

    # The driver directory first. Without a store, then each file on its place in it.
    mounts: Sequence[Mount]
    links: Sequence[Link]
    files: Sequence[TextFile]
    # For ld.so.cache.
    libraries: Sequence[Entry]
    notices: Sequence[Notice]
    # The image's own, for ld.so.cache where that has no entry of the name.
    unlisted: Sequence[Entry] = ()
    # Files to make where there is none, beneath our mounts.
    placeholders: Sequence[TextFile] = ()
    # Links of an earlier start that must go.
    removals: Sequence[str] = ()
    # The directories that the loader searches with no cache, and those whose entries go from it.
    default_directories: Sequence[str] = ()
    stale_directories: Sequence[str] = ()
    # The directories in which a volume would change these edits.
    listed: Sequence[str] = ()
    # The image's own libraries that stand in for the driver's. No volume may hide them.
    borrowed: Sequence[str] = ()


class Plan(Record):
    way: str
    version: str
    cuda: str
    capabilities: Sequence[str]
    gpus: Sequence[Gpu]
    # Each is allowed in the cgroup, for reading and writing.
    nodes: Sequence[Node]
    # Links under /dev.
    node_links: Sequence[Link]
    # To add to the container's user.
    groups: Sequence[int]
    view: View
    mounts: Sequence[Mount]
    procfs_mode: str
    # What `OWN_GPUS` leaves visible, besides copies of the top files.
    procfs: Sequence[str]
    # What is done through the spec, and what on the created container, by a hook or a command.
    spec_steps: Sequence[str]
    live_steps: Sequence[str]
    # As in the request.
    without: Sequence[str]
    program_path: Sequence[str]
    library_path: Sequence[str]
    notices: Sequence[Notice] = ()
    # None until the root has been looked at. A live step looks from inside, with its volumes on.
    root: RootEdits | None = None
    # Where the spec has mounts.
    volumes: Sequence[str] = ()
    # The files that the container's variables tell Vulkan and EGL to read.
    named_manifests: Sequence[str] = ()
    # Where the image may have a newer libcuda, or "".
    compat_dir: str = COMPAT_DIR


def plan_from(fields: Any) -> Plan:
    """The plan that the shim left for its hook, from its JSON."""
    view = fields["view"]
    records = {
        "gpus": [*map(gpu_from, fields["gpus"])],
        "nodes": [Node(**node) for node in fields["nodes"]],
        "node_links": [Link(**link) for link in fields["node_links"]],
        "view": View(**{**view, "files": [DriverFile(**file) for file in view["files"]]}),
        "mounts": [Mount(**mount) for mount in fields["mounts"]],
    }
    return Plan(**{**fields, **records})
