"""Every decision about what a container gets, as plain data. `image` adds the rest."""

from __future__ import annotations

import stat

from hook.driver.inventory import NVML, Gpu
from hook.driver.nodes import Node
from hook.driver.store import View
from hook.errors import DeviceError, UnavailableError
from hook.plan.selection import Selection, select
from hook.record import Record
from hook.request import requirements

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.config import Config
    from hook.driver import Driver
    from hook.driver.nodes import Host
    from hook.request import Request

_CONTROL_MINOR, _MODESET_MINOR = 255, 254
_FEATURE_NODES = {
    "gds": ("/dev/nvidia-fs",),
    "mofed": ("/dev/infiniband/uverbs", "/dev/infiniband/rdma_cm"),
    "gdrcopy": ("/dev/gdrdrv",),
    "nvswitch": ("/dev/nvidia-nvswitch",),
}


class Mount(Record):
    source: str
    target: str
    is_directory: bool = False
    writable: bool = False
    executable: bool = False


class Link(Record):
    path: str
    target: str
    # The host's file, to mount instead where the image has a real file of its own.
    source: str = ""


class Plan(Record):
    version: str
    cuda: str
    capabilities: Sequence[str]
    gpus: Sequence[Gpu]
    # Each is allowed in the cgroup, for reading and writing.
    nodes: Sequence[Node]
    # Links under /dev.
    node_links: Sequence[Link]
    view: View
    mounts: Sequence[Mount]
    # What stays visible under /proc/driver/nvidia, besides copies of its top files.
    procfs: Sequence[str]
    without: Sequence[str]
    warnings: Sequence[str]
    # As in the request.
    program_path: Sequence[str] = ()
    library_path: Sequence[str] = ()


def make_plan(request: Request, driver: Driver, view: View, host: Host, config: Config) -> Plan:
    libraries = driver.libraries
    selection = select(request.devices, driver.inventory, host)
    warnings = [*selection.warnings, *_check_requirements(request, driver, selection.gpus)]
    if "compute" in request.needed and not libraries.source_of("libcuda"):
        raise UnavailableError(
            f"libcuda.so.{libraries.version} is missing under {libraries.root}; install it, or "
            "leave compute out of NVIDIA_DRIVER_CAPABILITIES"
        )
    if driver.inventory.source != NVML:
        warnings.append(f"NVML failed ({driver.inventory.reason}); the GPUs are taken from procfs")

    capability_files = _capability_files(request, selection)
    drm = [
        (gpu, node)
        for gpu in (selection.gpus if "graphics" in request.capabilities else ())
        for node in host.drm_nodes(gpu.bus_id)
    ]
    nodes = [
        *_control_nodes(request, host),
        *(host.node(f"/dev/nvidia{gpu.minor}", "nvidia", gpu.minor or 0) for gpu in selection.gpus),
        *(host.capability_node(name) for name in capability_files),
        *_future_mig_nodes(request, selection, host),
        *(_imex_channel(channel, host, config) for channel in request.imex_channels),
        *(node for _, node in drm),
        *_feature_nodes(request, host, warnings),
    ]
    distinct: dict[str, Node] = {}
    for node in nodes:
        distinct.setdefault(node.path, node)
    return Plan(
        libraries.version,
        libraries.cuda,
        request.capabilities,
        selection.gpus,
        tuple(distinct.values()),
        tuple(_by_path_link(gpu, node) for gpu, node in drm),
        view,
        tuple(_mounts(request, host)),
        _procfs(request, selection, capability_files),
        request.without,
        tuple(warnings),
        request.program_path,
        request.library_path,
    )


def _check_requirements(request: Request, driver: Driver, gpus: Sequence[Gpu]) -> list[str]:
    common = {"cuda": driver.libraries.cuda, "driver": driver.libraries.version}
    each_gpu = [{**common, "arch": gpu.architecture, "brand": gpu.brand} for gpu in gpus]
    return requirements.enforce(request.requirements, each_gpu or [common])


