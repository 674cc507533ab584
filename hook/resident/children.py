"""Running gpuhook again, for work that is large, may hang, or touches the driver."""

import os
import subprocess
from collections.abc import Sequence

from hook import programs
from hook.errors import GpuhookError


def run(arguments: Sequence[str], seconds: float, feed: bytes = b"") -> bytes:
    """Returns what it printed. If it printed nothing and failed, raises its complaint."""
    try:
        result = subprocess.run(
            [programs.own(), *arguments],
            input=feed,
            capture_output=True,
            timeout=seconds,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise GpuhookError(f"no result in {seconds:g} s", "run `gpuhook doctor`") from None
    except OSError as error:
        raise GpuhookError(f"cannot run {programs.own()}: {error.strerror}") from None
    if result.returncode and not result.stdout:
        lines = os.fsdecode(result.stderr).splitlines() or [f"exit status {result.returncode}"]
        raise GpuhookError(lines[-1].removeprefix("gpuhook: "))
    return result.stdout
