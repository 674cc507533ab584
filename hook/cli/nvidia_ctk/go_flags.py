"""Go's ways of writing flags, which scripts for nvidia-ctk use."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import click

TRUTH = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False}


def respell(command: click.Command, args: list[str]) -> Iterator[str]:
    """From Go's flags to click's: a long one may have one dash, and a switch `=false`."""
    words = iter(args)
    for word in words:
        if isinstance(command, click.Group) and word in command.commands:
            command = command.commands[word]
        name, equals, value = word.lstrip("-").partition("=")
        flag = ("--" if len(name) > 1 else "-") + name
        options = [one for one in command.params if flag in one.opts and word.startswith("-")]
        if not options or not isinstance(options[0], click.Option):
            yield word
        elif not options[0].is_flag:
            yield flag
            yield from [value] if equals else islice(words, 1)
        elif not equals or TRUTH.get(value.lower()):
            yield flag
        elif value.lower() not in TRUTH:
            yield word
