"""JSON, edited by splicing its text."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from hook.engines.edit import Key, Malformed, Table, nested, newline_of

_SPACE = " \t\r\n"
_GAP = re.compile(r"[ \t\r\n,:]*")
_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]|\\.)*"|(NaN|Infinity)')
_decode = json.JSONDecoder().raw_decode


class _Member(NamedTuple):
    name: str
    start: int
    value_start: int
    end: int


def parse(text: str) -> Table:
    if not text.strip(_SPACE):
        return {}
    try:
        table = json.loads(text)
    except json.JSONDecodeError as error:
        raise Malformed(error.lineno, error.msg.removesuffix(" at")) from None
    # Python takes these, and Go does not.
    for match in _STRING_OR_CONSTANT.finditer(text):
        if match[1]:
            raise Malformed(_line_at(text, match.start()), f"{match[1]} is not JSON")
    if not isinstance(table, dict):
        raise Malformed(_line_at(text, _skip(text, 0)), "Expecting an object in { }")
    return table


def line_of(text: str, key: Key) -> int:
    _, members, index, _ = _descend(text, key)
    return 1 if index is None else _line_at(text, members[index].start)


def put(text: str, key: Key, value: Any) -> str:
    newline = newline_of(text)
    if not text.strip(_SPACE):
        text = "{}" + newline
    opening, members, index, rest = _descend(text, key)
    step = _indent_step(text)

    def spelled(content: Any, margin: str) -> str:
        return json.dumps(content, indent=step).replace("\n", newline + margin)

    if index is not None:
        member = members[index]
        content = spelled(nested(rest[1:], value), _margin(text, member.start))
        return text[: member.value_start] + content + text[member.end :]
    if members:
        last = members[-1]
        margin = _margin(text, last.start)
        own_line = "\n" in text[len(text[: last.start].rstrip(_SPACE)) : last.start]
        start = end = last.end
        before, after = "," + (newline + margin if own_line else " "), ""
    else:
        outer = _margin(text, opening)
        margin = outer + (step or "")
        start, end = opening + 1, _skip(text, opening + 1)
        before, after = (newline + margin, newline + outer) if step else ("", "")
    added = f"{json.dumps(rest[0])}: {spelled(nested(rest[1:], value), margin)}"
    return text[:start] + before + added + after + text[end:]


def remove(text: str, key: Key) -> str:
    opening, members, index, rest = _descend(text, key)
    if index is None or len(rest) > 1:
        return text
    if index:
        start, end = members[index - 1].end, members[index].end
    elif len(members) > 1:
        start, end = members[0].start, members[1].start
    else:
        start, end = opening + 1, _skip(text, members[0].end)
    return text[:start] + text[end:]


def _descend(text: str, key: Key) -> tuple[int, list[_Member], int | None, Key]:
    """The deepest object on the way to `key`: its brace, its members, which one `key` goes on
    to, and what is left of `key` there."""
    opening = _skip(text, 0)
    while True:
        members = _members(text, opening)
        found = [index for index, member in enumerate(members) if member.name == key[0]]
        if len(found) > 1:
            line = _line_at(text, members[found[1]].start)
            raise Malformed(line, f"A second {json.dumps(key[0])}")
        if not found or len(key) == 1 or text[members[found[0]].value_start] != "{":
            return opening, members, found[0] if found else None, key
        opening, key = members[found[0]].value_start, key[1:]


def _members(text: str, opening: int) -> list[_Member]:
    members = []
    end = opening + 1
    while text[(start := _skip(text, end)) : start + 1] == '"':
        name, end = _decode(text, start)
        value_start = _skip(text, end)
        _, end = _decode(text, value_start)
        members.append(_Member(name, start, value_start, end))
    return members


def _skip(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _margin(text: str, position: int) -> str:
    line = text[text.rfind("\n", 0, position) + 1 : position]
    return line[: len(line) - len(line.lstrip(" \t"))]


def _indent_step(text: str) -> str | None:
    """None for a file that is written on one line."""
    members = _members(text, _skip(text, 0))
    if members and "\n" not in text.strip(_SPACE):
        return None
    return (_margin(text, members[0].start) if members else "") or "    "


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
