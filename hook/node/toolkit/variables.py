"""From the toolkit pod's variables to plain data. Nothing here reads the node."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hook.cdi import management
from hook.config import schema
from hook.engines import hooks_d
from hook.engines.transaction import Restart
from hook.errors import InputError, quote
from hook.node import chart_config

HARDENING = "accept-nvidia-visible-devices-envvar-when-unprivileged"
VOLUME_MOUNTS = "accept-nvidia-visible-devices-as-volume-mounts"
RUNTIMES = "nvidia-container-runtime.runtimes"
PREFIXES = "nvidia-container-runtime.modes.cdi.annotation-prefixes"
SKIP_DETECTION = "nvidia-container-runtime-hook.skip-mode-detection"
# Each of these keys has a variable of the same name, in capitals and with underscores.
_SWITCHES = (HARDENING, VOLUME_MOUNTS, SKIP_DETECTION)
_LISTS = (RUNTIMES, PREFIXES)
_TEXTS = (
    "nvidia-container-runtime.mode",
    "nvidia-container-runtime.modes.cdi.default-kind",
    "nvidia-container-runtime.debug",
    "nvidia-container-cli.debug",
)
_FEATURES = "NVIDIA_CONTAINER_TOOLKIT_OPT_IN_FEATURES"
_MODES = ("cdi", "legacy")
_SHIM = "nvidia-container-runtime"
_TRUTH = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False}
_NAME = r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?"
_WHERE = "in the operator's toolkit.env"


@dataclass(frozen=True)
class Wishes:
    root: str
    pid_file: str
    # "containerd", "crio" or "docker". "" leaves the engine alone.
    engine: str
    # These two are paths in the pod.
    socket: str
    hooks_directory: str
    # By name, each handler's program. The first is the one that may be the default.
    handlers: Mapping[str, str]
    set_as_default: bool
    # CRI-O then gets a hooks.d entry, and no handler.
    by_hook: bool
    hook_file: str
    nvidias_drop_in: str
    restart: Restart
    cdi_in_engine: bool
    # Whether to keep the management spec.
    has_spec: bool
    spec_directory: str
    spec_kind: str
    makes_nodes: bool
    driver_root: str
    dev_root: str
    # By key of config.toml, what the variables set. `config` is text for the other keys.
    settings: Mapping[str, object]
    config: str
    stays: bool
    listen: str
    warnings: Sequence[str]


class _Variables:
    """Of several names for one thing the first that is set counts, as with NVIDIA's installer."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._values = {name: value.strip() for name, value in environment.items()}

    def has(self, *names: str) -> bool:
        return any(name in self._values for name in names)

    def text(self, *names: str, default: str = "") -> str:
        return self._values.get(self._first(names)) or default

    def items(self, name: str) -> list[str]:
        return [item.strip() for item in self.text(name).split(",") if item.strip()]

    def switch(self, *names: str, default: bool = False) -> bool:
        """An empty value is false, as NVIDIA's installer has it."""
        if not self.has(*names):
            return default
        if (truth := _TRUTH.get(self.text(*names, default="false").lower())) is None:
            raise self.error(names, "true or false")
        return truth

    def choice(self, name: str, *choices: str) -> str:
        """The first is the default."""
        if (value := self.text(name, default=choices[0]).lower()) not in choices:
            raise self.error([name], " or ".join(choices))
        return value

    def matching(self, pattern: str, expected: str, *names: str, default: str) -> str:
        value = self.text(*names, default=default)
        if not value.isprintable() or not re.fullmatch(pattern, value, re.ASCII):
            raise self.error(names, expected)
        return value

    def path(self, *names: str, default: str) -> str:
        plain = r"/[^\"\\*?\[%]*"
        return os.path.normpath(
            self.matching(plain, "a plain absolute path", *names, default=default)
        )

    def error(self, names: Sequence[str], expected: str) -> InputError:
        name = self._first(names)
        return InputError(f"{name} is {quote(self._values[name])}", f"make it {expected}, {_WHERE}")

    def _first(self, names: Sequence[str]) -> str:
        return next((name for name in names if self._values.get(name)), "")


