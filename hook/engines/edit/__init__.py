"""Changing keys in other people's JSON and TOML, leaving every other byte as it is."""

from __future__ import annotations

from typing import Any

Key = tuple[str, ...]
Table = dict[str, Any]


class Malformed(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def lookup(table: object, key: Key) -> Any:
    """The value at `key`, or None."""
    for name in key:
        table = table.get(name) if isinstance(table, dict) else None
    return table


def nested(key: Key, value: Any) -> Any:
    for name in reversed(key):
        value = {name: value}
    return value


def newline_of(text: str) -> str:
    return "\r\n" if 2 * text.count("\r\n") > text.count("\n") else "\n"
