"""Changing keys in other people's JSON and TOML, in the style that each file has."""

from typing import Any

Key = tuple[str, ...]
Table = dict[str, Any]


def lookup(table: object, key: Key) -> Any:
    """The value at `key`, or None."""
    for name in key:
        table = table.get(name) if isinstance(table, dict) else None
    return table
