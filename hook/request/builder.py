"""From what was asked to a request. Every setting applies here, whichever the way in."""

from __future__ import annotations

from hook.config.settings import CDI_KIND, JETPACK
from hook.errors import DeviceError, InputError, quote
from hook.request import capabilities, devices, requirements
from hook.request.environment import feature_variable
from hook.request.model import CDI, HAS_CDI_HOOK, HOOK, SHIM, Notice, Request, Untouched

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.config import Config
    from hook.request.model import Asked


MAX_SEARCH_DIRECTORIES = 1024
# The kind that always means the host's GPUs, whatever specs there are.
_RUNTIME_KIND = f"runtime.{CDI_KIND}"


def build(asked: Asked, config: Config) -> Request:
    """Raises Untouched for a container that is to start as it is."""
    if asked.exemption:
        raise Untouched(asked.exemption, _beside_cdi(asked))
    if config.fault:
        # The broken file might have accepted any way of asking.
        _devices(asked, config.replace(accept_volume_mounts=True, accept_envvar_unprivileged=True))
        raise config.fault
    mode = _mode(asked, config)
    names, cdi_names = _by_kind(_devices(asked, config), asked, config)
    if cdi_names:
        # As with an engine's CDI devices, the image's variables add no device.
        asked = asked.replace(features=(), mig_management=(), imex_channels=(), mounted=())
    for variable, path in ("PATH", asked.program_path), ("LD_LIBRARY_PATH", asked.library_path):
        if len(path) > MAX_SEARCH_DIRECTORIES:
            raise InputError(
                f"{variable} has over {MAX_SEARCH_DIRECTORIES} directories", "shorten it"
            )
    is_lenient = asked.way in (SHIM, CDI) and mode != "legacy"
    gets_all = is_lenient and not config.enforce_capabilities
    if not gets_all:
        capabilities.check(asked.capabilities, config)
    needed = capabilities.with_implied([*asked.capabilities, *asked.optional_capabilities], config)
    channels, notices = _imex_channels(asked, config)
    notices += _overruled(asked, config, [*names, *cdi_names])
    features = asked.features
    if features and (ignored := _ignored(feature_variable(features[0]), asked, config)):
        features, notices = (), [*notices, ignored]
    given = capabilities.with_implied(["all"], config) if gets_all else needed
    without = {*asked.without, *withheld(config)}
    if is_lenient and config.origins.get("no_cgroups", (config.path,))[0] != config.path:
        without.discard("rules")  # It is from a file of NVIDIA's, whose shim and CDI ignore it.
    return Request(
        asked.way,
        names,
        (*given, *[JETPACK] * (JETPACK in features)),
        needed,
        () if config.disable_require else requirements.requested(asked),
        _mig_management(asked, names),
        channels,
        [one for one in features if one != JETPACK],
        sorted(without),
        _on_unavailable(asked, config),
        asked.program_path,
        asked.library_path,
        asked.given_nodes,
        [*notices, *(Notice("config", warning) for warning in config.warnings)],
        is_lenient,
        asked.way == SHIM and mode != "legacy",
        cdi_names,
        named_manifests=asked.named_manifests[:MAX_SEARCH_DIRECTORIES],
    )


def withheld(config: Config) -> list[str]:
    """What the settings keep from every container, as in `Request.without`."""
    flags, hooks = config.cdi_feature_flags, config.cdi_disabled_hooks
    settings = {
        "cuda-compat": config.disable_cuda_compat
        or config.cuda_compat_mode == "disabled"
        or not (config.cuda_compat_mode or config.allow_cuda_compat)
        or "enable-cuda-compat" in hooks
        or "all" in hooks,
        **dict.fromkeys(
            ("persistenced", "fabricmanager", "mps"), "disable-ipc-discoverer" in flags
        ),
        "new-channels": config.disable_imex_channel_creation,
        "groups": config.no_additional_gids or "no-additional-gids-for-device-nodes" in flags,
        "rules": config.no_cgroups,
        "guard": not config.guard_cgroup,
    }
    return [name for name, is_withheld in settings.items() if is_withheld]


def _beside_cdi(asked: Asked) -> list[Notice]:
    if asked.exemption != HAS_CDI_HOOK or not _has_variable(asked):
        return []
    return [
        Notice("ignored", f"{devices.VARIABLE} is ignored, since the container has CDI devices")
    ]


def _mode(asked: Asked, config: Config) -> str:
    """NVIDIA's `mode`, which has no say where the caller or the engine names the devices."""
    if asked.named is not None:
        return "auto"
    return "legacy" if asked.way == HOOK and config.skip_mode_detection else config.mode


