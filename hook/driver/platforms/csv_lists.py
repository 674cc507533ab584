"""The lists in which JetPack names the driver's nodes and files."""

import functools
import os
from collections.abc import Iterator

from hook import files
from hook.config import Config
from hook.config.settings import JETPACK
from hook.errors import ConfigError
from hook.record import Record

DIRECTORY = "/etc/nvidia-container-runtime/host-files-for-container.d"
DEFAULT_NAMES = ("devices.csv", "drivers.csv", "l4t.csv")
DEV, DIR, LIB, SYM = KINDS = ("dev", "dir", "lib", "sym")
SIZE_LIMIT = files.MIB


class Entry(Record):
    kind: str
    # Absolute and in its plainest form. It may be a glob.
    pattern: str
    # "", or the capability of the lists that are not default ones.
    goes_with: str = ""


def directory(config: Config) -> str:
    return config.csv_directory or DIRECTORY


def paths(config: Config) -> list[str]:
    """The default lists come first."""
    names = [name for name in files.list_directory(directory(config)) if _is_list(name)]
    names.sort(key=lambda name: name not in DEFAULT_NAMES)
    return [*filter(os.path.isfile, (f"{directory(config)}/{name}" for name in names))]


def _is_list(name: str) -> bool:
    return name.lower().endswith(".csv") and not name.startswith(".")


def entries(config: Config) -> Iterator[Entry]:
    for path in paths(config):
        if os.path.basename(path) in DEFAULT_NAMES:
            yield from read(path)[0]
            continue
        try:
            yield from (entry.replace(goes_with=JETPACK) for entry in read(path)[0])
        except ConfigError:
            continue  # Few containers ask for it, so only `doctor` tells.


def read(path: str) -> tuple[list[Entry], list[int]]:
    try:
        data = files.read(path, SIZE_LIMIT)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}", "mend or remove it") from None
    if b"\0" in data:
        raise ConfigError(f"{path} is not UTF-8 text", "save it as UTF-8")
    return parse(data.decode("utf-8-sig", "surrogateescape"))


@functools.lru_cache(16)
def parse(text: str) -> tuple[list[Entry], list[int]]:
    """The entries, and the numbers of the lines that are skipped since they mean nothing."""
    found, bad = [], []
    for number, line in enumerate(text.splitlines(), 1):
        # A spreadsheet quotes what has a space in it.
        kind, _, path = (
            part.strip().strip('"').strip() for part in line.rstrip(", ").partition(",")
        )
        if kind.startswith("#") or not (kind or path):
            continue
        kind = kind.lower()
        if kind == DEV and path and not path.startswith(("/", "dev/")):
            path = f"dev/{path}"
        pattern = os.path.normpath(f"/{path.lstrip('/')}")
        if kind in KINDS and pattern != "/" and (kind != DEV or pattern.startswith("/dev/")):
            found.append(Entry(kind, pattern))
        else:
            bad.append(number)
    return found, bad


def matches(root: str, pattern: str) -> list[str]:
    """A path with no glob in it stands for itself, whether or not it exists."""
    if not has_glob(pattern):
        return [pattern]
    import glob

    return sorted(f"/{path}" for path in glob.glob(pattern[1:], root_dir=root))


def has_glob(pattern: str) -> bool:
    return any(sign in pattern for sign in "*?[")
