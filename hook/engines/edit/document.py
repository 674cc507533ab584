"""A configuration file in memory. Each change is checked by parsing the result."""

from __future__ import annotations

import codecs
import copy
from typing import Any, Literal

from hook.engines.edit import Key, Malformed, Table, json_text, lookup, toml_text
from hook.errors import ConfigError, quote

Syntax = Literal["json", "toml"]
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_KINDS = {dict: "a table of keys", list: "a list", str: "text in quotes", int: "a whole number"}
_MAX_DEPTH = 64


class Document:
    def __init__(self, path: str, data: bytes | None, syntax: Syntax) -> None:
        self.path = path
        self.syntax = syntax
        self.source = data
        self._editor = json_text if syntax == "json" else toml_text
        data = data or b""
        self._mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
        self._encoding = _MARKS.get(self._mark, "utf-8")
        try:
            self.text = data[len(self._mark) :].decode(self._encoding, "surrogateescape")
            self.table: Table = self._editor.parse(self.text)
            _check_depth(self.table, _MAX_DEPTH)
        except Malformed as error:
            raise self._at(error.line, str(error)) from None
        except (ValueError, RecursionError):
            raise ConfigError(f"{path} is not a {syntax.upper()} configuration; mend it") from None

    def to_bytes(self) -> bytes:
        return self._mark + self.text.encode(self._encoding, "surrogateescape")

    def get(self, key: Key, kind: type = object) -> Any:
        """The value, or None. It must be of this kind, and what leads to it must be tables."""
        for length in range(1, len(key) + 1):
            value = lookup(self.table, key[:length])
            expected = kind if length == len(key) else dict
            if value is not None and not isinstance(value, expected):
                raise self.error(key[:length], f"{key[length - 1]} must be {_KINDS[expected]}")
        return lookup(self.table, key)

    def put(self, key: Key, value: Any) -> None:
        """Set a value. A table is merged into the one that is there."""
        present = self.get(key, dict if isinstance(value, dict) else object)
        if isinstance(value, dict) and (value or present is not None):
            # Plain values first: in TOML they stand above the sub-tables.
            for name in sorted(value, key=lambda name: isinstance(value[name], dict)):
                self.put((*key, name), value[name])
        elif present != value or type(present) is not type(value):
            if isinstance(present, dict) and self.syntax == "toml":
                self.remove(key)
            self._change(key, value)

    def remove(self, key: Key) -> None:
        parent = lookup(self.table, key[:-1])
        if isinstance(parent, dict) and key[-1] in parent:
            self._change(key, None)

    def error(self, key: Key, problem: str) -> ConfigError:
        try:
            return self._at(self._editor.line_of(self.text, key), problem)
        except Malformed as error:
            return self._at(error.line, str(error))

    def _change(self, key: Key, value: Any) -> None:
        expected = table = copy.deepcopy(self.table)
        for name in key[:-1]:
            table[name] = table.get(name) or {}
            table = table[name]
        try:
            if value is None:
                del table[key[-1]]
                text = self._editor.remove(self.text, key)
            else:
                table[key[-1]] = value
                text = self._editor.put(self.text, key, value)
        except Malformed as error:
            raise self._at(error.line, str(error)) from None
        try:
            result = self._editor.parse(text)
        except Malformed:
            result = None
        if result is None or _essence(result) != _essence(expected):
            raise self.error(key[:-1] or key, f"Cannot change {'.'.join(key)} as this is written")
        self.text, self.table = text, result

    def _at(self, line: int, problem: str) -> ConfigError:
        lines = self.text.split("\n")
        shown = quote(lines[min(line, len(lines)) - 1].strip(" \t\r"))
        return ConfigError(
            f"{self.path}:{line}: {problem} in {shown}; correct it and run this again"
        )


def _essence(value: Any) -> Any:
    """For comparing. Empty tables are left out: TOML's implicit ones go with their last key."""
    if not isinstance(value, dict):
        return repr(value)
    return {name: inner for name, item in value.items() if (inner := _essence(item))}


def _check_depth(value: object, allowed: int) -> None:
    if isinstance(value, dict | list):
        if not allowed:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, allowed - 1)
