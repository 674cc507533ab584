import os
import sys
from contextlib import suppress

import click

from hook import config
from hook.config import parse
from hook.config.schema import KEYS
from hook.engines import disk
from hook.engines.edit.document import Document
from hook.entry.go_flags import TRUTH
from hook.errors import ConfigError, InputError, quote

NVIDIA_FILE = "/etc/nvidia-container-runtime/config.toml"
_output_option = click.option("-o", "--output", metavar="FILE", help="Write here.")


@click.group("config", invoke_without_command=True)
@click.option(
    "-c", "--config-file", "--config", "path", metavar="FILE", help="Default: the one in force."
)
@click.option("--set", "assignments", metavar="KEY[=VALUE]", multiple=True, help="May be repeated.")
@click.option("--set-list-separator", "separator", default=":", help="Default: a colon.")
@click.option("-i", "--in-place", is_flag=True, help="Change the file itself.")
@_output_option
@click.pass_context
def group(
    context: click.Context,
    path: str | None,
    assignments: tuple[str, ...],
    separator: str,
    in_place: bool,
    output: str | None,
) -> None:
    """Show or change config.toml. Comments and order stay."""
    if context.invoked_subcommand:
        return
    if in_place and output:
        raise click.UsageError("Give --in-place or --output, not both.")
    path = os.path.abspath(path or config.find(context.meta["config"]) or NVIDIA_FILE)
    document = _read(path)
    for assignment in assignments:
        key, value = parse_assignment(assignment, separator)
        document.put(tuple(key.split(".")), value)
    parse.parse(document.to_bytes(), path)
    _write(document, path if in_place else output)


@group.command("default")
@_output_option
def default(output: str | None) -> None:
    """Show the default settings."""
    _write(defaults(NVIDIA_FILE), output)


def defaults(path: str) -> Document:
    """Only NVIDIA's keys, so that its tools can read the file too."""
    document = Document(path, None, "toml")
    for key, entry in sorted(KEYS.items(), key=lambda item: item[0].count(".")):
        value = getattr(config.Config(), entry.setting, "")
        # A prefix that the file names stays honoured when the host is hardened.
        is_listed = not key.startswith("gpuhook.") and entry.setting != "annotation_prefixes"
        if value not in ("", ()) and is_listed:
            if isinstance(value, tuple):
                value = ",".join(value) if "." not in key else [*value]
            document.put(tuple(key.split(".")), value)
    return document


def parse_assignment(assignment: str, separator: str = ":") -> tuple[str, object]:
    """The value takes the first form that the key accepts."""
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if key not in KEYS:
        raise InputError(f"{quote(key)} is not a setting", "see `nvidia-ctk config default`")
    items = text.split(separator if separator and separator in text else ",") if text else []
    forms: list[object] = [text, items, TRUTH.get(text.lower())] if equals else [True]
    for number in int, float:
        with suppress(ValueError):
            forms.append(number(text))
    expected = ""
    for form in forms:
        try:
            KEYS[key].check(form)
        except ValueError as error:
            expected = expected or str(error)
        else:
            return key, form
    raise InputError(f"{key} cannot be {quote(text)}", f"it must be {expected}")


def _read(path: str) -> Document:
    data = disk.read_file(path)
    if data is None:
        return defaults(path)
    try:
        return Document(path, data, "toml")
    except ConfigError:
        # gpuhook reads more forms than TOML allows, such as pasted no-break spaces.
        return Document(path, parse.decode(data, path).encode(errors="surrogateescape"), "toml")


def _write(document: Document, path: str | None) -> None:
    if not path or path == "-":
        sys.stdout.buffer.write(document.to_bytes())
    elif disk.read_file(path) != document.to_bytes():
        disk.write(os.path.abspath(path), document.to_bytes(), is_link=False)
