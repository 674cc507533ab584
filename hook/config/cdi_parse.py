"""From a file's bytes to a CDI spec, as strictly as engines read one."""

import json
import os
import re
from typing import Any

import yaml

from hook import files
from hook.config.cdi_specs import SpecFile, is_at_our_place, is_untouched
from hook.config.settings import CDI_KIND
from hook.errors import quote

SIZE_LIMIT = 4 * files.MIB
_NAME = re.compile(r"[A-Za-z0-9]([\w.:-]*[A-Za-z0-9])?", re.ASCII)
_VERSIONS = (*(f"0.{minor}.0" for minor in range(1, 9)), "1.0.0", "1.1.0")
_STAGES = (
    "prestart",
    "createRuntime",
    "createContainer",
    "startContainer",
    "poststart",
    "poststop",
)
# A list holds its items' shape, and `object` is a part that gpuhook does not look into.
_EDITS = {
    "env": [str],
    "deviceNodes": [
        dict.fromkeys(("path", "hostPath", "type", "permissions"), str)
        | dict.fromkeys(("major", "minor", "fileMode", "uid", "gid"), int)
    ],
    "hooks": [{"hookName": str, "path": str, "args": [str], "env": [str], "timeout": int}],
    "mounts": [{"hostPath": str, "containerPath": str, "options": [str], "type": str}],
    "additionalGids": [int],
    "intelRdt": object,
    "netDevices": object,
}
_SPEC = {
    "cdiVersion": str,
    "kind": str,
    "annotations": object,
    "devices": [{"name": str, "annotations": object, "containerEdits": _EDITS}],
    "containerEdits": _EDITS,
}


def read(path: str) -> SpecFile:
    try:
        return parse(files.read(path, SIZE_LIMIT), path)
    except OSError as error:
        # It may be the one that withholds GPUs.
        return SpecFile(
            path,
            CDI_KIND if "nvidia" in path.rpartition("/")[2] else "",
            problem=str(error.strerror),
        )


def parse(data: bytes, path: str) -> SpecFile:
    is_published = is_at_our_place(path) and is_untouched(os.fsdecode(data))
    try:
        spec = _shaped(_load(data), _SPEC, "the spec")
        kind, listed = spec.get("kind", ""), spec.get("devices", [])
        if "/" not in kind or spec.get("cdiVersion", "").removeprefix("v") not in _VERSIONS:
            raise ValueError(
                f"it needs a cdiVersion up to {_VERSIONS[-1]}, and a kind like vendor.com/class"
            )
        devices = {device.get("name", ""): device.get("containerEdits", {}) for device in listed}
        if not devices or not all(map(_NAME.fullmatch, devices)):
            raise ValueError("it needs devices, each with a name of letters, digits and _-.:")
        if len(devices) < len(listed):
            raise ValueError("it has one device name twice")
        if not all(any(edits.values()) for edits in devices.values()):
            raise ValueError("each device needs containerEdits")
        for edits in (spec.get("containerEdits", {}), *devices.values()):
            _check(edits)
    except ValueError as error:
        seems_ours = re.search(
            rb"(?<![\w.-])nvidia\.com\\?/gpu(?![\w.-])", data.replace(b"\0", b"")
        )
        return SpecFile(path, CDI_KIND if seems_ours else "", {}, {}, str(error), is_published)
    return SpecFile(path, kind, devices, spec.get("containerEdits", {}), "", is_published)


def _load(data: bytes) -> Any:
    try:
        if data.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
            return json.loads(data)
        # Every scalar as text: a device may well be named 0 or 1:0.
        return yaml.load(data, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line}: {quote(error.problem)}") from None
    except (yaml.YAMLError, UnicodeError, RecursionError):
        raise ValueError("it is neither YAML nor JSON") from None


def _shaped(value: Any, shape: Any, name: str) -> Any:
    """`value` with its numbers as numbers, and without its empty fields."""
    if isinstance(shape, dict) and isinstance(value, dict):
        for unknown in (key for key in value if key not in shape):
            raise ValueError(f"{name} has the unknown field {quote(unknown)}")
        present = {key: item for key, item in value.items() if item not in (None, "", "null", "~")}
        return {key: _shaped(item, shape[key], key) for key, item in present.items()}
    if isinstance(shape, list) and isinstance(value, list):
        return [_shaped(item, shape[0], f"an item of {name}") for item in value]
    if shape is object:
        return bool(value)
    if shape is str and isinstance(value, str):
        return value
    if shape is int and re.fullmatch(r"0[ox]?[0-9a-f]{1,11}|\d{1,10}", text := str(value)):
        return int(text, 8 if text[0] == "0" and text.isdigit() else 0)
    raise ValueError(f"{name} cannot be {quote(value)}")


def _check(edits: dict[str, Any]) -> None:
    if not all(entry.find("=") > 0 for entry in edits.get("env", ())):
        raise ValueError("each item of env must be NAME=VALUE")
    for node in edits.get("deviceNodes", ()):
        if (
            "path" not in node
            or node.get("type", "c") not in ("b", "c", "u", "p")
            or node.get("permissions", "").strip("rwm")
        ):
            raise ValueError(
                "a node needs a path, a type of b, c, u or p, and permissions from rwm"
            )
    if not all(
        hook.get("hookName") in _STAGES and "path" in hook for hook in edits.get("hooks", ())
    ):
        raise ValueError(f"a hook needs a path, and a hookName of {', '.join(_STAGES)}")
    if not all("hostPath" in one and "containerPath" in one for one in edits.get("mounts", ())):
        raise ValueError("a mount needs a hostPath and a containerPath")
