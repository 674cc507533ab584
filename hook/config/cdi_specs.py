"""CDI specs as data, and which of them defines a name."""

from __future__ import annotations

import os

from hook import files
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any

    Edits = Mapping[str, Any]

# The one that `gpuhook refresh` keeps. It has NVIDIA's own name, since two files of one directory
# that name the same device would cancel it.
PUBLISHED = "/var/run/cdi/nvidia.yaml"
# How it begins. The second line is there when it does not stand for all of the host's GPUs.
HEADING = "# Written by gpuhook.\n"
NARROWED = "# It follows NVIDIA's nvidia-cdi-refresh.env.\n"
_SEAL = "# If you edit this file it is yours, and gpuhook no longer keeps it. Checksum: "
# In the environment of its hook. The second lists what the hook is to leave out.
PUBLISHED_VARIABLE, WITHOUT_VARIABLE = "GPUHOOK_CDI_PUBLISHED", "GPUHOOK_CDI_WITHOUT"
# Where NVIDIA's refresh service is told what its spec has.
NVIDIA_CHOICES = "/etc/nvidia-container-toolkit/nvidia-cdi-refresh.env"


class SpecFile(Record):
    path: str
    # Of a file that cannot be used, the kind that it seems meant for, or "".
    kind: str
    # By name, each device's edits, and those that come with any of them.
    devices: Mapping[str, Edits] = {}
    common: Mapping[str, Any] = {}
    # Why it cannot be used.
    problem: str = ""
    is_published: bool = False


def sealed(body: str, is_narrowed: bool) -> str:
    return f"{HEADING}{NARROWED * is_narrowed}{_SEAL}{_checksum(body)}\n{body}"


def is_untouched(text: str) -> bool:
    """Whether this is the published spec as gpuhook wrote it. The first release wrote no seal."""
    _, seal, rest = text.partition(_SEAL)
    checksum, _, body = rest.partition("\n")
    return text.startswith(HEADING) and (not seal or checksum == _checksum(body))


def _checksum(body: str) -> str:
    return f"{int.from_bytes(os.fsencode(body)) % (2**61 - 1):x}"


def paths_in(directories: Sequence[str]) -> list[str]:
    named = (os.path.join(top, name) for top in directories for name in files.list_directory(top))
    return [path for path in named if path.endswith((".json", ".yaml")) and not os.path.isdir(path)]


def definitions(specs: Sequence[SpecFile]) -> dict[str, list[SpecFile]]:
    """By qualified name, the file that wins, or the two of one directory that cancel the name."""
    defined: dict[str, list[SpecFile]] = {}
    for spec in specs:
        for name in (f"{spec.kind}={short}" for short in spec.devices):
            earlier = defined.get(name, [])
            if len(earlier) < 2:
                beside = [
                    one
                    for one in earlier
                    if os.path.dirname(one.path) == os.path.dirname(spec.path)
                ]
                defined[name] = [*beside, spec]
    return defined


def rivals(specs: Sequence[SpecFile], kind: str) -> list[SpecFile]:
    """The files of this kind that someone else wrote, which our own spec must not hide."""
    return [spec for spec in specs if spec.kind == kind and not spec.is_published]


def is_at_our_place(path: str) -> bool:
    """/var/run is a link to /run, and settings may name either."""
    return os.path.normpath(path) in (PUBLISHED, PUBLISHED.removeprefix("/var"))
