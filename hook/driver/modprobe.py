"""Loading the host's own modules, as `load-kmods` allows."""

import subprocess

from hook import log, programs

_TIMEOUT_SECONDS = 30


def load(module: str) -> None:
    """A failure is only logged: the driver's state then says what is missing."""
    for program in programs.find("modprobe")[:1]:
        try:
            # -b: an administrator who blacklisted the module meant it.
            child = subprocess.Popen(
                [program, "-b", module],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": programs.FALLBACK_PATH},
                cwd="/",
            )
            outcome = f"exited with {child.wait(_TIMEOUT_SECONDS)}"
        except subprocess.TimeoutExpired:
            outcome = f"is still running after {_TIMEOUT_SECONDS} s"
        except OSError as error:
            outcome = f"could not be run: {error.strerror}"
        log.event("info", "modprobe", f"modprobe {module} {outcome}")
