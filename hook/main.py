"""The one entry point. The name that it was called by decides which program it is."""

from __future__ import annotations

import os
import sys

from hook import log
from hook.errors import describe
from hook.programs import HOOK_NAMES, SHIM_NAMES, program_name


def run(name: str, args: list[str]) -> int:
    """What a container's start calls goes straight to `entry`, since click is slow to import."""
    if name == "nvidia-ctk":
        verb, *rest = [word for word in args if word not in ("-d", "--debug", "--quiet")] or [""]
        if verb == "hook":
            name, args = "nvidia-cdi-hook", rest
    if name in SHIM_NAMES:
        from hook.entry.shim import main as program
    elif name in HOOK_NAMES or (
        name == "gpuhook" and args[:1] == ["prestart"] and "--help" not in args
    ):
        from hook.entry.prestart import main as program
    elif name == "nvidia-cdi-hook":
        from hook.entry.cdi_hook import main as program
    elif name == "nvidia-ctk":
        from hook.cli.nvidia_ctk import main as program
    elif name == "nvidia-container-cli":
        from hook.cli.nvidia_container_cli import main as program
    else:
        from hook.cli.main import main as program
    return program(args)


def main() -> None:
    name = program_name()
    try:
        status = run(name, sys.argv[1:])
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
