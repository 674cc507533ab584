"""The one entry point. The name that it was called by decides which program it is."""

from __future__ import annotations

import os
import sys

from hook import log
from hook.errors import describe
from hook.places import HOOK_NAMES, SHIM_NAMES

__all__ = ["HOOK_NAMES", "PROGRAMS", "main"]

# Each of these modules has `main(args) -> int`.
PROGRAMS = {
    "gpuhook": "hook.cli.main",
    **dict.fromkeys(HOOK_NAMES, "hook.entry.prestart"),
    **dict.fromkeys(SHIM_NAMES, "hook.entry.shim"),
    "nvidia-container-cli": "hook.entry.nvidia_cli",
    "nvidia-ctk": "hook.entry.nvidia_ctk",
    "nvidia-cdi-hook": "hook.entry.cdi_hook",
}


def program_name() -> str:
    """By argv[0], or else by the file that a link of some other name leads to."""
    name = os.path.basename(sys.argv[0])
    if name not in PROGRAMS:
        bundled = hasattr(sys, "frozen")
        name = os.path.basename(sys.executable if bundled else os.path.realpath(sys.argv[0]))
    return name if name in PROGRAMS else "gpuhook"


def main() -> None:
    name = program_name()
    args = sys.argv[1:]
    module = PROGRAMS[name]
    if name == "gpuhook" and "prestart" in args[:1] and "--help" not in args:
        module = "hook.entry.prestart"
    try:
        __import__(module)
        status = sys.modules[module].main(args)
        if sys.stdout:
            sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        status = 141
    except Exception as error:
        if os.environ.get("GPUHOOK_TRACEBACK"):
            raise
        log.to_stderr(f"{name}: {describe(error)}")
        status = 1
    # Tearing the interpreter down would only add to the start.
    os._exit(status)
