"""The install record: what each file held before, and what we wrote. It is saved before an edit."""

import base64
import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from hook import files
from hook.engines import disk
from hook.engines.disk import Content, Link
from hook.engines.edit.undo import Runtimes
from hook.errors import ConfigError

FORMAT = 1
SYSTEM_DIRECTORY = "/var/lib/gpuhook"
# A "whole" file is ours from end to end. In JSON and TOML, only some keys are.
Kind = Literal["json", "toml", "whole", "link"]


@dataclass(frozen=True)
class Entry:
    kind: Kind
    original: Content
    # Each of these is the original and our part, with nothing else. The last is the newest.
    written: tuple[Content, ...]
    runtimes: Runtimes | None = None


@dataclass(frozen=True)
class Installed:
    """One engine's share of the record."""

    entries: dict[str, Entry] = field(default_factory=dict)
    config_file: str = ""
    # True from before the first write until the engine has answered.
    in_progress: bool = False
    # The engine's process, while it still runs on the old configuration.
    stale_process: str = ""
    must_restart: bool = False
    unit: str = ""
    # From a --set-as-default to a --restore-default. The files cannot tell ours from the user's.
    holds_default: bool = False
    # Uninstalled, but `stale_process` may still call the shim.
    is_leaving: bool = False
    # The hooks.d entries that someone asked for, which a plain install leaves. Stored only if any.
    asked_hooks: list[str] = field(default_factory=list)


class InstallRecord:
    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.path = f"{directory}/install.json"
        self.parts: dict[str, Installed] = {}
        self.made_directories: list[str] = []
        try:
            document = json.loads(files.read(self.path, 64 * files.MIB))
            if document["format"] != FORMAT:
                raise ConfigError(f"{self.path} is from a newer gpuhook", "use that one")
            self.parts = {name: _load_part(**part) for name, part in document["parts"].items()}
            self.made_directories = [os.fspath(path) for path in document["made_directories"]]
        except FileNotFoundError:
            pass
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise ConfigError(
                f"{self.path} is damaged",
                "restore it, or move it away and undo gpuhook's edits by hand",
            ) from None

    @property
    def installed(self) -> dict[str, Installed]:
        return {name: part for name, part in self.parts.items() if not part.is_leaving}

    def save(self, name: str, part: Installed | None) -> None:
        if part is None:
            self.parts.pop(name, None)
            self._remove_empty_directories()
        else:
            self.parts[name] = part
        if not self.parts:
            disk.write(self.path, None, is_link=False)
            return
        document = {
            "format": FORMAT,
            "parts": {name: _dump_part(part) for name, part in self.parts.items()},
            "made_directories": self.made_directories,
        }
        # Only for its owner: an engine's configuration may hold a registry's password.
        disk.write(self.path, json.dumps(document, indent=1).encode(), is_link=False, mode=0o600)

    def _remove_empty_directories(self) -> None:
        for directory in sorted(self.made_directories, reverse=True):
            with suppress(OSError):
                os.rmdir(directory)
                self.made_directories.remove(directory)


def default_directory() -> str:
    if os.geteuid() == 0:
        return SYSTEM_DIRECTORY
    return f"{os.environ.get('XDG_STATE_HOME') or os.path.expanduser('~/.local/state')}/gpuhook"


def _dump_part(part: Installed) -> dict[str, Any]:
    entries = {
        path: {
            "kind": entry.kind,
            "original": _dump_content(entry.original),
            "written": [*map(_dump_content, entry.written)],
            "runtimes": entry.runtimes and asdict(entry.runtimes),
        }
        for path, entry in part.entries.items()
    }
    stored = {**vars(part), "entries": entries}
    if not part.asked_hooks:
        del stored["asked_hooks"]
    return stored


def _load_part(entries: dict[str, Any], **rest: Any) -> Installed:
    return Installed({path: _load_entry(**entry) for path, entry in entries.items()}, **rest)


def _load_entry(kind: Kind, original: Any, written: list[Any], runtimes: Any) -> Entry:
    if not written or kind not in ("json", "toml", "whole", "link"):
        raise ValueError
    keys = runtimes and Runtimes(**{name: tuple(key) for name, key in runtimes.items()})
    return Entry(kind, _load_content(original), tuple(map(_load_content, written)), keys)


def _dump_content(content: Content) -> dict[str, str] | None:
    if isinstance(content, Link):
        return {"link": content.target}
    return None if content is None else {"base64": base64.b64encode(content).decode()}


def _load_content(stored: dict[str, str] | None) -> Content:
    if stored is None:
        return None
    if "link" in stored:
        return Link(stored["link"])
    return base64.b64decode(stored["base64"], validate=True)