def _control_nodes(request: Request, host: Host) -> list[Node]:
    nodes = [host.node("/dev/nvidiactl", "nvidia", _CONTROL_MINOR)]
    if "compute" in request.capabilities and host.has_driver("nvidia-uvm"):
        nodes.append(host.node("/dev/nvidia-uvm", "nvidia-uvm", 0, 0o666))
        nodes.append(host.node("/dev/nvidia-uvm-tools", "nvidia-uvm", 1, 0o666))
    if "display" in request.capabilities:
        modeset = host.node("/dev/nvidia-modeset", "nvidia", _MODESET_MINOR)
        # Every container of the shim has the node. Only one that draws is worth a modprobe.
        if "graphics" in request.needed and host.can_load("nvidia_modeset"):
            modeset = modeset.replace(module="nvidia-modeset")
        nodes.append(modeset)
    return nodes


def _capability_files(request: Request, selection: Selection) -> list[str]:
    names = [f"mig/{kind}" for kind in request.mig_management]
    for minor, gi, ci in selection.migs:
        names += [f"gpu{minor}/mig/gi{gi}/access", f"gpu{minor}/mig/gi{gi}/ci{ci}/access"]
    return list(dict.fromkeys(names))


def _future_mig_nodes(request: Request, selection: Selection, host: Host) -> list[Node]:
    """Whoever manages a GPU's instances needs the nodes of those that are made later."""
    if not request.mig_management:
        return []
    return host.possible_mig_nodes(
        [gpu.minor for gpu in selection.gpus if gpu.mig_mode is not None]
    )


def _procfs(request: Request, selection: Selection, capability_files: list[str]) -> tuple[str, ...]:
    if request.mig_management:
        # Whole trees, in which instances come and go.
        trees = [f"gpu{gpu.minor}" for gpu in selection.gpus if gpu.mig_mode is not None]
        capability_files = [*(f"mig/{kind}" for kind in request.mig_management), *trees]
    return (
        *(f"gpus/{gpu.bus_id}" for gpu in selection.gpus),
        *(f"capabilities/{name}" for name in capability_files),
    )


def _imex_channel(channel: int, host: Host, config: Config) -> Node:
    driver = "nvidia-caps-imex-channels"
    node = host.node(f"/dev/{driver}/channel{channel}", driver, channel, 0o666)
    if not node.source and config.disable_imex_channel_creation:
        raise DeviceError(f"{node.path} does not exist; create it, or allow channel creation")
    return node


def _feature_nodes(request: Request, host: Host, warnings: list[str]) -> list[Node]:
    nodes = []
    for feature in request.features:
        found = [node for prefix in _FEATURE_NODES[feature] for node in host.nodes_named(prefix)]
        if not found:
            missing = _FEATURE_NODES[feature][0]
            warnings.append(f"NVIDIA_{feature.upper()} is enabled, but the host has no {missing}*")
        nodes += found
    return nodes


def _by_path_link(gpu: Gpu, node: Node) -> Link:
    name = node.path.rpartition("/")[2]
    kind = "card" if name.startswith("card") else "render"
    return Link(f"/dev/dri/by-path/pci-{gpu.bus_id}-{kind}", f"../{name}")


def _mounts(request: Request, host: Host) -> list[Mount]:
    wanted = []
    if "utility" in request.capabilities:
        daemons = [one for one in ("persistenced", "fabricmanager") if one not in request.without]
        wanted += [(f"/var/run/nvidia-{daemon}/socket", stat.S_IFSOCK) for daemon in daemons]
    if "compute" in request.capabilities:
        wanted.append(("/tmp/nvidia-mps", stat.S_IFDIR))
    if "gds" in request.features:
        wanted += [("/run/udev", stat.S_IFDIR), ("/etc/cufile.json", stat.S_IFREG)]
    mounts = []
    for path, kind in wanted:
        # A driver root may have /run and no /var/run.
        if source := host.find(path, kind) or host.find(path.removeprefix("/var"), kind):
            mounts.append(Mount(source, path, kind == stat.S_IFDIR, path == "/tmp/nvidia-mps"))
    return mounts
