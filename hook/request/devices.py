"""How devices and IMEX channels are named in a request."""

from __future__ import annotations

from hook.errors import InputError, quote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence


VARIABLE = "NVIDIA_VISIBLE_DEVICES"
MOUNT_ROOT = "/var/run/nvidia-container-devices"
MAX_DEVICES = 1024
MAX_IMEX_CHANNEL = 2**20 - 1


def split(values: Iterable[str]) -> list[str]:
    items = [item.strip() for value in values for item in value.split(",", MAX_DEVICES)]
    if len(items) > MAX_DEVICES:
        raise InputError(f"the request lists over {MAX_DEVICES} devices", "ask for fewer, or all")
    return [item for item in items if item]


def normalise(names: Sequence[str]) -> tuple[str, ...] | None:
    """None for no request, and () for `none`."""
    keywords = [word for word in map(str.lower, names) if word in ("all", "none", "void")]
    if not names or "void" in keywords:
        return None
    if keywords:
        return ("all",) if keywords[0] == "all" else ()
    return tuple(dict.fromkeys(names))


def is_qualified(name: str) -> bool:
    """Whether it is a CDI name: vendor/class=name."""
    kind, _, short = name.partition("=")
    return bool(short) and "/" in kind.strip("/")


def parse_channels(items: Sequence[str]) -> tuple[int, ...]:
    if {"all", "none", "void"} & {*items}:
        return ()
    for item in items:
        if not is_number(item) or int(item) > MAX_IMEX_CHANNEL:
            raise InputError(
                f"{quote(item)} is not an IMEX channel", f"use numbers from 0 to {MAX_IMEX_CHANNEL}"
            )
    return tuple(dict.fromkeys(map(int, items)))


def is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10


def is_mig(name: str) -> bool:
    gpu, colon, instance = name.lower().removeprefix("mig").partition(":")
    return name[:4].upper() == "MIG-" or (bool(colon) and is_number(gpu) and is_number(instance))


def from_mount(name: str) -> str:
    """The device that a volume mount under `MOUNT_ROOT` names."""
    if not name.startswith("cdi/"):
        return name
    name = name.removeprefix("cdi/")
    return name if "=" in name else "=".join(name.rsplit("/", 1))
