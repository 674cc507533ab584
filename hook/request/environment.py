"""Reading a request from a container's variables and volume mounts."""

from __future__ import annotations

from hook.config.settings import CAPABILITIES, JETPACK
from hook.request import capabilities
from hook.request.devices import MOUNT_ROOT, VARIABLE
from hook.request.model import CDI, HAS_CDI_HOOK, Asked

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from hook.oci import Spec

FEATURES = ("gds", "mofed", "gdrcopy", "nvswitch")
# In the spec that `gpuhook cdi generate` writes, the last argument of the hook.
INJECT_VERB = "inject"
_TRUE = ("1", "t", "T", "true", "TRUE", "True")
_MANIFEST_VARIABLES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "__EGL_VENDOR_LIBRARY_FILENAMES")
_MIG_VARIABLES = {"config": "NVIDIA_MIG_CONFIG_DEVICES", "monitor": "NVIDIA_MIG_MONITOR_DEVICES"}


def read(spec: Spec, way: str) -> Asked:
    env = spec.environment()
    return needs_of_image(spec, env, way).replace(
        annotations=spec.get("annotations", dict),
        variables=env,
        mounted=[
            destination[len(MOUNT_ROOT) + 1 :]
            for source, destination in spec.mounts()
            if source == "/dev/null" and destination.startswith(f"{MOUNT_ROOT}/")
        ],
        mig_management=[
            (kind, name, value)
            for kind, name in _MIG_VARIABLES.items()
            if (value := env.get(name, "").strip())
        ],
        imex_channels=[env.get("NVIDIA_IMEX_CHANNELS", "")],
        features=[
            *(name for name in FEATURES if env.get(feature_variable(name)) == "enabled"),
            *[JETPACK] * (env.get(feature_variable(JETPACK)) == "csv-mounts=all"),
        ],
    )


def feature_variable(name: str) -> str:
    return "NVIDIA_REQUIRE_JETPACK" if name == JETPACK else f"NVIDIA_{name.upper()}"


def needs_of_image(spec: Spec, env: Mapping[str, str], way: str) -> Asked:
    """All that the variables say, but for what would add a device."""
    legacy = "" if env.get("NVIDIA_REQUIRE_CUDA") else env.get("CUDA_VERSION", "")
    named = capabilities.split(env.get(capabilities.VARIABLE, ""))
    default = CAPABILITIES if legacy and capabilities.VARIABLE not in env else capabilities.DEFAULT
    requirements = [
        (name, value)
        for name, value in sorted(env.items())
        if name.startswith("NVIDIA_REQUIRE_") and not name.startswith("NVIDIA_REQUIRE_JETPACK")
    ]
    exemption = ""
    if _is_driver_installer(spec):
        exemption = "it is the driver's own installer"
    elif way != CDI and has_cdi_hook(spec):
        exemption = HAS_CDI_HOOK
    elif way != CDI and env.get(VARIABLE) == "void" and _has_nvidias_cdi_hook(spec):
        exemption = "its GPUs come from a CDI spec of NVIDIA's"
    return Asked(
        way,
        exemption,
        is_privileged=spec.is_privileged(),
        legacy_cuda_version=legacy,
        capabilities=named,
        optional_capabilities=() if named else default,
        requirements=None if env.get("NVIDIA_DISABLE_REQUIRE") in _TRUE else requirements,
        on_unavailable=env.get("GPUHOOK_ON_UNAVAILABLE", "").strip().lower(),
        program_path=_directories(env.get("PATH", "")),
        library_path=_directories(env.get("LD_LIBRARY_PATH", "").replace(";", ":")),
        named_manifests=_directories(":".join(env.get(name, "") for name in _MANIFEST_VARIABLES)),
    )


def has_cdi_hook(spec: Spec) -> bool:
    calls = (["nvidia-cdi-hook", INJECT_VERB], ["gpuhook", "cdi", INJECT_VERB])
    return any(hook.get("args") in calls for hook in spec.items("hooks.createRuntime", dict))


def _has_nvidias_cdi_hook(spec: Spec) -> bool:
    hooks = spec.items("hooks.createContainer", dict)
    return any(
        str(hook.get("path")).endswith(("/nvidia-cdi-hook", "/nvidia-ctk")) for hook in hooks
    )


def _is_driver_installer(spec: Spec) -> bool:
    """The driver's own container must start before there is a driver, whatever it asks for."""
    if not spec.is_privileged():
        return False
    shared = any(source in ("/run/nvidia", "/var/run/nvidia") for source, _ in spec.mounts())
    command = " ".join(spec.items("process.args", str))
    words = [word.strip("\"';").rpartition("/")[2] for word in command.split()]
    return shared and " nvidia-driver init " in f" {' '.join(words)} "


def _directories(value: str) -> tuple[str, ...]:
    usable = (one for one in value.split(":") if one[:1] == "/" and len(one) < 4096)
    return tuple(dict.fromkeys(one.rstrip("/") for one in usable if "\0" not in one))
