"""What a container asks for. Nothing here looks at the host."""

from __future__ import annotations

from hook.errors import InputError, quote
from hook.record import Record
from hook.request import capabilities, devices, requirements

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from hook.config import Config
    from hook.oci import Spec

FEATURES = ("gds", "mofed", "gdrcopy", "nvswitch")
MAX_SEARCH_DIRECTORIES = 32


class Request(Record):
    # ("all",), or names of GPUs and MIG devices. With none, the container gets only the driver.
    devices: Sequence[str]
    capabilities: Sequence[str]
    # Those of `capabilities` that the container named, and so cannot do without.
    needed: Sequence[str]
    # Pairs of where a condition came from, and the condition.
    requirements: Sequence[tuple[str, str]] = ()
    # "config", "monitor", or both.
    mig_management: Sequence[str] = ()
    imex_channels: Sequence[int] = ()
    features: Sequence[str] = ()
    # Any of "persistenced", "fabricmanager", "firmware", "nodes", "cuda-compat".
    without: Sequence[str] = ()
    on_unavailable: str = "fail"
    # The directories of its PATH and LD_LIBRARY_PATH, where a file could hide the driver's.
    program_path: Sequence[str] = ()
    library_path: Sequence[str] = ()


def from_spec(spec: Spec, config: Config, every_capability: bool = False) -> Request | None:
    """None when the container is to be left untouched."""
    env = spec.environment()
    names = devices.requested(spec, env, config)
    if names is None or is_driver_installer(spec):
        return None
    if every_capability and not config.enforce_capabilities:
        given = capabilities.with_implied(config.supported_capabilities, config)
        needed = capabilities.requested(env, config, lenient=True)
    else:
        given = needed = capabilities.requested(env, config)
    no_compat = config.disable_cuda_compat or config.cuda_compat_mode == "disabled"
    return Request(
        names,
        given,
        needed,
        () if config.disable_require else requirements.requested(env),
        _mig_management(spec, env, names),
        devices.imex_channels(spec, env, config),
        tuple(name for name in FEATURES if env.get(f"NVIDIA_{name.upper()}") == "enabled"),
        ("cuda-compat",) if no_compat else (),
        _on_unavailable(env, config),
        _directories(env.get("PATH", "")),
        _directories(env.get("LD_LIBRARY_PATH", "").replace(";", ":")),
    )


def _directories(value: str) -> tuple[str, ...]:
    listed = value.split(":", MAX_SEARCH_DIRECTORIES)[:MAX_SEARCH_DIRECTORIES]
    usable = (one for one in listed if one[:1] == "/" and len(one) < 4096 and one.isprintable())
    return tuple(dict.fromkeys(one.rstrip("/") for one in usable))


def is_driver_installer(spec: Spec) -> bool:
    """The driver's own container must start before there is a driver, whatever it asks for."""
    if not spec.is_privileged():
        return False
    shared = any(source in ("/run/nvidia", "/var/run/nvidia") for source, _ in spec.mounts())
    command = " ".join(spec.items("process.args", str))
    words = [word.strip("\"';").rpartition("/")[2] for word in command.split()]
    return shared and " nvidia-driver init " in f" {' '.join(words)} "


def _mig_management(spec: Spec, env: Mapping[str, str], names: Sequence[str]) -> tuple[str, ...]:
    granted = []
    for kind in ("config", "monitor"):
        variable = f"NVIDIA_MIG_{kind.upper()}_DEVICES"
        if value := env.get(variable, "").strip():
            if not spec.is_privileged():
                raise InputError(f"{variable} needs CAP_SYS_ADMIN; add that, or unset the variable")
            devices.check_mig_management(variable, value, names)
            granted.append(kind)
    return tuple(granted)


def _on_unavailable(env: Mapping[str, str], config: Config) -> str:
    choice = env.get("GPUHOOK_ON_UNAVAILABLE", "").strip().lower() or config.on_unavailable
    if choice not in ("fail", "cpu"):
        raise InputError(f"GPUHOOK_ON_UNAVAILABLE is {quote(choice)}; set it to cpu or fail")
    return choice
