"""What the driver hands to the plan. It is data, so a test can make any host out of it."""

from __future__ import annotations

from hook.config.settings import COMPAT_DIR
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from hook.driver.gpus.inventory import Gpu, Inventory
    from hook.driver.nodes import Node
    from hook.driver.store.manifest import DriverFiles

# The beginnings of the paths of each optional feature's nodes.
FEATURE_NODES = {
    "gds": ("/dev/nvidia-fs",),
    "mofed": ("/dev/infiniband/uverbs", "/dev/infiniband/rdma_cm"),
    "gdrcopy": ("/dev/gdrdrv",),
    "nvswitch": ("/dev/nvidia-nvswitch",),
}


class Share(Record):
    """A socket, file or directory of the host's."""

    name: str
    # A capability or a feature. With "", every container gets it.
    goes_with: str
    path: str
    is_directory: bool = False
    writable: bool = False
    # Where the host really has it.
    source: str = ""
    executable: bool = False


class GpuNodes(Record):
    node: Node
    is_off_the_bus: bool = False
    drm: Sequence[Node] = ()
    # By GPU instance and compute instance, the node of each of the two.
    migs: Mapping[tuple[int, int], Sequence[Node]] = {}
    # Those of every instance that it could ever have.
    spare: Sequence[Node] = ()
    # Those that it needs beside `node`, whatever the capabilities.
    others: Sequence[Node] = ()
    # One that CUDA needs on this GPU alone.
    lacking_module: str = ""


class Devices(Record):
    """It may hold more than a container asks for. The plan chooses."""

    # By the capability that needs them. Those under "" go to every container.
    control: Mapping[str, Sequence[Node]] = {}
    # By `Gpu.key`.
    gpus: Mapping[str, GpuNodes] = {}
    # By "config" and "monitor".
    mig_management: Mapping[str, Node] = {}
    imex_channels: Mapping[int, Node] = {}
    features: Mapping[str, Sequence[Node]] = {}
    shares: Sequence[Share] = ()
    # Whether the libraries learn from procfs, and from an EGL profile, which GPUs are theirs.
    has_masks: bool = True
    # Whether conditions on the driver's version and on a GPU's brand mean anything.
    has_branches: bool = True
    # Where an image keeps a newer libcuda that is made for these GPUs, or "".
    compat_dir: str = COMPAT_DIR


class Wanted(Record):
    """A start pays for every look, so a platform need look up no more than this."""

    gpus: Sequence[Gpu]
    # Capabilities and features.
    uses: Sequence[str] = ()
    migs: bool = False
    mig_management: Sequence[str] = ()
    imex_channels: Sequence[int] = ()


class Driver(Record):
    files: DriverFiles
    inventory: Inventory
    devices: Devices = Devices()
