"""Where the lab keeps things, and the few helpers that all of it uses."""

import contextlib
import fcntl
import os
import shlex
import subprocess
import time
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
CHECKOUT = SOURCES.parents[1]
BUNDLE = CHECKOUT / "dist/gpuhook"
CACHE_ROOT = Path(
    os.environ.get("GPUHOOK_CACHE")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuhook")
).resolve()
CACHE = CACHE_ROOT / "lab"

# Exists only inside a lab.
STATE = Path("/run/lab")
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Generous, for an emulated guest on a busy machine.
DEADLINE = 180


class LabError(Exception):
    """The lab could not do what it was asked."""


def current_lab():
    """The name of the lab that this process runs in, or None."""
    try:
        return (STATE / "name").read_text().strip()
    except FileNotFoundError:
        return None


def require_lab():
    if name := current_lab():
        return name
    raise LabError("this runs only inside a lab: use `python -m tests.lab test` or `... run`")


def run(*command, **options):
    """Run a command and return its CompletedProcess, with the output as text."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    options = {"timeout": DEADLINE, "text": True, "errors": "replace", **options}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run([str(word) for word in command], check=False, **options)


def checked(result):
    if result.returncode != 0:
        said = f"{result.stdout or ''}{result.stderr or ''}"
        raise LabError(f"{shlex.join(result.args)} exited with {result.returncode}:\n{said}")
    return result


def sh(*command, **options):
    """Run a command that must succeed, and return its standard output."""
    return checked(run(*command, **options)).stdout


def wait_for(condition, what, timeout=DEADLINE):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise LabError(f"waited {timeout} s for {what}")
        time.sleep(pause)
        pause = min(pause * 2, 0.1)
    return value


@contextlib.contextmanager
def locked(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def write(path, content, mode=0o644):
    """Replace a file in one step, making its parents. Other links to the old file keep it."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_bytes(content.encode() if isinstance(content, str) else content)
    draft.chmod(mode)
    draft.replace(path)
    return path


def stamp(program, text):
    """The bytes of a compiled stand-in, with `text` in place of its version placeholder."""
    placeholder = b"@VERSION-OF-THE-STAND-IN@"
    return program.read_bytes().replace(placeholder, text.encode().ljust(len(placeholder), b"\0"))
