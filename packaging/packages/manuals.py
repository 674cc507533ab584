"""Man pages and shell completions, from the click commands."""

import gzip
import inspect
from collections.abc import Iterator

import click
from click.shell_completion import get_completion_class

from hook import __version__
from hook.cli.main import gpuhook
from hook.cli.nvidia_ctk import nvidia_ctk

COMPLETIONS = {
    "bash": ["bash-completion/completions/{}"],
    # Debian's zsh looks in the first, and Fedora's in the second.
    "zsh": ["zsh/vendor-completions/_{}", "zsh/site-functions/_{}"],
    "fish": ["fish/vendor_completions.d/{}.fish"],
}


def shared_files() -> dict[str, bytes]:
    """By path below /usr/share."""
    found = {}
    for program in gpuhook, nvidia_ctk:
        name = str(program.name)
        for context in _walk(click.Context(program, info_name=name)):
            page = gzip.compress(_page(context).encode(), mtime=0)
            found[f"man/man1/{_title(context)}.1.gz"] = page
        variable = f"_{name}_COMPLETE".upper().replace("-", "_")
        for shell, paths in COMPLETIONS.items():
            completion = get_completion_class(shell)
            assert completion
            source = completion(program, {}, name, variable).source()
            found |= {path.format(name): source.encode() for path in paths}
    return found


def _children(context: click.Context) -> Iterator[click.Context]:
    if isinstance(group := context.command, click.Group):
        for name in group.list_commands(context):
            command = group.get_command(context, name)
            if command and not command.hidden:
                yield click.Context(command, context, name)


def _walk(context: click.Context) -> Iterator[click.Context]:
    yield context
    for child in _children(context):
        yield from _walk(child)


def _title(context: click.Context) -> str:
    return context.command_path.replace(" ", "-")


def _page(context: click.Context) -> str:
    command = context.command
    lines = [
        f'.TH "{_title(context).upper()}" 1 "" "gpuhook {__version__}" "gpuhook manual"',
        ".SH NAME",
        f"{_roff(_title(context))} \\- {_roff(command.get_short_help_str(200))}",
        ".SH SYNOPSIS",
        f".B {_roff(context.command_path)}",
        _roff(" ".join(command.collect_usage_pieces(context))),
        ".SH DESCRIPTION",
    ]
    for paragraph in inspect.cleandoc(f"{command.help or ''}").split("\n\n"):
        # click's mark for a paragraph whose lines stay as they are.
        if paragraph.startswith("\b"):
            lines += [".PP", ".nf", _roff(paragraph[1:].strip("\n")), ".fi"]
        else:
            lines += [".PP", _roff(paragraph)]
    options = [option.get_help_record(context) for option in command.get_params(context)]
    commands = [
        (f"{_title(child)}(1)", child.command.get_short_help_str(200))
        for child in _children(context)
    ]
    for heading, rows in ("OPTIONS", [*filter(None, options)]), ("COMMANDS", commands):
        lines += [f".SH {heading}"] if rows else []
        for term, text in rows:
            lines += [".TP", f"\\fB{_roff(term)}\\fR", _roff(text)]
    above = f"{_title(context.parent)}(1), " if context.parent else ""
    return "\n".join([*lines, ".SH SEE ALSO", _roff(f"{above}/usr/share/doc/gpuhook/"), ""])


def _roff(text: str) -> str:
    escaped = text.replace("\\", "\\e").replace("-", "\\-")
    return "\n".join(f"\\&{line}" for line in escaped.split("\n"))
