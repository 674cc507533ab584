"""What the launcher needs of a config file, so that it never has to parse TOML."""

from __future__ import annotations

from hook.config.settings import Config

FILE_NAME = "shortcut"


def encode(config: Config, source: bytes) -> bytes:
    """Four fields between NULs. The last is the file itself: this holds while they are equal."""
    runtimes = "\n".join(config.runtimes)
    request_variables = "\n".join(config.swarm_resource)
    return f"gpuhook-shortcut 1\0{runtimes}\0{request_variables}\0".encode() + source
