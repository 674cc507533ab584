"""The settings that gpuhook acts on, with their defaults. `schema` says where each comes from."""

from __future__ import annotations

from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from hook.errors import ConfigError

CAPABILITIES = ("compute", "compat32", "graphics", "utility", "video", "display", "ngx")
# No image can name it. It stands for Jetson's further lists, which have a variable of their own.
JETPACK = "jetpack"
COMPAT_DIR = "/usr/local/cuda/compat"
CDI_KIND = "nvidia.com/gpu"
CDI_DIRECTORIES = ("/etc/cdi", "/var/run/cdi")


class Config(Record):
    path: str = ""
    warnings: Sequence[str] = ()
    # By setting, the file and the line that it came from. The others have their defaults.
    origins: Mapping[str, tuple[str, int]] = {}
    # Why the file cannot be used. The settings are then the last good ones.
    fault: ConfigError | None = None

    disable_require: bool = False
    swarm_resource: Sequence[str] = ()
    accept_envvar_unprivileged: bool = True
    accept_volume_mounts: bool = False
    supported_capabilities: Sequence[str] = CAPABILITIES

    root: str = ""
    ldcache: str = "/etc/ld.so.cache"
    load_kmods: bool = True
    no_cgroups: bool = False
    user: str = ""
    hook_log: str = ""

    runtimes: Sequence[str] = ("runc", "crun")
    runtime_log: str = ""
    mode: str = "auto"
    default_kind: str = CDI_KIND
    spec_dirs: Sequence[str] = CDI_DIRECTORIES
    annotation_prefixes: Sequence[str] = ("cdi.k8s.io/",)
    cdi_feature_flags: Sequence[str] = ()
    cdi_disabled_hooks: Sequence[str] = ()
    cuda_compat_mode: str = "ldconfig"
    skip_mode_detection: bool = False
    csv_directory: str = ""
    csv_compat_dir: str = ""

    allow_cuda_compat: bool = False
    disable_cuda_compat: bool = False
    disable_imex_channel_creation: bool = False
    ignore_imex_channel_requests: bool = False
    no_additional_gids: bool = False

    store: str = "/var/lib/gpuhook/store"
    dev_root: str = ""
    enforce_capabilities: bool = False
    guard_cgroup: bool = True
    on_unavailable: str = "fail"
    wait_seconds: float = 60
    nvml_attempts: int = 5
    nvml_deadline_seconds: float = 10
    nvml_give_up_seconds: float = 120