def read(environment: Mapping[str, str]) -> Wishes:
    given = _Variables(environment)
    if given.switch("ENABLE_NRI_PLUGIN"):
        raise InputError(
            "ENABLE_NRI_PLUGIN is true, and gpuhook has no NRI mode",
            "set the operator's cdi.nriPluginEnabled to false, or keep NVIDIA's toolkit image",
        )
    engine = given.choice("RUNTIME", "docker", "containerd", "crio")
    is_left_alone = given.switch("NO_RUNTIME_CONFIG")
    has_cdi = given.switch("CDI_ENABLED", "ENABLE_CDI")
    driver_root = given.path("NVIDIA_DRIVER_ROOT", "DRIVER_ROOT", default="/run/nvidia/driver")
    dev_root = given.path("NVIDIA_DEV_ROOT", "DEV_ROOT", default=driver_root)
    settings, warnings = _settings(given, driver_root, dev_root)
    restart = given.choice("RUNTIME_RESTART_MODE", "systemd", "signal", "none")
    by_hook = engine == "crio" and given.choice("CRIO_CONFIG_MODE", "config", "hook") == "hook"
    nodes = given.choice("CREATE_DEVICE_NODES", "control", "none")
    names = "NVIDIA_RUNTIME_NAME", "CONTAINERD_RUNTIME_CLASS", "DOCKER_RUNTIME_NAME"
    defaults = ("NVIDIA_RUNTIME", "CONTAINERD", "DOCKER")
    return Wishes(
        root=given.path("TOOLKIT_INSTALL_DIR", "ROOT", default="/usr/local/nvidia"),
        pid_file=given.path(
            "TOOLKIT_PID_FILE", "PID_FILE", default="/run/nvidia/toolkit/toolkit.pid"
        ),
        engine="" if is_left_alone else engine,
        socket=given.text("RUNTIME_SOCKET", "CONTAINERD_SOCKET", "DOCKER_SOCKET"),
        hooks_directory=given.path("CRIO_HOOKS_DIR", default=hooks_d.DEFAULT_DIRECTORY),
        handlers=_handlers(given.matching(_NAME, "a handler's name", *names, default="nvidia")),
        set_as_default=given.switch(*(f"{one}_SET_AS_DEFAULT" for one in defaults), default=True),
        by_hook=by_hook,
        hook_file=given.matching(
            rf"{_NAME}\.json", "NAME.json", "CRIO_HOOK_FILENAME", default="oci-nvidia-hook.json"
        ),
        nvidias_drop_in=given.text("RUNTIME_DROP_IN_CONFIG_HOST_PATH"),
        restart="never" if restart == "none" else "safe",
        cdi_in_engine=given.switch("RUNTIME_ENABLE_CDI", default=has_cdi),
        has_spec=has_cdi and environment.get("CDI_OUTPUT_DIR") != "",
        spec_directory=given.path("CDI_OUTPUT_DIR", default="/var/run/cdi"),
        spec_kind=given.matching(
            f"{_NAME}/{_NAME}", "VENDOR/CLASS", "CDI_KIND", default=management.KIND
        ),
        makes_nodes=has_cdi and nodes == "control",
        driver_root=driver_root,
        dev_root=dev_root,
        settings=settings,
        config=environment.get(chart_config.VARIABLE, ""),
        stays=not given.switch("NO_DAEMON"),
        listen=given.text("GPUHOOK_LISTEN", default="127.0.0.1:9412"),
        warnings=warnings,
    )


def _handlers(name: str) -> dict[str, str]:
    by_mode = {f"nvidia-{mode}": f"{_SHIM}.{mode}" for mode in _MODES}
    usual = {"nvidia" if name in by_mode else name: _SHIM, **by_mode}
    return {name: usual[name], **usual}


def _settings(
    given: _Variables, driver_root: str, dev_root: str
) -> tuple[dict[str, object], list[str]]:
    settings: dict[str, object] = {}
    for key in (*_SWITCHES, *_LISTS, *_TEXTS):
        name = re.sub(r"\W", "_", key).upper()
        if key in _SWITCHES and given.has(name):
            settings[key] = given.switch(name)
        elif given.text(name):
            try:
                settings[key] = schema.KEYS[key].check(
                    given.items(name) if key in _LISTS else given.text(name)
                )
            except ValueError as expected:
                raise given.error([name], str(expected)) from None
    if driver_root != "/":
        settings["nvidia-container-cli.root"] = driver_root
    if dev_root not in ("/", driver_root):
        settings["gpuhook.dev-root"] = dev_root
    warnings = []
    for feature in given.items(_FEATURES):
        if f"features.{feature}" in schema.KEYS:
            settings[f"features.{feature}"] = True
        else:
            warnings.append(f"{_FEATURES} has {quote(feature)}, which gpuhook does not know")
    return settings, warnings
