"""Which device nodes a container gets, and the groups that its user needs to open them."""

from __future__ import annotations

from hook.driver.facts import FEATURE_NODES
from hook.errors import DeviceError, UnavailableError
from hook.plan.model import Link
from hook.plan.selection import out_of_date
from hook.request.model import CDI, SHIM, Notice

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from hook.driver.facts import Devices
    from hook.driver.gpus.inventory import Gpu
    from hook.driver.nodes import Node
    from hook.oci import Spec
    from hook.plan.selection import Selection
    from hook.request.model import GivenNodes, Request

_DISPENSABLE = ("/dev/nvidia-modeset", "/dev/nvidia-uvm-tools")


def choose(request: Request, devices: Devices, selection: Selection) -> list[Node]:
    distinct: dict[str, Node] = {}
    for node in _nodes(request, devices, selection):
        distinct.setdefault(node.path, node)
    if request.way == CDI:
        _check_given(
            distinct,
            {devices.gpus[gpu.key()].node.path for gpu in selection.gpus},
            request.given_nodes,
        )
    return list(distinct.values())


def without_making(nodes: Sequence[Node]) -> list[Node]:
    """A host that has never needed one of these does without it, where it cannot be made."""
    return [
        node.replace(is_spare=True) if not node.source and node.path in _DISPENSABLE else node
        for node in nodes
    ]


def _nodes(request: Request, devices: Devices, selection: Selection) -> Iterator[Node]:
    for capability in ("", *request.capabilities):
        for node in devices.control.get(capability, ()):
            # Every container of the shim has the node. Only one that draws is worth a modprobe.
            yield node if "graphics" in request.needed else node.replace(module="")
    for gpu in selection.gpus:
        yield from (devices.gpus[gpu.key()].node, *devices.gpus[gpu.key()].others)
    for kind in request.mig_management:
        if kind not in devices.mig_management:
            raise UnavailableError(
                f"/proc/driver/nvidia/capabilities/mig/{kind} is missing",
                "check that the GPUs have MIG",
            )
        yield devices.mig_management[kind]
    for gpu, gi, ci in selection.migs:
        yield from devices.gpus[gpu.key()].migs[gi, ci]
    for gpu in selection.gpus:
        # Whoever manages a GPU's instances needs the nodes of those that are made later.
        if request.mig_management and gpu.mig_mode is not None:
            yield from devices.gpus[gpu.key()].spare
    for channel in request.imex_channels:
        if channel not in devices.imex_channels:
            raise DeviceError("this host has no IMEX channels", "ask for none")
        node = devices.imex_channels[channel]
        if not node.source and "new-channels" in request.without:
            raise DeviceError(f"{node.path} does not exist", "create it, or allow channel creation")
        yield node
    for gpu in _drawing(request, selection):
        yield from devices.gpus[gpu.key()].drm
    for feature in request.features:
        yield from devices.features.get(feature, ())


def _drawing(request: Request, selection: Selection) -> Iterator[Gpu]:
    """The GPUs whose DRM nodes go in. Those are the whole GPU's, so few MIG devices get them."""
    for gpu in selection.gpus if "graphics" in request.capabilities else ():
        own = [(gi, ci) for parent, gi, ci in selection.migs if parent.bus_id == gpu.bus_id]
        profiles = [
            mig.profile for mig in gpu.migs if (mig.gpu_instance, mig.compute_instance) in own
        ]
        if not own or any(profile.endswith("+gfx") for profile in profiles):
            yield gpu


def _check_given(nodes: dict[str, Node], of_gpus: set[str], given: GivenNodes) -> None:
    """Through CDI a container gets no GPU or MIG device that the engine did not give it."""
    for path, node in nodes.items():
        number = path.rpartition("/")[2].removeprefix("nvidia").removeprefix("-cap")
        if not number.isdigit() and path not in of_gpus:
            continue
        if path not in given:
            raise out_of_date(f"the device that was asked for is now {path}")
        # An engine can put any node at any path, as with --device /dev/nvidia3:/dev/nvidia0.
        if given[path] not in (None, (node.major, node.minor)):
            raise DeviceError(
                f"the container's {path} is not the host's",
                "give each device its own name, or run `gpuhook refresh`",
            )


def by_path_links(request: Request, devices: Devices, selection: Selection) -> list[Link]:
    links = []
    for gpu in _drawing(request, selection):
        for name in (node.path.rpartition("/")[2] for node in devices.gpus[gpu.key()].drm):
            kind = "card" if name.startswith("card") else "render"
            links.append(Link(f"/dev/dri/by-path/pci-{gpu.bus_id}-{kind}", f"../{name}"))
    return links


def missing_features(request: Request, devices: Devices) -> list[Notice]:
    return [
        Notice(
            "start",
            f"NVIDIA_{one.upper()} is enabled, but the host has no {FEATURE_NODES[one][0]}*",
        )
        for one in request.features
        if not devices.features.get(one)
    ]


def groups_for(
    nodes: Sequence[Node], request: Request, spec: Spec | None
) -> tuple[list[int], list[Notice]]:
    """The groups to add, and a warning for each that is needed and cannot be added."""
    if spec is None:
        return [], []
    uid = spec.get("process.user.uid", int)
    own = {spec.get("process.user.gid", int), *spec.items("process.user.additionalGids", int)}
    needed = {
        node.gid: node
        for node in nodes
        if uid not in (0, node.uid) and node.gid not in own and node.mode >> 3 & 0o6 & ~node.mode
    }
    # Only the shim runs before the user is set.
    may_add = (
        request.way == SHIM and "groups" not in request.without and not spec.has_namespace("user")
    )
    # Never group 0, which would open far more than a GPU.
    added = [gid for gid in needed if gid and may_add]
    # An engine hands a CDI device's node to the user, unless the host's node is mounted.
    devices = () if spec.has_namespace("user") else spec.items("linux.devices", dict)
    owned = [device.get("path") for device in devices if device.get("uid") == uid]
    return added, [
        Notice(
            "start",
            f"the container's {'other users' if node.path in owned else 'user'} cannot open "
            f"{node.path} (mode {node.mode:04o}, group {gid}); add that group, as with "
            f"--group-add {gid}",
        )
        for gid, node in needed.items()
        if gid not in added
    ]
