"""From the bytes of config.toml to settings, with errors that name the line and the key."""

import difflib
import json
import re
import tomllib
from collections.abc import Iterator
from typing import Any

from hook.config.schema import KEYS
from hook.config.settings import Config
from hook.errors import ConfigError, quote
from hook.record import plain

MAX_WARNINGS = 50
_TABLES = {key[: dot.start()] for key in KEYS for dot in re.finditer(r"\.", key)}
_HARDENING = "accept-nvidia-visible-devices-envvar-when-unprivileged"
_LEAST_LIKENESS = 0.82
_MAY_BE_EMPTY = ("store", "cuda_compat_mode")
# Another value of these may give more or less, so a stray one can be neither obeyed nor ignored.
_CHOOSE_SPECS = ("default_kind", "spec_dirs")
_PASTED_SPACES = {0xA0: " ", 0x200B: "", 0xFEFF: ""}


def decode(data: bytes, path: str) -> str:
    """The text of a file as editors save it: with a BOM, in UTF-16, with any line ending."""
    try:
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not text", "save it as UTF-8") from None
    return re.sub(r"\r+\n?", "\n", text).translate(_PASTED_SPACES)


def parse(data: bytes, path: str, is_in_force: bool = True) -> dict[str, Any]:
    """The settings that the file has, with their `origins`, and `warnings`.

    Of a file that is not in force, only the keys that restrict or steer are looked at.
    """
    text = decode(data, path)
    settings: dict[str, Any] = {}
    origins: dict[str, tuple[str, int]] = {}
    warnings: list[str] = []
    entries = [*_flatten(load_toml(text, path))]
    if sum(key not in KEYS for key, _ in entries) > MAX_WARNINGS:
        raise ConfigError(f"{path}: over {MAX_WARNINGS} unknown keys", "is it the right file?")
    # A stray key may tighten what the right one says, so it comes after.
    for key, value in sorted(entries, key=lambda entry: entry[0] not in KEYS):
        line = line_of(key, text)
        if key in _TABLES:
            raise ConfigError(f"{path}:{line}: {key} must be a table", f"write it as [{key}]")
        if key in KEYS:
            known = KEYS[key]
            if not (is_in_force or known.stricter or known.steers):
                continue
            checked = _checked(key, key, value, f"{path}:{line}")
            if known.setting and (checked != "" or known.setting in _MAY_BE_EMPTY):
                settings[known.setting], origins[known.setting] = checked, (path, line)
            continue
        problem, meant = f"{path}:{line}: unknown key {quote(key)}", _likely_meaning(key)
        if (tighter := _tightening(meant, key, value, f"{path}:{line}", settings)) is None:
            warnings.append(
                f"{problem} is ignored; {f'did you mean {meant}?' if meant else 'remove it'}"
            )
        else:
            settings[KEYS[meant].setting], origins[KEYS[meant].setting] = tighter, (path, line)
            warnings.append(f"{problem} is read as {meant}, since that restricts; correct it")
    return {**settings, "origins": origins, "warnings": warnings}


def _checked(known: str, key: str, value: object, where: str) -> Any:
    try:
        return KEYS[known].check(value)
    except ValueError as expected:
        raise ConfigError(f"{where}: {key} is {quote(value)}", f"it must be {expected}") from None


def _tightening(meant: str, key: str, value: object, where: str, settings: dict[str, Any]) -> Any:
    """What a misplaced or misspelt key makes of the setting that it means, or None if no less."""
    if not meant:
        return None
    setting, stricter = KEYS[meant].setting, KEYS[meant].stricter
    if not stricter and setting not in _CHOOSE_SPECS:
        return None
    default = getattr(Config, setting)
    so_far, checked = plain(settings.get(setting, default)), _checked(meant, key, value, where)
    if stricter:
        return None if (tighter := stricter(so_far, checked)) == so_far else tighter
    if checked != so_far:
        raise ConfigError(f"{where}: unknown key {quote(key)}", f"did you mean {meant}?")
    return None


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
    """The known key that `key` resembles: by its name, and among namesakes by its table."""

    def letters(dotted: str) -> str:
        return re.sub(r"[\W_]", "", dotted.rpartition(".")[2][:200].lower())

    def likeness(one: str, other: str) -> float:
        return difflib.SequenceMatcher(None, one, other).ratio()

    name = letters(key)
    if "unpriv" in name or "nonpriv" in name:
        return _HARDENING
    score, _, best = max(
        (likeness(name, letters(known)), likeness(key[:200], known), known) for known in KEYS
    )
    return best if score >= _LEAST_LIKENESS else ""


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
