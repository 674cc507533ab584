"""The host's files as they would be after some edits. With none, as they are."""

import glob
import os
from collections.abc import Mapping
from fnmatch import fnmatch

from hook import programs
from hook.engines import disk
from hook.engines.daemons import Process
from hook.engines.disk import Content, Link
from hook.engines.edit.document import Document, Syntax


class View:
    def __init__(self, results: Mapping[str, Content] | None = None) -> None:
        self._results = {place(path): content for path, content in (results or {}).items()}

    def data(self, path: str) -> bytes | None:
        if place(path) not in self._results:
            return disk.read_file(path)
        content = self._results[place(path)]
        return content if isinstance(content, bytes) else None

    def read(self, path: str, syntax: Syntax) -> Document:
        return Document(path, self.data(path), syntax)

    def list(self, directory: str, pattern: str) -> tuple[str, ...]:
        real = os.path.realpath(directory)
        names = {*glob.glob(pattern, root_dir=directory)}
        for path, content in self._results.items():
            parent, name = os.path.split(path)
            if parent == real and fnmatch(name, pattern):
                names = names - {name} if content is None else names | {name}
        return tuple(f"{directory}/{name}" for name in sorted(names))

    def find(self, name: str, caller: Process | None = None) -> str:
        """The program that `caller`, or else any service, would take this name for; or ""."""
        directories = caller.search_path() if caller else programs.FALLBACK_PATH.split(":")
        for path in [name] if "/" in name else [f"{one}/{name}" for one in directories]:
            if place(path) in self._results:
                if isinstance(self._results[place(path)], Link):
                    return path
            elif programs.find(path):
                return path
        return ""


def place(path: str) -> str:
    """Where a link itself is, whichever way leads to its directory."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
