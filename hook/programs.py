"""gpuhook's own programs and their names, and the search for other programs."""

from __future__ import annotations

import os
import sys

from hook import TOOLKIT_VERSION, __version__
from hook.errors import ConfigError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

HOOK_NAMES = ("nvidia-container-runtime-hook", "nvidia-container-toolkit")
SHIM_NAMES = (
    "gpuhook-runtime",
    "nvidia-container-runtime",
    "nvidia-container-runtime.cdi",
    "nvidia-container-runtime.legacy",
)
_TOOL_NAMES = ("nvidia-container-cli", "nvidia-ctk", "nvidia-cdi-hook")
NAMES = ("gpuhook", *HOOK_NAMES, *SHIM_NAMES, *_TOOL_NAMES)
# Engines call the shim with no PATH for some verbs.
FALLBACK_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# A link of this name, beside the path that the shim is called by, names the runtime to wrap.
WRAPPED_LINK = "wrapped-runtime"
RUNTIME_REMEDY = "set `runtimes` in config.toml to the real runc or crun"


def is_bundle() -> bool:
    return hasattr(sys, "frozen")


def program_name() -> str:
    """By argv[0], or else by the file that a link of some other name leads to."""
    name = os.path.basename(sys.argv[0])
    if name not in NAMES:
        name = os.path.basename(sys.executable if is_bundle() else os.path.realpath(sys.argv[0]))
    return name if name in NAMES else "gpuhook"


def version_text(*headings: str) -> str:
    """For NVIDIA's names. Scripts gate on the first number, so that is the interface's."""
    return (
        "".join(f"{heading} {TOOLKIT_VERSION}\n" for heading in headings)
        + f"gpuhook: {__version__}"
    )


def own(name: str = "gpuhook") -> str:
    """The absolute path of one of `NAMES`, in the install that is running."""
    is_nvidias = name.startswith("nvidia")
    if not is_bundle():
        directory = os.path.dirname(os.path.realpath(sys.argv[0]))
        return f"{directory}/{'gpuhook' if is_nvidias else name}"
    home = os.path.dirname(sys.prefix)
    # On a Kubernetes node bundles come and go, behind a link that stays.
    base, parent = os.path.split(os.path.dirname(home))
    if parent == "bundles" and os.path.islink(f"{base}/current"):
        home = f"{base}/current"
    elif os.path.islink(f"{home}/current"):
        home += "/current"  # The next tarball overwrites the files that were unpacked here.
    return f"{home}/{'compat' if is_nvidias else 'bin'}/{name}"


def has_shim_name(program: str) -> bool:
    return os.path.basename(program) in SHIM_NAMES


def search_path() -> list[str]:
    directories = f"{os.environ.get('PATH', '')}:{FALLBACK_PATH}".split(":")
    return [directory for directory in directories if directory.startswith("/")]


def find(name: str) -> list[str]:
    """Every executable file that `name` could mean, best first."""
    paths = [name] if "/" in name else [f"{directory}/{name}" for directory in search_path()]
    return [path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path)]


def runtimes_of(shim: str, configured: Sequence[str]) -> Sequence[str]:
    """What the shim wraps when it is called by this path. Engines on one host can differ."""
    link = f"{os.path.dirname(shim)}/{WRAPPED_LINK}"
    return [os.readlink(link)] if shim.startswith("/") and os.path.islink(link) else configured


def find_runtime(names: Sequence[str]) -> str:
    """The runtime that the shim wraps: the first of `names` that is no shim itself."""
    for name in names:
        for path in find(name):
            if not has_shim_name(os.path.realpath(path) if os.path.islink(path) else path):
                return path
    raise ConfigError(f"none of {', '.join(names)} is found", f"install one, or {RUNTIME_REMEDY}")
