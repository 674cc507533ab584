"""Finding config.toml and loading it. A start reads the parsed form, kept under /run."""

from __future__ import annotations

import os

from hook import __version__, files, jsonio, paths
from hook.config.settings import Config
from hook.errors import ConfigError

__all__ = ["Config", "find", "load", "load_or_last_good"]

PATH_VARIABLE = "NVIDIA_CTK_CONFIG_FILE_PATH"
FILE_NAMES = ("gpuhook/config.toml", "nvidia-container-runtime/config.toml")
SIZE_LIMIT = files.MIB // 16
_CACHE, _NAMED_CACHE = "config.json", "config-named.json"
_CACHE_FORMAT = 1


def find(named: str = "") -> str:
    """The file in force, or "" when there is none. launcher/shortcut.c follows this order."""
    named = named or os.environ.get(PATH_VARIABLE, "")
    if named:
        return named
    personal = os.environ.get("XDG_CONFIG_HOME", "")
    for directory in (personal, "/etc") if personal.startswith("/") else ("/etc",):
        for name in FILE_NAMES:
            # A dangling link is a fault to report: its target may have restricted access.
            if os.path.lexists(f"{directory}/{name}"):
                return f"{directory}/{name}"
    return ""


def load(named: str = "", read_only: bool = False) -> Config:
    path = find(named)
    if not path:
        return Config()
    try:
        data = files.read(path, SIZE_LIMIT)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}", "mend or remove it") from None
    source = [__version__, path, data.decode(errors="surrogateescape")]
    # A file that is named for one run must not become the host's last good one.
    cache = _NAMED_CACHE if named or os.environ.get(PATH_VARIABLE) else _CACHE
    cached = files.read_document(f"{paths.run_dir()}/{cache}", _CACHE_FORMAT) or {}
    if cached.get("source") == source and isinstance(cached.get("settings"), dict):
        return Config(path, **cached["settings"])

    from hook.config import parse

    settings = parse.parse(data, path)
    config = Config(path, **settings)
    if read_only:
        return config
    if not named:
        paths.remember("shortcut", _shortcut(config, data))
    document = {"format": _CACHE_FORMAT, "source": source, "settings": settings}
    paths.remember(cache, jsonio.dumps(document))
    return config


def load_or_last_good(named: str = "", read_only: bool = False) -> Config:
    """A broken file must not stop containers that ask for no GPU, nor lose the shim its runtime."""
    try:
        return load(named, read_only)
    except ConfigError as fault:
        cache = _NAMED_CACHE if os.environ.get(PATH_VARIABLE) else _CACHE
        cached = files.read_document(f"{paths.run_dir()}/{cache}", _CACHE_FORMAT) or {}
        settings = cached.get("settings")
        return Config(fault=fault, **(settings if isinstance(settings, dict) else {}))


def _shortcut(config: Config, source: bytes) -> bytes:
    """What the launcher needs, so that it parses no TOML. It holds while the file is `source`."""
    runtimes = "\n".join(config.runtimes)
    request_variables = "\n".join(config.swarm_resource)
    return f"gpuhook-shortcut 1\0{runtimes}\0{request_variables}\0".encode() + source
