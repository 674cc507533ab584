"""TOML, edited one statement at a time.

tomlkit spells values and edits within a statement. Given a whole file it would regroup tables
that stand apart from their siblings, as appended ones do.
"""

from __future__ import annotations

import re
import tomllib
from typing import Any, NamedTuple

import tomlkit

from hook.engines.edit import Key, Malformed, Table, nested, newline_of

_NAME = r"""[ \t]*(?:[A-Za-z0-9_-]+|"(?:[^"\\]|\\.)*"|'[^']*')[ \t]*"""
_START = re.compile(rf"[ \t]*(\[*)({_NAME}(?:\.{_NAME})*)")
_TOKEN = re.compile(
    r'''"""(?:[^\\]|\\.)*?"{3,5}|"(?:[^"\\]|\\.)*"'''
    r"""|'''.*?'{3,5}|'[^']*'|#[^\n]*|[][{}\n]""",
    re.DOTALL,
)


class _Statement(NamedTuple):
    text: str
    table: Key  # The table that it stands in, or opens.
    key: Key | None  # In full. None for a comment or a blank line.
    is_header: bool = False

    def is_under(self, key: Key) -> bool:
        return self.key is not None and self.key[: len(key)] == key

    def holds(self, key: Key) -> bool:
        """Whether this assigns `key`, or an inline table on the way to it."""
        return self.key is not None and not self.is_header and key[: len(self.key)] == self.key


def parse(text: str) -> Table:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        problem, _, position = str(error).partition(" (at ")
        line = re.match(r"line (\d+)", position)
        raise Malformed(int(line[1]) if line else text.rstrip().count("\n") + 1, problem) from None


def line_of(text: str, key: Key) -> int:
    line = 1
    for statement in _split(text):
        if statement.holds(key) or statement.is_under(key):
            return line
        line += statement.text.count("\n")
    return 1


def put(text: str, key: Key, value: Any) -> str:
    """Set one value. A table that is not empty is set by putting each of its values."""
    newline = newline_of(text)
    statements = _split(text)
    pieces = [statement.text for statement in statements]
    for index, statement in enumerate(statements):
        if statement.holds(key):
            pieces[index] = _edit_within(statement, key, value)
            return "".join(pieces)
    index, lines = _addition(statements, key, value)
    if index and not pieces[index - 1].endswith("\n"):
        pieces[index - 1] += newline
    pieces.insert(index, "".join(line + newline for line in lines))
    return "".join(pieces)


def remove(text: str, key: Key) -> str:
    """Comments stay. A table's header goes with the blank line above it."""
    kept: list[str] = []
    for statement in _split(text):
        if statement.is_under(key):
            if statement.is_header:
                _drop_blank_line(kept)
        elif statement.holds(key):
            kept.append(_edit_within(statement, key, None))
        else:
            kept.append(statement.text)
    return "".join(kept)


def headers(text: str) -> set[Key]:
    return {statement.table for statement in _split(text) if statement.is_header}


def drop_idle_headers(text: str, candidates: set[Key]) -> str:
    """Remove those of these headers that have no key below them."""
    statements = _split(text)
    idle = candidates - {each.table for each in statements if each.key and not each.is_header}
    kept: list[str] = []
    for statement in statements:
        if statement.is_header and statement.table in idle:
            _drop_blank_line(kept)
        else:
            kept.append(statement.text)
    return "".join(kept)


def _drop_blank_line(lines: list[str]) -> None:
    if lines and not lines[-1].strip():
        lines.pop()


def _addition(statements: list[_Statement], key: Key, value: Any) -> tuple[int, list[str]]:
    """Where a new key goes, and its lines."""
    gap = [""] if statements else []
    if value == {}:
        return len(statements), [*gap, f"[{_spell(key)}]"]
    parent = key[:-1]
    for index, statement in reversed(list(enumerate(statements))):
        # Its table is open here, by a header or by dotted keys.
        if statement.is_under(parent) and parent[: len(statement.table)] == statement.table:
            margin = statement.text[: len(statement.text) - len(statement.text.lstrip())]
            margin += "  " if statement.is_header and margin else ""
            return index + 1, [margin + _assignment(key[len(statement.table) :], value)]
    if not parent:
        return 0, [_assignment(key, value)]
    return len(statements), [*gap, f"[{_spell(parent)}]", _assignment(key[-1:], value)]


def _edit_within(statement: _Statement, key: Key, value: Any) -> str:
    """Set a key in an assignment, or remove it if `value` is None."""
    assert statement.key is not None
    left = _START.match(statement.text)
    assert left is not None
    # Under a plain name, since tomlkit would respell a dotted one.
    document = tomlkit.parse("x" + statement.text[left.end() :])
    rest = ("x", *key[len(statement.key) :])
    table: Any = document
    while len(rest) > 1 and isinstance(table.get(rest[0]), dict):
        table, rest = table[rest[0]], rest[1:]
    if value is not None:
        table[rest[0]] = _inline(nested(rest[1:], value))
    elif len(rest) == 1:
        table.pop(rest[0], None)
    return left[0] + document.as_string()[1:]


def _assignment(key: Key, value: Any) -> str:
    return f"{_spell(key)} = {_inline(value).as_string()}"


def _inline(value: Any) -> Any:
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({name: _inline(item) for name, item in value.items()})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(_inline, value))
        return array
    return tomlkit.item(value)


def _spell(key: Key) -> str:
    return ".".join(tomlkit.key(name).as_string() for name in key)


def _split(text: str) -> list[_Statement]:
    """The statements of valid TOML, which join to give the text back."""
    ends = []
    depth = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if token[0] == "\n" and not depth:
            ends.append(token.end())
    statements = []
    table: Key = ()
    for start, end in zip([0, *ends], [*ends, len(text)], strict=True):
        piece = text[start:end]
        if not (match := _START.match(piece)):
            statements += [_Statement(piece, table, None)] if piece else []
        elif match[1]:
            table = _parse_key(match[2])
            statements.append(_Statement(piece, table, table, is_header=True))
        else:
            statements.append(_Statement(piece, table, table + _parse_key(match[2])))
    return statements


def _parse_key(spelled: str) -> Key:
    names = []
    table = tomllib.loads(f"{spelled} = 0")
    while table:
        ((name, table),) = table.items()
        names.append(name)
    return tuple(names)
