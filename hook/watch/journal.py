"""Following events.jsonl, which every gpuhook process appends to and any of them may rotate."""

import io
import os
from collections.abc import Iterator
from typing import Any

from hook import jsonio, log

LINE_LIMIT = 1 << 16


def parse(line: bytes) -> dict[str, Any] | None:
    try:
        event = jsonio.loads(line)
    except ValueError:
        return None
    is_known = isinstance(event, dict) and event.get("format") == log.FORMAT
    return event if is_known and isinstance(event.get("kind"), str) else None


class _Tail:
    def __init__(self, path: str) -> None:
        self.file = io.BufferedReader(io.FileIO(os.open(path, os.O_RDONLY | os.O_NONBLOCK)))
        self.status = os.fstat(self.file.fileno())
        self._partial = b""

    def events(self) -> Iterator[dict[str, Any]]:
        if os.fstat(self.file.fileno()).st_size < self.file.tell():
            self.file.seek(0)
            self._partial = b""
        while piece := self.file.readline(LINE_LIMIT):
            line, self._partial = self._partial + piece, b""
            if not line.endswith(b"\n"):
                self._partial = line[:LINE_LIMIT]
            elif event := parse(line):
                yield event


class Journal:
    def __init__(self, path: str) -> None:
        self._paths = (f"{path}.1", path)
        # Oldest first. A rotated file stays open, since a writer may have opened it just before.
        self._tails: list[_Tail] = []

    def read(self) -> Iterator[dict[str, Any]]:
        """The events since the last call. The first call gives all that the files hold."""
        for path in self._paths:
            try:
                if not self._is_followed(os.stat(path)):
                    self._follow(_Tail(path))
            except OSError:
                continue
        for tail in self._tails:
            yield from tail.events()
        while len(self._tails) > len(self._paths):
            self._tails.pop(0).file.close()

    def _is_followed(self, status: os.stat_result) -> bool:
        return any(os.path.samestat(status, tail.status) for tail in self._tails)

    def _follow(self, tail: _Tail) -> None:
        # The file may have been rotated between the look and the open.
        if self._is_followed(tail.status):
            tail.file.close()
        else:
            self._tails.append(tail)
