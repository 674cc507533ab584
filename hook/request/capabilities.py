"""NVIDIA_DRIVER_CAPABILITIES: which parts of the driver a container gets."""

from __future__ import annotations

from hook.config.settings import CAPABILITIES
from hook.errors import InputError, quote
from hook.request.devices import is_legacy_image

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from hook.config import Config

VARIABLE = "NVIDIA_DRIVER_CAPABILITIES"
DEFAULT = ("compute", "utility")
_IMPLIED = {"video": "compute", "display": "graphics"}


def requested(env: Mapping[str, str], config: Config, lenient: bool = False) -> tuple[str, ...]:
    """`lenient` passes over names that are not supported."""
    names = {name.strip() for name in env.get(VARIABLE, "").split(",")} - {""}
    if "all" in names or (VARIABLE not in env and is_legacy_image(env)):
        return with_implied(CAPABILITIES, config)
    unsupported = sorted(names - {*config.supported_capabilities})
    if unsupported and not lenient:
        raise InputError(
            f"{VARIABLE} has the unsupported capability {quote(unsupported[0])}; "
            f"choose from {', '.join(('all', *config.supported_capabilities))}"
        )
    return with_implied(names or DEFAULT, config)


def with_implied(names: Iterable[str], config: Config) -> tuple[str, ...]:
    """The supported ones of `names`, and what they cannot work without, in a fixed order."""
    chosen = {*names} & {*config.supported_capabilities}
    chosen |= {_IMPLIED[name] for name in chosen if name in _IMPLIED}
    return tuple(name for name in CAPABILITIES if name in chosen)
