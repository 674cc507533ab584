"""Tables for people and JSON for programs. Text from containers is never interpreted."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence

import click

from hook.errors import printable
from hook.record import plain

JSON_FORMAT = 1
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")


def print_json(document: Mapping[str, object]) -> None:
    click.echo(json.dumps(plain({"format": JSON_FORMAT, **document}), indent=2))


def print_line(text: str = "") -> None:
    click.echo(printable(text))


def print_fields(fields: Mapping[str, object]) -> None:
    width = max(map(len, fields)) + 1
    for label, value in fields.items():
        print_line(f"{label + ':':<{width}} {_cell(value)}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    # In a pipe a row stays on one line, however long.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def _cell(value: object) -> str:
    return "-" if value is None or value == "" else printable(str(value))
