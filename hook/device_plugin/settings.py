"""The plugin's settings, which it reads from the config file of NVIDIA's device plugin."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from hook import files
from hook.config import parse as config_text
from hook.errors import ConfigError, quote
from hook.record import Record

VENDOR = "nvidia.com"
GPU_RESOURCE = f"{VENDOR}/gpu"
MIG_STRATEGIES = ("none", "single", "mixed")
ANNOTATIONS, CRI, ENVVAR, MOUNTS = "cdi-annotations", "cdi-cri", "envvar", "volume-mounts"
LIST_STRATEGIES = (CRI, ANNOTATIONS, ENVVAR, MOUNTS)
POLICIES = ("distributed", "packed")
# The kubelet takes a list of up to 4 MB, which 80 GPUs stay under with this many.
MAX_REPLICAS = 500
SIZE_LIMIT = files.MIB // 16

_FEATURES = {"gdsEnabled": "gds", "mofedEnabled": "mofed", "gdrcopyEnabled": "gdrcopy"}
# These say where NVIDIA's plugin finds the driver, or ask for what gpuhook does anyway.
_UNUSED_FLAGS = (
    *("failOnInitError", "mpsRoot", "nvidiaDriverRoot", "nvidiaDevRoot", "useNodeFeatureAPI"),
    *("deviceDiscoveryStrategy", "gfd"),
)
_UNUSED_PLUGIN_FLAGS = (
    "passDeviceSpecs",
    "cdiAnnotationPrefix",
    "nvidiaCTKPath",
    "containerDriverRoot",
)
_SHAREABLE = re.compile(r"gpu|mig-[0-9][a-z0-9.-]{0,40}")


class Settings(Record):
    mig_strategy: str = "none"
    # A kubelet before 1.29 drops the CRI field, and an engine may come to drop the annotations.
    list_strategies: Sequence[str] = (CRI, ANNOTATIONS)
    # By resource, how many containers may share each of its devices.
    replicas: Mapping[str, int] = {}
    rename_shared: bool = False
    one_replica_each: bool = False
    policy: str = "distributed"
    features: Sequence[str] = ()
    warnings: Sequence[str] = ()

    def uses_cdi(self) -> bool:
        return CRI in self.list_strategies or ANNOTATIONS in self.list_strategies


def read(path: str) -> Settings:
    try:
        return parse(files.read(path, SIZE_LIMIT), path)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}", "mend or remove it") from None


def parse(data: bytes, origin: str) -> Settings:
    import yaml

    try:
        document = yaml.safe_load(config_text.decode(data, origin))
    # PyYAML lets the last four through from a value that does not fit its tag or its depth.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{origin}:{mark.line + 1}" if mark else origin
        raise ConfigError(f"{place}: this is not valid YAML", "correct it") from None
    top = _Section(document, origin, "", ("version", "flags", "resources", "sharing", "imex"))
    top.choice("version", ("v1",))
    flags = top.section("flags", "migStrategy", "plugin", *_FEATURES, *_UNUSED_FLAGS)
    plugin = flags.section(
        "plugin",
        *("deviceListStrategy", "deviceIDStrategy", "sharedDevicesAllocationPolicy"),
        *_UNUSED_PLUGIN_FLAGS,
    )
    sharing = top.section("sharing", "timeSlicing", "mps")
    slicing = sharing.section(
        "timeSlicing", "renameByDefault", "failRequestsGreaterThanOne", "resources"
    )
    for section, key in (
        (sharing, "mps"),
        (top.section("imex", "channelIDs", "required"), "channelIDs"),
    ):
        if section.values.get(key):
            raise section.error(key, "is not supported", "remove it, or keep NVIDIA's plugin")
    warnings = top.ignoring("resources")
    if plugin.choice("deviceIDStrategy", ("uuid", "index")) == "index":
        warnings += plugin.ignoring("deviceIDStrategy")
    return Settings(
        flags.choice("migStrategy", MIG_STRATEGIES),
        plugin.choices("deviceListStrategy", LIST_STRATEGIES) or Settings.list_strategies,
        _replicas(slicing, warnings),
        slicing.switch("renameByDefault"),
        slicing.switch("failRequestsGreaterThanOne"),
        plugin.choice("sharedDevicesAllocationPolicy", POLICIES),
        [feature for key, feature in _FEATURES.items() if flags.switch(key)],
        warnings,
    )


class _Section:
    """A mapping of the file. A key with no value counts as left out."""

    def __init__(self, value: object, origin: str, path: str, keys: Sequence[str]) -> None:
        self.origin, self.path = origin, path
        if value is not None and not isinstance(value, dict):
            name = path.rstrip(".") or "the top level"
            raise ConfigError(f"{origin}: {name} is no mapping", f"it takes {', '.join(keys)}")
        self.values: dict[str, Any] = value or {}
        for key in self.values:
            if key not in keys:
                raise self.error(quote(key), "is unknown", f"the keys here are {', '.join(keys)}")

    def error(self, key: str, fault: str, remedy: str) -> ConfigError:
        return ConfigError(f"{self.origin}: {self.path}{key} {fault}", remedy)

    def wrong(self, key: str, expected: str) -> ConfigError:
        value = self.values.get(key)
        # YAML's aliases can make a collection far larger than its file.
        shown = "of the wrong form" if isinstance(value, list | dict) else quote(value)
        return self.error(key, "is missing" if value is None else f"is {shown}", f"give {expected}")

    def section(self, key: str, *keys: str) -> "_Section":
        return _Section(self.values.get(key), self.origin, f"{self.path}{key}.", keys)

    def switch(self, key: str) -> bool:
        if not isinstance(value := self.values.get(key), bool | None):
            raise self.wrong(key, "true or false, without quotes")
        return bool(value)

    def choice(self, key: str, allowed: Sequence[str]) -> str:
        """The first of `allowed` is the default."""
        if (value := self.values.get(key)) not in (None, "", *allowed):
            raise self.wrong(key, " or ".join(allowed))
        return value or allowed[0]

    def choices(self, key: str, allowed: Sequence[str]) -> list[str]:
        value = self.values.get(key) or []
        items = [item.strip() for item in value.split(",")] if isinstance(value, str) else value
        if not isinstance(items, list) or not all(item in allowed for item in items):
            raise self.wrong(key, f"one or more of {', '.join(allowed)}")
        return items

    def ignoring(self, *keys: str) -> list[str]:
        return [
            f"{self.origin}: {self.path}{key} is ignored" for key in keys if self.values.get(key)
        ]


def _replicas(slicing: _Section, warnings: list[str]) -> dict[str, int]:
    entries = slicing.values.get("resources") or []
    if not isinstance(entries, list):
        raise slicing.wrong("resources", "a list, each entry with a name and replicas")
    replicas: dict[str, int] = {}
    for number, fields in enumerate(entries):
        path = f"{slicing.path}resources[{number}]."
        entry = _Section(fields, slicing.origin, path, ("name", "replicas", "rename", "devices"))
        name, count = entry.values.get("name"), entry.values.get("replicas")
        short = name.removeprefix(f"{VENDOR}/") if isinstance(name, str) else ""
        if not _SHAREABLE.fullmatch(short):
            raise entry.wrong("name", f"{GPU_RESOURCE}, or a name like {VENDOR}/mig-1g.10gb")
        if f"{VENDOR}/{short}" in replicas:
            raise entry.error("name", "repeats an earlier entry's", "remove one of the two")
        if not isinstance(count, int) or not 2 <= count <= MAX_REPLICAS:
            raise entry.wrong("replicas", f"a whole number from 2 to {MAX_REPLICAS}")
        replicas[f"{VENDOR}/{short}"] = count
        # NVIDIA's plugin reads these two, and ignores them as well.
        warnings += entry.ignoring("rename", *["devices"] * (entry.values.get("devices") != "all"))
    return replicas
