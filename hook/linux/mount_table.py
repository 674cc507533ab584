"""Reading /proc/PID/mountinfo."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_ESCAPE = re.compile(r"\\([0-3][0-7]{2})")
_DELETED = "//deleted"


@dataclass(frozen=True)
class Entry:
    id: str
    device: str
    # What is mounted, as a path in its filesystem, and where.
    root: str
    point: str
    # Such as shared:3.
    tags: Sequence[str] = ()
    filesystem: str = ""
    source: str = ""
    options: str = ""
    # Whether what is mounted has been removed from its filesystem.
    is_deleted: bool = False


def parse(text: str) -> list[Entry]:
    entries = []
    for line in text.split("\n"):
        head, _, tail = (part.split(" ") for part in line.partition(" - "))
        if len(head) >= 6 and len(tail) >= 3:
            root, point = _unescape(head[3].removesuffix(_DELETED)), _unescape(head[4])
            rest = tail[0], _unescape(tail[1]), tail[2], head[3].endswith(_DELETED)
            entries.append(Entry(head[0], head[2], root, point, tuple(head[6:]), *rest))
    return entries


def _unescape(field: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 8)), field)
