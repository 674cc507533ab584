"""From the bytes of config.toml to settings, with errors that name the line and the key."""

import difflib
import json
import re
import tomllib
from collections.abc import Iterator
from typing import Any

from hook.config.schema import KEYS
from hook.errors import ConfigError, quote

MAX_WARNINGS = 50
_TABLES = {key[: dot.start()] for key in KEYS for dot in re.finditer(r"\.", key)}
_PASTED_SPACES = {0xA0: " ", 0x200B: "", 0xFEFF: ""}


def decode(data: bytes, path: str) -> str:
    """The text of a file as editors save it: with a BOM, in UTF-16, with any line ending."""
    try:
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not text", "save it as UTF-8") from None
    return re.sub(r"\r+\n?", "\n", text).translate(_PASTED_SPACES)


def parse(data: bytes, path: str) -> dict[str, Any]:
    """The settings that differ from the defaults, and `warnings`."""
    text = decode(data, path)
    settings: dict[str, Any] = {}
    warnings: list[str] = []
    for key, value in _flatten(load_toml(text, path)):
        if key in KEYS:
            try:
                checked = KEYS[key].check(value)
            except ValueError as expected:
                raise ConfigError(
                    f"{path}:{line_of(key, text)}: {key} is {quote(value)}",
                    f"it must be {expected}",
                ) from None
            if KEYS[key].setting and (checked != "" or key == "gpuhook.store"):
                settings[KEYS[key].setting] = checked
            continue
        if len(warnings) == MAX_WARNINGS:
            raise ConfigError(f"{path}: over {MAX_WARNINGS} unknown keys", "is it the right file?")
        where = f"{path}:{line_of(key, text)}"
        if key in _TABLES:
            raise ConfigError(f"{where}: {key} must be a table, written as [{key}]")
        problem = f"{where}: unknown key {quote(key)}"
        meant = _likely_meaning(key)
        advice = f"did you mean {meant}?" if meant else "remove it"
        # NVIDIA's tables gain keys in every release, and its tools ignore those they don't know.
        # A known key in the wrong table is refused, since it may be one that restricts access.
        misplaced = meant.rpartition(".")[2] == key.rpartition(".")[2]
        if key.startswith("gpuhook.") or misplaced:
            raise ConfigError(problem, advice)
        warnings.append(f"{problem} is ignored; {advice}")
    return {**settings, "warnings": warnings}


def load_toml(text: str, path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply", "flatten it") from None
    except ValueError as error:
        lines = text.rstrip().split("\n")
        problem, _, position = str(error).partition(" (at ")
        found = re.match(r"line (\d+)", position)
        number = min(int(found[1]), len(lines)) if found else len(lines)
        raise ConfigError(
            f"{path}:{number}: {problem} in {quote(lines[number - 1].strip())}",
            "correct this line's TOML",
        ) from None


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in table.items():
        key = prefix + name
        if isinstance(value, dict) and key not in KEYS and key.count(".") < 4:
            yield from _flatten(value, f"{key}.")
        else:
            yield key, value


def _likely_meaning(key: str) -> str:
    """The known key that `key` resembles, as its table and name."""
    name = key.rpartition(".")[2]
    same_name = [known for known in KEYS if known.rpartition(".")[2] == name]
    if len(same_name) == 1:
        return same_name[0]
    close = difflib.get_close_matches(key[:200], KEYS, n=1, cutoff=0.88)
    return close[0] if close and close[0] not in same_name else ""


def line_of(key: str, text: str) -> int:
    """tomllib keeps no positions. An inline table's keys get the line where it starts."""
    table = ""
    best = (0, 1)
    for number, line in enumerate(text.split("\n"), 1):
        bare = re.sub(r"""[\s"']""", "", line.partition("#")[0].partition("=")[0])
        if bare.startswith("["):
            table = f"{bare.strip('[]')}."
            defined = table
        else:
            defined = f"{table}{bare}."
        if bare and f"{key}.".startswith(defined) and len(defined) > best[0]:
            best = (len(defined), number)
    return best[1]
