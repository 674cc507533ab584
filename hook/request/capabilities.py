"""NVIDIA_DRIVER_CAPABILITIES: which parts of the driver a container gets."""

from __future__ import annotations

from hook.config.settings import CAPABILITIES
from hook.errors import InputError, quote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.config import Config

VARIABLE = "NVIDIA_DRIVER_CAPABILITIES"
DEFAULT = ("compute", "utility")
_IMPLIED = {"video": "compute", "display": "graphics"}


def split(value: str) -> list[str]:
    return sorted({name.strip() for name in value.split(",")} - {""})


def check(names: Sequence[str], config: Config) -> None:
    for name in () if "all" in names else names:
        if name not in config.supported_capabilities:
            raise InputError(
                f"{VARIABLE} has the unsupported capability {quote(name)}",
                f"choose from {', '.join(('all', *config.supported_capabilities))}",
            )


def with_implied(names: Sequence[str], config: Config) -> tuple[str, ...]:
    """The supported ones of `names`, and what they cannot work without, in a fixed order."""
    chosen = {*(CAPABILITIES if "all" in names else names)} & {*config.supported_capabilities}
    chosen |= {_IMPLIED[name] for name in chosen if name in _IMPLIED}
    return tuple(name for name in CAPABILITIES if name in chosen)
