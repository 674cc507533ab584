"""Options that several commands share."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import click

from hook.request import capabilities


def device_option(default: str | None) -> Callable[[Any], Any]:
    need: dict[str, Any] = {"default": [default]} if default else {"required": True}
    return click.option(
        "-d",
        "--device",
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


def stacked(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """As if they were written one above the other."""
    return lambda command: reduce(lambda inner, outer: outer(inner), reversed(decorators), command)