def _by_kind(names: Sequence[str], asked: Asked, config: Config) -> tuple[Sequence[str], list[str]]:
    """The names that mean the host's GPUs, and those that a CDI spec may define."""
    if _mode(asked, config) == "cdi":
        names = [
            one if devices.is_qualified(one) else f"{config.default_kind}={one}" for one in names
        ]
    # Whoever runs a command could as well name the GPU itself.
    own_kinds = (_RUNTIME_KIND, *[CDI_KIND] * (asked.named is not None))
    bare = [
        short if kind in own_kinds else one
        for one in names
        for kind, _, short in [one.partition("=")]
    ]
    cdi_names = [one for one in bare if asked.named is None and devices.is_qualified(one)]
    return devices.normalise([one for one in bare if one not in cdi_names]) or (), cdi_names


def _annotated(asked: Asked, config: Config) -> list[str]:
    mode, prefixes = _mode(asked, config), tuple(config.annotation_prefixes)
    if asked.way != SHIM or mode not in ("auto", "cdi"):
        return []
    keys = sorted(key for key in asked.annotations if key.startswith(prefixes))
    items = devices.split(str(asked.annotations[key]) for key in keys)
    return items if mode == "cdi" or all(map(devices.is_qualified, items)) else []


def _overruled(asked: Asked, config: Config, names: Sequence[str]) -> list[Notice]:
    """As with NVIDIA's shim, another vendor's annotation also takes the variable's place."""
    has_gpu = any("nvidia" in name or not devices.is_qualified(name) for name in names)
    if has_gpu or not _annotated(asked, config) or not _has_variable(asked):
        return []
    message = f"{devices.VARIABLE} is ignored, since an annotation names the CDI devices"
    return [Notice("ignored", f"{message}; name the GPUs there too")]


def _has_variable(asked: Asked) -> bool:
    return asked.variables.get(devices.VARIABLE) not in (None, "", "void")


def _devices(asked: Asked, config: Config) -> tuple[str, ...]:
    if asked.named is not None:
        return devices.normalise(devices.split(asked.named)) or ()
    if annotated := _annotated(asked, config):
        items = annotated
    elif mounted := [name for name in _mounted(asked, config) if not name.startswith("imex/")]:
        items = devices.split(map(devices.from_mount, mounted))
    else:
        items = _by_variable(asked, config)
    if (names := devices.normalise(items)) is None:
        raise Untouched("it asks for no GPU")
    return names


def _by_variable(asked: Asked, config: Config) -> list[str]:
    env = asked.variables
    variables = [name for name in config.swarm_resource if name in env] or [devices.VARIABLE]
    if variables[0] in env:
        items = devices.split(env[name] for name in variables)
    else:
        items = ["all"] if asked.legacy_cuda_version else []
    if devices.normalise(items) is not None and (ignored := _ignored(variables[0], asked, config)):
        raise Untouched(ignored.message, [ignored])
    if items == [devices.MOUNT_ROOT]:
        raise DeviceError(
            f"{devices.MOUNT_ROOT}: unknown device",
            "the device plugin passes GPUs as volume mounts, so set "
            "accept-nvidia-visible-devices-as-volume-mounts = true",
        )
    return items


def _imex_channels(asked: Asked, config: Config) -> tuple[Sequence[int], list[Notice]]:
    if config.ignore_imex_channel_requests:
        return (), []
    items = [name[len("imex/") :] for name in _mounted(asked, config) if name.startswith("imex/")]
    if not items:
        items = devices.split(asked.imex_channels)
        if items and (ignored := _ignored("NVIDIA_IMEX_CHANNELS", asked, config)):
            return (), [ignored]
    return devices.parse_channels(items), []


def _mounted(asked: Asked, config: Config) -> Sequence[str]:
    return asked.mounted if config.accept_volume_mounts else ()


def _ignored(variable: str, asked: Asked, config: Config) -> Notice | None:
    if config.accept_envvar_unprivileged or asked.is_privileged:
        return None
    return Notice(
        "ignored",
        f"{variable} is ignored, since the container is unprivileged and "
        "accept-nvidia-visible-devices-envvar-when-unprivileged is false",
    )


def _mig_management(asked: Asked, names: Sequence[str]) -> tuple[str, ...]:
    for _, origin, value in asked.mig_management:
        if not asked.is_privileged:
            raise InputError(f"{origin} needs CAP_SYS_ADMIN", "add that, or unset the variable")
        if value.lower() != "all":
            raise InputError(f"{origin} is {quote(value)}", "the only value that it takes is all")
        if any(map(devices.is_mig, names)):
            raise InputError(f"{origin} cannot go with single MIG devices", "ask for whole GPUs")
    return tuple(dict.fromkeys(kind for kind, _, _ in asked.mig_management))


def _on_unavailable(asked: Asked, config: Config) -> str:
    choice = asked.on_unavailable or config.on_unavailable
    if choice not in ("fail", "cpu"):
        raise InputError(f"GPUHOOK_ON_UNAVAILABLE is {quote(choice)}", "set it to cpu or fail")
    return choice
