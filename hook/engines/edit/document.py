"""A configuration file in memory. Each change is checked by parsing the result."""

import copy
import json
import re
import tomllib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, Literal

import tomlkit
from tomlkit.exceptions import TOMLKitError

from hook.config import parse
from hook.engines.edit import Key, Table, lookup
from hook.errors import ConfigError, quote

Syntax = Literal["json", "toml"]
_KINDS = {dict: "a table of keys", list: "a list", str: "text in quotes", int: "a whole number"}
_MAX_DEPTH = 64


class Document:
    def __init__(self, path: str, data: bytes | None, syntax: Syntax) -> None:
        self.path = path
        self.syntax = syntax
        self.source = data
        self._encoding = json.detect_encoding(data or b"")
        self._repeated: list[str] = []
        try:
            text = (data or b"").decode(self._encoding, "surrogateescape")
            self._has_crlf = 0 < text.count("\r\n") == text.count("\n")
            self.text = self._source_text = text.replace("\r\n", "\n") if self._has_crlf else text
            self.table = self._load_json() if syntax == "json" else parse.load_toml(self.text, path)
            _check_depth(self.table, _MAX_DEPTH)
        except (ValueError, RecursionError):
            raise ConfigError(
                f"{path} is not a {syntax.upper()} configuration", "mend it"
            ) from None

    def to_bytes(self) -> bytes:
        if self.text == self._source_text:
            return self.source or b""
        text = self.text.replace("\n", "\r\n") if self._has_crlf else self.text
        return text.encode(self._encoding, "surrogateescape")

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
        """Comments stay, which in TOML belong to whichever table is above them."""
        parent = lookup(self.table, key[:-1])
        if not isinstance(parent, dict) or key[-1] not in parent:
            return
        if isinstance(parent[key[-1]], dict) and self.syntax == "toml":
            for name in parent[key[-1]]:
                self.remove((*key, name))
            self.drop_idle_headers([key])
        if lookup(self.table, key) is not None or self.syntax == "json":
            self._change(key, None)

    def headers(self) -> set[Key]:
        """The tables that have a [header] line."""
        return {*filter(None, map(_header, self.text.split("\n")))}

    def drop_idle_headers(self, candidates: Collection[Key]) -> None:
        """Remove those of these headers that have no key below them, each with one blank line."""
        for line in self.text.split("\n"):
            if _header(line) in candidates:
                header, blank = rf"^{re.escape(line)}(\n|\Z)", r"(^[ \t]*\n)"
                pattern = f"(?m){blank}{header}|{header}{blank}?"
                self._adopt(re.sub(pattern, "", self.text, count=1), self.table)

    def error(self, key: Key, problem: str) -> ConfigError:
        if self.syntax == "toml":
            return self._at(parse.line_of(".".join(key), self.text), problem)
        position = 0
        for name in key:
            position = max(self.text.find(json.dumps(name), position + 1), position)
        return self._at(self.text.count("\n", 0, position) + 1, problem)

    def _load_json(self) -> Table:
        def table_of(pairs: list[tuple[str, Any]]) -> Table:
            # Of two plain values the last counts, so the first may go. Go merges two tables.
            tables = Counter(name for name, value in pairs if isinstance(value, dict))
            self._repeated += [name for name, count in tables.items() if count > 1]
            return dict(pairs)

        def refuse(word: str) -> None:
            # Python takes these, and Go does not.
            raise json.JSONDecodeError(f"{word} is not JSON", self.text, self.text.find(word))

        text = self.text if self.text.strip(" \t\r\n") else "{}"
        try:
            table = json.loads(text, object_pairs_hook=table_of, parse_constant=refuse)
        except json.JSONDecodeError as error:
            raise self._at(error.lineno, error.msg.removesuffix(" at")) from None
        if not isinstance(table, dict):
            blank_lines = text[: len(text) - len(text.lstrip())].count("\n")
            raise self._at(blank_lines + 1, "Expecting an object in { }")
        return table

    def _change(self, key: Key, value: Any) -> None:
        for name in self._repeated:  # Writing the file anew would lose one of the two.
            raise self.error((name, name), f"A second {json.dumps(name)}")
        expected = copy.deepcopy(self.table)
        _assign(expected, key, value)
        spellings = self._as_json(expected) if self.syntax == "json" else self._as_toml(key, value)
        if not any(self._adopt(text, expected) for text in spellings):
            raise self.error(key[:-1] or key, f"Cannot change {'.'.join(key)} as this is written")

    def _as_json(self, table: Table) -> Iterator[str]:
        margin = re.search(r'\n([ \t]*)"', self.text)
        indent = margin[1] if margin else None if self.table else "    "
        ending = self.text[len(self.text.rstrip()) :] if self.text.strip() else "\n"
        with suppress(ValueError):
            is_ascii = self.text.isascii()
            yield json.dumps(table, indent=indent, ensure_ascii=is_ascii, allow_nan=False) + ending

    def _as_toml(self, key: Key, value: Any) -> Iterator[str]:
        """Ways to write the change, the neatest first."""
        text = self.text if self.text.endswith("\n") or not self.text else f"{self.text}\n"
        is_plain = value is not None and not isinstance(value, dict)
        if is_plain and len(key) == 1 and all(isinstance(one, dict) for one in self.table.values()):
            yield _assignment(key, value) + text  # Not between a table and the comment above it.
        with suppress(TOMLKitError, ValueError, LookupError):
            document = tomlkit.parse(text)
            _assign(document, key, value)
            yield document.as_string()
        # Among dotted keys, tomlkit may put a new table where it swallows the keys below it.
        if value == {}:
            yield f"{text}\n[{_dotted(key)}]\n"
        elif is_plain:
            yield f"{text}\n[{_dotted(key[:-1])}]\n{_assignment(key[-1:], value)}"
            for line in text.split("\n"):
                if (table := _header(line)) and key[: len(table)] == table != key:
                    added = _assignment(key[len(table) :], value)
                    yield text.replace(f"{line}\n", f"{line}\n{added}", 1)
            yield _assignment(key, value) + text

    def _adopt(self, text: str, expected: Table) -> bool:
        """Take the new text, provided that it means what it should."""
        try:
            table = json.loads(text) if self.syntax == "json" else tomllib.loads(text)
        except ValueError:
            return False
        if _essence(table) != _essence(expected):
            return False
        self.text, self.table = text, table
        return True

    def _at(self, line: int, problem: str) -> ConfigError:
        lines = self.text.split("\n")
        shown = quote(lines[min(line, len(lines)) - 1].strip(" \t\r"))
        return ConfigError(
            f"{self.path}:{line}: {problem} in {shown}", "correct it and run this again"
        )


def _assign(table: Any, key: Key, value: Any) -> None:
    """Set a key, or with None delete it. Tables that are missing on the way are made."""
    name, *rest = key
    if rest and isinstance(table.get(name), dict):
        _assign(table[name], key[1:], value)
    elif value is None:
        del table[name]
    else:
        for inner in reversed(rest):
            value = {inner: value}
        table[name] = value


def _dotted(key: Key) -> str:
    return ".".join(tomlkit.key(name).as_string() for name in key)


def _assignment(key: Key, value: Any) -> str:
    return f"{_dotted(key)} = {tomlkit.item(value).as_string()}\n"


def _header(line: str) -> Key:
    try:
        table = tomllib.loads(line.strip()) if re.match(r"\s*\[[^[]", line) else {}
    except ValueError:
        return ()
    key: Key = ()
    while table:
        ((name, table),) = table.items()
        key += (name,)
    return key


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
