"""How much of a plan the shim can put in the spec. The rest is left to a hook."""

from __future__ import annotations

from hook import oci
from hook.plan.model import ACCESS, CHAR_LINKS, FILES, GUARD, NO_PROCFS, PARAMS, Mount
from hook.plan.root import DRIVER_DIR, written_paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.image.sites import Sites
    from hook.oci import Spec
    from hook.plan.model import Host, Plan, RootEdits

_KERNEL_PLACES = ("/proc/", "/dev/", "/sys/")


def with_access_in_spec(plan: Plan, host: Host, spec: Spec) -> Plan:
    rules = spec.items("linux.resources.devices", dict)
    # With no rule crun filters nothing, and a first one would turn filtering on.
    if ACCESS not in plan.live_steps or not rules:
        return plan
    if oci.allows_everything(rules):
        return plan.replace(live_steps=(FILES,))
    if not host.uses_systemd:
        return plan.replace(spec_steps=(ACCESS,), live_steps=(FILES,))
    # On v2, crun has systemd attach its filter, and systemd lifts that during each reload.
    needs_hook = "guard" not in plan.without if host.has_cgroup_v1 else host.uses_crun
    left = [ACCESS if host.uses_crun else GUARD] * needs_hook
    return plan.replace(spec_steps=(ACCESS, CHAR_LINKS), live_steps=(FILES, *left))


def may_edit_root(plan: Plan, host: Host) -> bool:
    """Only the launcher is a cheap hook for /proc. And a runtime opens a mount's source by name,
    which as root will not do for a directory in /tmp: its owner could swap it for a link."""
    is_open_to_swaps = not host.is_rootless and any(
        mount.writable and mount.is_directory for mount in plan.mounts
    )
    # A spec cannot hold the links of a directory that the host does not have.
    return host.has_launcher and not is_open_to_swaps and bool(plan.view.directory)


def places_of(plan: Plan, edits: RootEdits) -> tuple[list[str], list[str]]:
    """What `with_files_in_spec` needs `Sites` for: what must stay visible, and the mount points."""
    volumes = [place for place in plan.volumes if not f"{place}/".startswith(_KERNEL_PLACES)]
    ours = [mount.target for mount in _beside_driver(plan, edits)]
    visible = [DRIVER_DIR, *written_paths(edits), *edits.borrowed]
    return visible, [*volumes, *ours]


def with_files_in_spec(plan: Plan, edits: RootEdits, spec: Spec, sites: Sites) -> Plan:
    """The plan as it is where only a hook can see or change what the container gets."""
    # Where the spec's mounts will lie, and whether each is a tmpfs of the container's own.
    covered: dict[str, bool] = {}
    for entry, (_, place) in zip(spec.items("mounts", dict), spec.mounts(), strict=True):
        for path in (place, sites.real.get(place, place)):
            covered[f"{path}/"] = entry.get("type") == "tmpfs"
    hidden = tuple(covered)
    if sites.is_read_only or any(f"{path}/".startswith(hidden) for path in sites.visible):
        return plan
    listed = tuple(f"{directory}/" for directory in edits.listed)
    if any(
        place.startswith(listed) or any(one.startswith(place) for one in listed) for place in hidden
    ):
        return plan
    if _may_lead_elsewhere(edits, sites, hidden):
        return plan
    volumes = tuple(place for place, is_own in covered.items() if not is_own)
    left_out = set()
    for mount in _beside_driver(plan, edits):
        if f"{sites.real[mount.target]}/".startswith(volumes):
            # The runtime would make the mount point there, and the mount might show on the host.
            left_out.add(mount.target)
        elif sites.is_directory.get(mount.target, mount.is_directory) != mount.is_directory:
            return plan  # The runtime would fail.
    own_proc = any(
        mount.get("destination") == "/proc" and mount.get("type") == "proc"
        for mount in spec.items("mounts", dict)
    )
    return plan.replace(
        root=edits.replace(mounts=[one for one in edits.mounts if one.target not in left_out]),
        node_links=[one for one in plan.node_links if one.path.rpartition("/")[0] not in left_out],
        procfs_mode=PARAMS if own_proc and plan.procfs_mode != NO_PROCFS else NO_PROCFS,
        procfs=(),
        spec_steps=(FILES, *plan.spec_steps),
        live_steps=[step for step in plan.live_steps if step != FILES],
    )


def _may_lead_elsewhere(edits: RootEdits, sites: Sites, hidden: tuple[str, ...]) -> bool:
    """The runtime follows a mount point's links later, after our writes and the other mounts."""
    ours = tuple(f"{path}/" for path in sites.visible if path not in edits.borrowed)
    covers = {mount.target for mount in edits.mounts}
    for path, trail in sites.trails.items():
        real = f"{sites.real[path]}/"
        passed = [f"{place}/" for place in trail]
        if any(place.startswith(ours) for place in passed) or path in covers & {*sites.links}:
            return True
        detours = [place for place in passed if not real.startswith(place)]
        if path in covers and any(place.startswith(hidden) for place in detours):
            return True
    return False


def _beside_driver(plan: Plan, edits: RootEdits) -> Sequence[Mount]:
    """A spec cannot hold links, so those under /dev come as a mount of their one directory."""
    links = [Mount("", link.path.rpartition("/")[0], True) for link in plan.node_links[:1]]
    return [one for one in (*edits.mounts, *links) if not one.target.startswith(DRIVER_DIR)]
