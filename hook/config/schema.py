"""Every key of config.toml: the setting that it feeds, and the values that it takes."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hook.config.settings import CAPABILITIES

FORMAT = 1
# Returns the value as gpuhook uses it, or raises ValueError saying what is expected.
Check = Callable[[object], object]


class Key(NamedTuple):
    check: Check
    setting: str = ""  # Empty for NVIDIA's keys that have no meaning here.
    # For a key that can restrict: of the value so far and another, the one that gives less.
    stricter: Callable[[Any, Any], Any] | None = None
    # Whether it says how requests are read. Without it, NVIDIA's users could get other devices.
    steers: bool = False


def boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false, without quotes")
    return value


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip().isprintable():
        raise ValueError("a line of text in quotes")
    return value.strip()


def path(value: object) -> str:
    if (cleaned := text(value)) and not cleaned.startswith("/"):
        raise ValueError("an absolute path")
    return cleaned.rstrip("/") or cleaned[:1]


def path_or_nothing(value: object) -> str:
    """Guides for rootless engines suggest "~/...", and NVIDIA's tools find nothing there either."""
    return path(value) if text(value).startswith("/") else ""


def texts(value: object) -> list[str]:
    if not isinstance(value, list):
        raise ValueError('a list, such as ["a", "b"]')
    return [text(item) for item in value]


def programs(value: object) -> list[str]:
    names = texts(value)
    if not names or not all(name and (name[0] == "/" or "/" not in name) for name in names):
        raise ValueError('a list of program names or absolute paths, such as ["runc", "crun"]')
    return names


def comma_list(value: object) -> list[str]:
    return [item.strip() for item in text(value).split(",") if item.strip()]


def capabilities(value: object) -> list[str]:
    names = comma_list(value)
    if not {*names} <= {"all", *CAPABILITIES}:
        raise ValueError(f'"all", or some of "{",".join(CAPABILITIES)}"')
    return [*CAPABILITIES] if "all" in names else names


def one_of(*choices: str) -> Check:
    def check(value: object) -> str:
        if not isinstance(value, str) or value.strip() not in choices:
            raise ValueError(" or ".join(f'"{choice}"' for choice in choices if choice))
        return value.strip()

    return check


def number(low: float, high: float, whole: bool = False) -> Check:
    def check(value: object) -> object:
        is_number = type(value) is int or (type(value) is float and not whole)
        if not (is_number and isinstance(value, int | float) and low <= value <= high):
            raise ValueError(f"a {'whole ' * whole}number from {low:g} to {high:g}")
        return value

    return check


def known_format(value: object) -> object:
    if type(value) is not int or value != FORMAT:
        raise ValueError(f"{FORMAT} (a higher format needs a newer gpuhook)")
    return value


def kind(value: object) -> str:
    if not re.fullmatch(r"([^/=]+/[^/=]+)?", cleaned := text(value)):
        raise ValueError('a CDI kind, such as "nvidia.com/gpu"')
    return cleaned


def paths(value: object) -> list[str]:
    if not all(item.startswith("/") for item in texts(value)):
        raise ValueError('a list of absolute paths, such as ["/etc/cdi"]')
    return [*map(path, texts(value))]


def common(ours: Sequence[str], theirs: Sequence[str]) -> list[str]:
    return [item for item in ours if item in theirs]


def both(ours: Sequence[str], theirs: Sequence[str]) -> list[str]:
    return [*dict.fromkeys((*ours, *theirs))]


def preferring(*strictest: str) -> Callable[[str, str], str]:
    return lambda ours, theirs: next((one for one in strictest if one in (ours, theirs)), ours)


_CLI = "nvidia-container-cli."
_RUNTIME = "nvidia-container-runtime."

