"""What running containers are judged by: the driver as it is now. No GPU is opened or woken."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from hook import files
from hook.config import Config
from hook.driver import kernel, platforms, ready_driver
from hook.driver.facts import FEATURE_NODES
from hook.driver.gpus import cache
from hook.driver.gpus.inventory import Gpu, Inventory, Need
from hook.driver.nodes import Node
from hook.driver.platforms import discrete
from hook.driver.store import manifest
from hook.driver.store.manifest import DriverFiles
from hook.errors import GpuhookError

_GPU_MAJOR = 195
_FIRST_CONTROL_MINOR = 254
# The drivers that get a new major at each load, by the beginning of their nodes' paths.
_DRIVERS = {
    "/dev/nvidia-uvm": "nvidia-uvm",
    "/dev/nvidia-caps/": "nvidia-caps",
    "/dev/nvidia-caps-imex-channels/": "nvidia-caps-imex-channels",
    FEATURE_NODES["nvswitch"][0]: "nvidia-nvswitch",
    FEATURE_NODES["gds"][0]: "nvidia-fs",
    FEATURE_NODES["gdrcopy"][0]: "gdrdrv",
}


@dataclass(frozen=True)
class Facts:
    # Of the loaded module, or "".
    version: str = ""
    majors: Mapping[str, int] = field(default_factory=dict)
    # None until someone has asked since the module was loaded.
    inventory: Inventory | None = None
    # Whether the GPUs are still partitioned as the inventory says.
    knows_migs: bool = False
    files: DriverFiles | None = None
    # What each node of nvidia-caps guards, by its minor, as in gpu0/gi1/ci0/access.
    guarded: Mapping[int, str] = field(default_factory=dict)
    # The PCI address of the GPU that each DRM node belongs to, by its path.
    drm: Mapping[str, str] = field(default_factory=dict)
    # Whether each GPU has one node, with its minor in the name.
    has_numbered_nodes: bool = True

    def guarded_by(self, node: Node) -> str:
        return self.guarded.get(node.minor, "") if driver_of(node) == "nvidia-caps" else ""


def driver_of(node: Node) -> str:
    """Its name in /proc/devices, or "" for a node whose major never changes."""
    return next((name for start, name in _DRIVERS.items() if node.path.startswith(start)), "")


def is_gpu(node: Node) -> bool:
    return node.major == _GPU_MAJOR and node.minor < _FIRST_CONTROL_MINOR


def passive(config: Config) -> Config:
    """Loading the module would undo the work of whoever has just unloaded it."""
    return config.replace(load_kmods=False, wait_seconds=0)


def renew(config: Config, read_only: bool) -> Inventory | None:
    """Ask NVML, which alone knows of some faults. While a GPU sleeps, the last answer stands."""
    need = Need(is_fresh=True, may_wake=False)
    with suppress(GpuhookError):
        return ready_driver(passive(config), (), need, read_only).inventory
    return None


def require(config: Config, read_only: bool = False, may_wake: bool = True) -> Inventory:
    """For a change, which cannot do without the driver."""
    need = Need(may_wake=may_wake)
    return ready_driver(config.replace(wait_seconds=0), (), need, read_only).inventory


def gather(config: Config, inventory: Inventory | None = None) -> Facts:
    """Without `inventory`, NVML's last answer is used."""
    platform = platforms.current(config)
    version = platform.version(config)
    if not version:
        return Facts(majors=kernel.majors())
    inventory = inventory or cache.read(migs=False)
    rows = map(str.split, files.read_text(f"{kernel.PROC}-caps/mig-minors").split("\n"))
    return Facts(
        version,
        kernel.majors(),
        inventory and inventory.replace(gpus=[*map(_with_bus_fault, inventory.gpus)]),
        bool(inventory and [*inventory.partitions] == kernel.mig_identity()),
        manifest.read_current(config, version),
        {int(row[1]): row[0] for row in rows if len(row) == 2 and row[1].isdecimal()},
        {
            f"/dev/dri/{name}": bus_id
            for bus_id in kernel.bus_ids()
            for name in files.list_directory(f"{kernel.PCI_DEVICES}/{bus_id}/drm")
        },
        platform is discrete,
    )


def _with_bus_fault(gpu: Gpu) -> Gpu:
    if gpu.fault or not kernel.is_off_the_bus(gpu.bus_id):
        return gpu
    return gpu.replace(fault="is lost (it has fallen off the bus)", is_lost=True)
