"""The options with which `gpuhook`'s commands describe a request."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from hook.config import Config
from hook.request import capabilities


def device_option(default: str | None) -> Callable[[Any], Any]:
    need: dict[str, Any] = {"default": [default]} if default else {"required": True}
    return click.option(
        "-d",
        "--device",
        "device_lists",
        metavar="IDS",
        multiple=True,
        help="Indices, UUIDs or PCI addresses with commas between, or all, or none.",
        show_default=True,
        **need,
    )


def capabilities_option(default: str) -> Callable[[Any], Any]:
    return click.option(
        "-c",
        "--capabilities",
        metavar="NAMES",
        default=default,
        show_default=True,
        help=f"As in {capabilities.VARIABLE}.",
    )


def parse_capabilities(value: str, config: Config) -> tuple[str, ...]:
    return capabilities.requested({capabilities.VARIABLE: value}, config)