KEYS = {
    "disable-require": Key(boolean, "disable_require"),
    "swarm-resource": Key(comma_list, "swarm_resource", steers=True),
    "accept-nvidia-visible-devices-envvar-when-unprivileged": Key(
        boolean, "accept_envvar_unprivileged", min
    ),
    "accept-nvidia-visible-devices-as-volume-mounts": Key(
        boolean, "accept_volume_mounts", steers=True
    ),
    "supported-driver-capabilities": Key(capabilities, "supported_capabilities", common),
    _CLI + "root": Key(path, "root"),
    _CLI + "ldcache": Key(path, "ldcache"),
    _CLI + "load-kmods": Key(boolean, "load_kmods"),
    _CLI + "no-cgroups": Key(boolean, "no_cgroups", steers=True),
    _CLI + "user": Key(text, "user"),
    _CLI + "debug": Key(path_or_nothing, "hook_log"),
    _CLI + "path": Key(text),
    _CLI + "environment": Key(texts),
    _CLI + "no-pivot": Key(boolean),
    _CLI + "ldconfig": Key(text),
    _RUNTIME + "runtimes": Key(programs, "runtimes", steers=True),
    _RUNTIME + "debug": Key(path_or_nothing, "runtime_log"),
    _RUNTIME + "log-level": Key(text),
    _RUNTIME + "mode": Key(
        one_of("auto", "legacy", "cdi", "jit-cdi", "csv", ""),
        "mode",
        preferring("csv", "cdi", "legacy"),
        True,
    ),
    _RUNTIME + "modes.cdi.default-kind": Key(kind, "default_kind", steers=True),
    _RUNTIME + "modes.cdi.spec-dirs": Key(paths, "spec_dirs", steers=True),
    _RUNTIME + "modes.cdi.annotation-prefixes": Key(texts, "annotation_prefixes", common, True),
    _RUNTIME + "modes.csv.mount-spec-path": Key(path_or_nothing, "csv_directory", steers=True),
    _RUNTIME + "modes.csv.compat-container-root": Key(
        path_or_nothing, "csv_compat_dir", steers=True
    ),
    _RUNTIME + "modes.jit-cdi.nvcdi-feature-flags": Key(texts, "cdi_feature_flags", both),
    _RUNTIME + "modes.jit-cdi.nvcdi-disable-hooks": Key(texts, "cdi_disabled_hooks", both),
    _RUNTIME + "modes.legacy.cuda-compat-mode": Key(
        one_of("ldconfig", "mount", "hook", "disabled", ""),
        "cuda_compat_mode",
        preferring("disabled", ""),
    ),
    "nvidia-container-runtime-hook.path": Key(text),
    "nvidia-container-runtime-hook.skip-mode-detection": Key(
        boolean, "skip_mode_detection", steers=True
    ),
    "nvidia-ctk.path": Key(text),
    "features.allow-ldconfig-from-container": Key(boolean),
    "features.allow-unknown-oci-spec-fields": Key(boolean),
    "features.allow-cuda-compat-libs-from-container": Key(
        boolean, "allow_cuda_compat", steers=True
    ),
    "features.disable-cuda-compat-lib-hook": Key(boolean, "disable_cuda_compat", max),
    "features.disable-imex-channel-creation": Key(boolean, "disable_imex_channel_creation", max),
    "features.ignore-imex-channel-requests": Key(boolean, "ignore_imex_channel_requests", max),
    "features.no-additional-gids-for-device-nodes": Key(boolean, "no_additional_gids", max),
    "gpuhook.format": Key(known_format),
    "gpuhook.store": Key(path, "store"),
    "gpuhook.dev-root": Key(path, "dev_root"),
    "gpuhook.enforce-capabilities": Key(boolean, "enforce_capabilities", max),
    "gpuhook.guard-cgroup": Key(boolean, "guard_cgroup"),
    "gpuhook.on-unavailable": Key(one_of("fail", "cpu"), "on_unavailable"),
    "gpuhook.wait-seconds": Key(number(0, 3600), "wait_seconds"),
    "gpuhook.nvml-attempts": Key(number(1, 100, whole=True), "nvml_attempts"),
    "gpuhook.nvml-deadline-seconds": Key(number(0.1, 3600), "nvml_deadline_seconds"),
    "gpuhook.nvml-give-up-seconds": Key(number(1, 3600), "nvml_give_up_seconds"),
}
