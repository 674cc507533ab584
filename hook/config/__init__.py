"""Finding config.toml and loading it. A start reads the parsed form, kept under /run."""

from __future__ import annotations

import os

from hook import __version__, files, jsonio, paths
from hook.config.settings import Config
from hook.errors import ConfigError

__all__ = ["Config", "find", "load", "load_or_last_good", "signs_of_a_request"]

PATH_VARIABLE = "NVIDIA_CTK_CONFIG_FILE_PATH"
FILE_NAMES = ("gpuhook/config.toml", "nvidia-container-runtime/config.toml")
# Never in force here, but their restrictions hold. NVIDIA's toolkit reads the first under the GPU
# Operator, and its hook read the second until 1.17.
OTHER_FILES = (
    f"/usr/local/nvidia/toolkit/.config/{FILE_NAMES[1]}",
    f"/run/nvidia/driver/etc/{FILE_NAMES[1]}",
)
SIZE_LIMIT = files.MIB // 16
_CACHE, _NAMED_CACHE = "config.json", "config-named.json"
_CACHE_FORMAT = 1


def find(named: str = "") -> str:
    """The file in force, or "" when there is none."""
    return named or os.environ.get(PATH_VARIABLE) or [*_usual_files(), ""][0]


def _usual_files() -> list[str]:
    personal = os.environ.get("XDG_CONFIG_HOME", "")
    directories = (personal, "/etc") if personal.startswith("/") else ("/etc",)
    # A dangling link is a fault to report: its target may have restricted access.
    return [
        *filter(os.path.lexists, (f"{top}/{name}" for top in directories for name in FILE_NAMES))
    ]


def load(named: str = "", read_only: bool = False) -> Config:
    chosen, usual = named or os.environ.get(PATH_VARIABLE, ""), _usual_files()
    # launcher/shortcut.c follows this order.
    found = [*filter(None, [chosen]), *usual, *filter(os.path.lexists, OTHER_FILES)]
    if not found:
        return Config()
    contents = {path: _read(path) for path in found}
    in_force = chosen or [*usual, ""][0]
    source = [__version__, in_force, *([path, os.fsdecode(contents[path])] for path in found)]
    # A file that is named for one run must not become the host's last good one.
    cache = _NAMED_CACHE if chosen else _CACHE
    cached = files.read_document(f"{paths.run_dir()}/{cache}", _CACHE_FORMAT) or {}
    if cached.get("source") == source and isinstance(cached.get("settings"), dict):
        return Config(in_force, **cached["settings"])

    from hook.config import layers

    nvidias = chosen or next((path for path in usual if path.endswith(FILE_NAMES[1])), "")
    settings = layers.merge(contents, in_force, nvidias)
    config = Config(in_force, **settings)
    if read_only:
        return config
    if not named:
        whole = b"".join(os.fsencode(path) + b"\0" + contents[path] + b"\0" for path in found)
        paths.remember("shortcut", _shortcut(config, whole))
    document = {"format": _CACHE_FORMAT, "source": source, "settings": settings}
    paths.remember(cache, jsonio.dumps(document))
    return config


def _read(path: str) -> bytes:
    try:
        return files.read(path, SIZE_LIMIT)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}", "mend or remove it") from None


def load_or_last_good(named: str = "", read_only: bool = False) -> Config:
    """A broken file must not stop containers that ask for no GPU, nor lose the shim its runtime."""
    try:
        return load(named, read_only)
    except ConfigError as fault:
        cache = _NAMED_CACHE if os.environ.get(PATH_VARIABLE) else _CACHE
        cached = files.read_document(f"{paths.run_dir()}/{cache}", _CACHE_FORMAT) or {}
        settings = cached.get("settings")
        return Config(fault=fault, **(settings if isinstance(settings, dict) else {}))


def signs_of_a_request(config: Config) -> list[str]:
    """A spec with none of these texts in it, nor one of the shim's own signs, asks for nothing."""
    # JSON may escape a slash. An empty prefix matches every annotation.
    prefixes = [prefix.partition("/")[0] or '"' for prefix in config.annotation_prefixes]
    return [*config.swarm_resource, *prefixes]


def _shortcut(config: Config, sources: bytes) -> bytes:
    """What the launcher needs, so that it parses no TOML. It holds while `sources` do."""
    runtimes, signs = "\n".join(config.runtimes), "\n".join(signs_of_a_request(config))
    return f"gpuhook-shortcut 2\0{runtimes}\0{signs}\0".encode() + sources
