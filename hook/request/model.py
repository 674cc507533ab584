"""What a container asks for, as it was said and as the settings make it."""

from __future__ import annotations

from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from hook.config.cdi_specs import Edits

    # A node's major and minor. One that came as a mount has none.
    Numbers = tuple[object, object] | None
    GivenNodes = Mapping[str, Numbers]

# The ways in. FLAGS is a command line, such as `nvidia-container-cli configure`.
HOOK, SHIM, CDI, FLAGS = "hook", "shim", "cdi", "flags"
HAS_CDI_HOOK = "the hook of its CDI devices serves it"


class Notice(Record):
    """A warning. `kind` is that of its event."""

    kind: str
    message: str


class Untouched(Exception):
    """The container starts as it is, with no GPU."""

    def __init__(self, reason: str, notices: Sequence[Notice] = ()) -> None:
        super().__init__(reason)
        self.reason = reason
        self.notices = notices


class Asked(Record):
    """What a reader found. Nothing is checked yet, and no setting has had its say."""

    way: str
    # Why another way in, or none, is to serve this container.
    exemption: str = ""
    # The devices that the caller or the engine named. The container cannot add to them.
    named: Sequence[str] | None = None
    # Or else it asks for itself, by annotations, volume mounts or variables.
    annotations: Mapping[str, object] = {}
    variables: Mapping[str, str] = {}
    mounted: Sequence[str] = ()
    is_privileged: bool = False
    # Of an image from before NVIDIA_VISIBLE_DEVICES, which gets every GPU.
    legacy_cuda_version: str = ""
    capabilities: Sequence[str] = ()
    # These are left out where they are not supported, and the others are refused.
    optional_capabilities: Sequence[str] = ()
    # Pairs of where a condition came from, and the condition. None turns the check off.
    requirements: Sequence[tuple[str, str]] | None = ()
    # "config" or "monitor", where that came from, and the value.
    mig_management: Sequence[tuple[str, str, str]] = ()
    imex_channels: Sequence[str] = ()
    on_unavailable: str = ""
    # The rest is as in `Request`.
    features: Sequence[str] = ()
    without: Sequence[str] = ()
    program_path: Sequence[str] = ()
    library_path: Sequence[str] = ()
    given_nodes: Mapping[str, Numbers] = {}
    named_manifests: Sequence[str] = ()


class CdiDevice(Record):
    """A device of a spec on disk, which the shim adds as an engine would."""

    name: str
    spec: str
    # Those that come with any device of that spec, and its own.
    common: Edits
    edits: Edits


class Request(Record):
    way: str
    # ("all",), or names of GPUs and MIG devices. With none, the container gets only the driver.
    devices: Sequence[str]
    capabilities: Sequence[str]
    # Those of `capabilities` that the container named, and so cannot do without.
    needed: Sequence[str]
    requirements: Sequence[tuple[str, str]]
    # "config", "monitor", or both.
    mig_management: Sequence[str]
    imex_channels: Sequence[int]
    features: Sequence[str]
    # Any of "persistenced", "fabricmanager", "mps", "firmware", "nodes", "new-channels",
    # "cuda-compat", "groups", "rules" and "guard".
    without: Sequence[str]
    on_unavailable: str
    # The directories of its PATH and LD_LIBRARY_PATH, where a file could hide the driver's.
    program_path: Sequence[str]
    library_path: Sequence[str]
    # The nodes that an engine took from our CDI spec.
    given_nodes: GivenNodes
    notices: Sequence[Notice]
    # Whether a requirement that is malformed is only a warning.
    is_lenient: bool = False
    # Whether the container is the shim's to edit in any way that a CDI spec says.
    takes_cdi_edits: bool = False
    # Qualified names. `cdi_names.resolve` moves each to `devices` or to `cdi_devices`.
    cdi_names: Sequence[str] = ()
    cdi_devices: Sequence[CdiDevice] = ()
    # The files that the container's variables tell Vulkan and EGL to read.
    named_manifests: Sequence[str] = ()

    def needs_driver(self) -> bool:
        return bool(self.devices) or not self.cdi_devices
