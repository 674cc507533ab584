"""Which devices a container names, and whether it may name them that way."""

from __future__ import annotations

from hook import log
from hook.errors import DeviceError, InputError, quote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence

    from hook.config import Config
    from hook.oci import Spec

VARIABLE = "NVIDIA_VISIBLE_DEVICES"
MOUNT_ROOT = "/var/run/nvidia-container-devices"
MAX_DEVICES = 1024
MAX_IMEX_CHANNEL = 2**20 - 1
# The CDI kinds whose device names are GPU indices and UUIDs.
_CDI_KINDS = tuple(
    f"{vendor}nvidia.com/gpu" for vendor in ("", "runtime.", "management.", "k8s.device-plugin.")
)


def is_legacy_image(env: Mapping[str, str]) -> bool:
    """CUDA images from before NVIDIA_VISIBLE_DEVICES existed, which get every GPU."""
    return bool(env.get("CUDA_VERSION")) and not env.get("NVIDIA_REQUIRE_CUDA")


def split(values: Iterable[str]) -> list[str]:
    items = [item.strip() for value in values for item in value.split(",", MAX_DEVICES)]
    if len(items) > MAX_DEVICES:
        raise InputError(f"the request lists over {MAX_DEVICES} devices; ask for fewer, or all")
    return [item for item in items if item]


def normalise(items: Sequence[str]) -> tuple[str, ...] | None:
    """None for no request, and () for `none`."""
    names = [_without_cdi_kind(item) for item in items]
    if not names or "void" in names:
        return None
    for name in names:
        if name in ("all", "none"):
            return ("all",) if name == "all" else ()
    return tuple(dict.fromkeys(names))


def requested(spec: Spec, env: Mapping[str, str], config: Config) -> tuple[str, ...] | None:
    mounted = [name for name in _mounted(spec, config) if not name.startswith("imex/")]
    if mounted:
        return normalise(split(map(_from_cdi_mount, mounted)))
    variables = [name for name in config.swarm_resource if name in env] or [VARIABLE]
    if variables[0] in env:
        items = split(env[name] for name in variables)
    else:
        items = ["all"] if is_legacy_image(env) else []
    if not items or "void" in items or not _may_use_variable(spec, config, variables[0]):
        return None
    if items == [MOUNT_ROOT]:
        raise DeviceError(
            f"{MOUNT_ROOT}: unknown device; the device plugin passes GPUs as volume mounts, so set "
            "accept-nvidia-visible-devices-as-volume-mounts = true"
        )
    return normalise(items)


def imex_channels(spec: Spec, env: Mapping[str, str], config: Config) -> tuple[int, ...]:
    if config.ignore_imex_channel_requests:
        return ()
    items = [name[len("imex/") :] for name in _mounted(spec, config) if name.startswith("imex/")]
    if not items:
        items = split([env.get("NVIDIA_IMEX_CHANNELS", "")])
        if items and not _may_use_variable(spec, config, "NVIDIA_IMEX_CHANNELS"):
            return ()
    return parse_channels(items)


def parse_channels(items: Sequence[str]) -> tuple[int, ...]:
    if {"all", "none", "void"} & {*items}:
        return ()
    for item in items:
        if not is_number(item) or int(item) > MAX_IMEX_CHANNEL:
            raise InputError(
                f"{quote(item)} is not an IMEX channel; use numbers from 0 to {MAX_IMEX_CHANNEL}"
            )
    return tuple(dict.fromkeys(map(int, items)))


def is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10


def is_mig(name: str) -> bool:
    gpu, colon, instance = name.partition(":")
    return name[:4].upper() == "MIG-" or (bool(colon) and is_number(gpu) and is_number(instance))


def check_mig_management(origin: str, value: str, names: Sequence[str]) -> None:
    if value.lower() != "all":
        raise InputError(f"{origin} is {quote(value)}; the only value that it takes is all")
    if any(map(is_mig, names)):
        raise InputError(f"{origin} cannot go with single MIG devices; ask for whole GPUs")


def _may_use_variable(spec: Spec, config: Config, variable: str) -> bool:
    if config.accept_envvar_unprivileged or spec.is_privileged():
        return True
    log.warning(
        "ignored",
        f"{variable} is ignored, since the container is unprivileged and "
        "accept-nvidia-visible-devices-envvar-when-unprivileged is false",
    )
    return False


def _mounted(spec: Spec, config: Config) -> list[str]:
    if not config.accept_volume_mounts:
        return []
    return [
        destination[len(MOUNT_ROOT) + 1 :]
        for source, destination in spec.mounts()
        if source == "/dev/null" and destination.startswith(f"{MOUNT_ROOT}/")
    ]


def _from_cdi_mount(name: str) -> str:
    if not name.startswith("cdi/"):
        return name
    name = name.removeprefix("cdi/")
    return name if "=" in name else "=".join(name.rsplit("/", 1))


def _without_cdi_kind(item: str) -> str:
    kind, equals, name = item.partition("=")
    return name if equals and name and kind in _CDI_KINDS else item
