"""Reading the specs on this host, ours and anyone's, as an engine would resolve them."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from hook import files
from hook.errors import quote

SIZE_LIMIT = 4 * files.MIB
_NAME = re.compile(r"[A-Za-z0-9]([\w.:-]*[A-Za-z0-9])?", re.ASCII)


@dataclass
class Listing:
    # The file that defines each device, by qualified name.
    devices: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Summary:
    names: list[str]
    # The host's files that every one of its devices needs.
    needs: list[str]


def survey(directories: Sequence[str]) -> Listing:
    """A later directory wins. A name in two files of one directory is lost altogether."""
    listing = Listing()
    needs: dict[str, list[str]] = {}
    conflicts = set()
    for directory in directories:
        here: dict[str, str] = {}
        for name in files.list_directory(directory):
            path = os.path.join(directory, name)
            if not name.endswith((".json", ".yaml")) or os.path.isdir(path):
                continue
            try:
                summary = summarise(files.read(path, SIZE_LIMIT))
            except (OSError, ValueError) as error:
                reason = error.strerror if isinstance(error, OSError) else error
                listing.problems.append(f"{path} is ignored: {reason}; mend or remove it")
                continue
            needs[path] = summary.needs
            for device in summary.names:
                if device in here:
                    conflicts.add(device)
                    listing.problems.append(
                        f"{here[device]} and {path} define the same devices, which hides those; "
                        "remove one"
                    )
                here[device] = path
        listing.devices |= here
    for device in conflicts:
        del listing.devices[device]
    for path in dict.fromkeys(listing.devices.values()):
        if missing := [needed for needed in needs[path] if not os.path.exists(needed)]:
            listing.problems.append(
                f"{path} names {missing[0]}, which is gone; generate it again, or remove it"
            )
    listing.problems = [*dict.fromkeys(listing.problems)]
    return listing


def summarise(data: bytes) -> Summary:
    """Raises ValueError for what is not a spec."""
    spec = _parse(data)
    kind = spec.get("kind") if isinstance(spec, dict) else None
    if not isinstance(kind, str) or "/" not in kind or not spec.get("cdiVersion"):
        raise ValueError("it needs a cdiVersion, and a kind like vendor.com/class")
    names = [device.get("name") for device in _tables(spec, "devices")]
    if not names or not all(isinstance(name, str) and _NAME.fullmatch(name) for name in names):
        raise ValueError("it needs devices, each with a name of letters, digits and _-.:")
    if len({*names}) < len(names):
        raise ValueError("it has one device name twice")
    edits = spec.get("containerEdits")
    needs = [mount.get("hostPath") for mount in _tables(edits, "mounts")]
    needs += [hook.get("path") for hook in _tables(edits, "hooks")]
    paths = [path for path in needs if isinstance(path, str) and path.startswith("/")]
    return Summary([f"{kind}={name}" for name in names], paths)


def _parse(data: bytes) -> Any:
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


def _tables(parent: object, key: str) -> list[dict[str, Any]]:
    items = parent.get(key) if isinstance(parent, dict) else None
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
