"""One archive for a bug report. Its parts come from children, which a hung driver may stop."""

import io
import json
import os
import re
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from hook import __version__, cdi, files, log, paths, programs
from hook.driver import kernel, kernel_log
from hook.errors import describe

_DIRECTORY = "gpuhook-report"
_COMMANDS = {
    "doctor": ("doctor",),
    "settings": ("config",),
    "driver": ("driver", "status"),
    "holders": ("driver", "holders"),
    "containers": ("ps",),
    "cdi": ("cdi", "list"),
}
# For the doctor to start and to print, and for the archive to be written.
_MARGIN_SECONDS = 2
# A refusal repeats what the container asked for, and other messages put that in quotes.
_FROM_A_CONTAINER = re.compile(
    r"""(\b(?:input|device|requirement) error: |could not create |(?<!\w)(?=['"])).*""", re.DOTALL
)


def collect(config_flags: Sequence[str], seconds: float) -> tuple[bytes, list[str]]:
    """The archive, and what is missing from it."""
    parts = dict(_from_files())
    gaps = []
    for name, text, gap in _from_commands(config_flags, seconds):
        parts[f"{name}.json"] = (
            without_requests(text, indent=2) if name in ("doctor", "containers") else text
        )
        gaps += [f"{name}: {gap}"] * bool(gap)
    try:
        lines = kernel_log.read_text().split("\n")
        parts["kernel.log"] = "".join(f"{line}\n" for line in lines if "NVRM" in line)
    except OSError as error:
        gaps.append(f"kernel.log: {describe(error)}")
    parts["missing.txt"] = "".join(f"{gap}\n" for gap in gaps)
    return _archive(parts), gaps


def without_requests(json_text: str, indent: int | None = None) -> str:
    """Each sentence ends where a container's words could begin. What is not JSON is left out."""

    def cut(fields: dict[str, Any]) -> dict[str, Any]:
        for key in {"msg", "message", "remedy", "problem"} & {*fields}:
            fields[key] = _FROM_A_CONTAINER.sub(r"\1[withheld]", str(fields[key]), count=1)
        return fields

    try:
        return json.dumps(json.loads(json_text, object_hook=cut), indent=indent) + "\n"
    except ValueError:
        return ""


def _from_files() -> Iterator[tuple[str, str]]:
    """None of these waits for the driver."""
    system = os.uname()
    versions = [f"gpuhook {__version__}\n", f"Linux {system.release} {system.machine}\n"]
    others = map(files.read_text, (f"{kernel.PROC}/version", "/etc/os-release"))
    yield "versions.txt", "".join([*versions, *others])
    events = f"{paths.run_dir()}/{log.FILE_NAME}"
    lines = (files.read_text(f"{events}.1") + files.read_text(events)).split("\n")
    yield "events.jsonl", "".join(map(without_requests, lines))
    yield "module-parameters.txt", files.read_text(f"{kernel.PROC}/params")
    yield "cdi-spec.yaml", files.read_text(cdi.SPEC_PATH)
    for name in ("gpus-nvml.json", "gpus-procfs.json"):
        yield name, files.read_text(f"{paths.run_dir()}/{name}")


def _from_commands(config_flags: Sequence[str], seconds: float) -> Iterator[tuple[str, str, str]]:
    """Each part's name and text, and why it has none."""
    end = time.monotonic() + seconds - _MARGIN_SECONDS / 2
    with ExitStack() as stack:
        started = []
        for name, words in _COMMANDS.items():
            limit = ["--timeout", str(max(seconds - _MARGIN_SECONDS, 1))] * (name == "doctor")
            # Not pipes, which a child that is stuck in the driver would keep open.
            out, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            command = [programs.own(), *config_flags, *words, *limit, "--json"]
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=errors)
            started.append((name, child, out, errors))
        for name, child, out, errors in started:
            with suppress(subprocess.TimeoutExpired):
                child.wait(max(end - time.monotonic(), 0))
            is_late = child.poll() is None
            child.kill()
            text, complaint = (
                os.fsdecode(os.pread(file.fileno(), 16 * files.MIB, 0)) for file in (out, errors)
            )
            yield (
                name,
                text,
                "it did not end in time" if is_late else complaint.strip() * (not text),
            )


def _archive(parts: dict[str, str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in sorted(parts.items()):
            if data := os.fsencode(text):
                member = tarfile.TarInfo(f"{_DIRECTORY}/{name}")
                member.size, member.mtime = len(data), int(time.time())
                archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()
