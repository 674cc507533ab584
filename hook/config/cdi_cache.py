"""Loading the host's CDI specs. A start reads their parsed form, kept under /run."""

from __future__ import annotations

import os

from hook import __version__, files, jsonio, paths
from hook.config.cdi_specs import (
    HEADING,
    NARROWED,
    SpecFile,
    is_at_our_place,
    is_untouched,
    paths_in,
)
from hook.record import plain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

_CACHE, _CACHE_FORMAT = "cdi-specs.json", 1


def load(directories: Sequence[str], read_only: bool = False) -> list[SpecFile]:
    """In order of rising priority. One of ours that only stands for the host's GPUs is left out."""
    found = [path for path in paths_in(directories) if not _is_whole_host(path)]
    if not found:
        return []
    source = [__version__, *([path, _stamp(path)] for path in found)]
    cached = files.read_document(f"{paths.run_dir()}/{_CACHE}", _CACHE_FORMAT) or {}
    if cached.get("source") == source:
        return [SpecFile(**fields) for fields in cached["specs"]]
    from hook.config import cdi_parse

    specs = [*map(cdi_parse.read, found)]
    if not read_only:
        document = {"format": _CACHE_FORMAT, "source": source, "specs": plain(specs)}
        paths.remember(_CACHE, jsonio.dumps(document))
    return specs


def _is_whole_host(path: str) -> bool:
    text = files.read_text(path) if is_at_our_place(path) else ""
    return is_untouched(text) and not text.startswith(HEADING + NARROWED)


def _stamp(path: str) -> list[int]:
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_ino, status.st_size, status.st_ctime_ns]
