"""Finding a running engine, asking it questions, and restarting it through systemd."""

import contextlib
import http.client
import json
import os
import re
import socket
import stat
import struct
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from hook import files, programs
from hook.errors import GpuhookError
from hook.image.confined import Root
from hook.linux.processes import is_in_our_namespace, pids, status

ANSWER_SECONDS = 30
RESTART_SECONDS = 180


class EngineError(GpuhookError):
    stage = "engine"


@dataclass(frozen=True)
class Process:
    pid: int
    args: tuple[str, ...]
    start_ticks: int

    @property
    def identity(self) -> str:
        boot = files.read_text("/proc/sys/kernel/random/boot_id").strip()
        return f"{boot}:{self.pid}:{self.start_ticks}"

    @property
    def started_at(self) -> float:
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - self.start_ticks / os.sysconf("SC_CLK_TCK")
        return time.time() - age

    @property
    def program(self) -> str:
        return os.path.realpath(f"/proc/{self.pid}/exe").removesuffix(" (deleted)")

    @property
    def name(self) -> str:
        return files.read_text(f"/proc/{self.pid}/comm").strip()

    def parent(self) -> "Process | None":
        found = re.search(r"(?m)^PPid:\s*(\d+)", files.read_text(f"/proc/{self.pid}/status"))
        return _process(int(found[1])) if found else None

    def find(self, program: str) -> os.stat_result | None:
        """The file that it would run by this path or name, in its own root and on its own PATH."""
        paths = [program] if "/" in program else [f"{one}/{program}" for one in self.search_path()]
        with contextlib.suppress(OSError), Root(f"/proc/{self.pid}/root") as root:
            for found in filter(None, map(root.status, paths)):
                if stat.S_ISREG(found.st_mode) and found.st_mode & 0o111:
                    return found
        return None

    @contextlib.contextmanager
    def socket(self, address: str) -> Iterator[str]:
        """A path of ours to a socket in its root."""
        with Root(f"/proc/{self.pid}/root") as root, root.open(address) as fd:
            yield f"/proc/self/fd/{fd:d}"

    def search_path(self) -> list[str]:
        """A service's usual one, if it has overwritten its environment, as k3s does."""
        variables = files.read_text(f"/proc/{self.pid}/environ").split("\0")
        path = next((one[len("PATH=") :] for one in variables if one.startswith("PATH=")), "")
        return [one for one in (path or programs.FALLBACK_PATH).split(":") if one.startswith("/")]

    def could_find(self, program: str) -> bool:
        """Whether a program of that name was on PATH when this process started."""
        paths = programs.find(program)
        return any(os.lstat(path).st_ctime < self.started_at for path in paths)

    def flags(self, *names: str) -> list[str]:
        """Each value given for a flag, as `--name=value` or `--name value`."""
        values = []
        for word, following in zip(self.args, [*self.args[1:], ""], strict=True):
            name, equals, value = word.partition("=")
            if name in names:
                values.append(value if equals else following)
        return values

    def path_flag(self, *names: str, default: str) -> str:
        directory = os.path.realpath(f"/proc/{self.pid}/cwd")
        return os.path.normpath(os.path.join(directory, [default, *self.flags(*names)][-1]))

    def service(self) -> str:
        """The systemd service that it runs in."""
        for line in files.read_text(f"/proc/{self.pid}/cgroup").splitlines():
            _, controller, path = line.split(":", 2)
            if controller in ("", "name=systemd") and path.endswith(".service"):
                return os.path.basename(path)
        return ""

    def unit(self) -> str:
        """The service that it is the main process of. Any other, such as sshd's, is not its own."""
        service = self.service()
        is_main = service and unit_properties(service, "MainPID").get("MainPID") == str(self.pid)
        return service if is_main else ""


def processes(*names: str) -> Iterator[Process]:
    """This user's processes by name, oldest pid first. An engine inside a container is left out."""
    root = os.stat("/")
    for pid in pids():
        if not (found := status(pid)) or found.name not in names:
            continue
        try:
            is_ours = os.stat(f"/proc/{pid}").st_uid == os.geteuid()
            is_here = os.path.samestat(os.stat(f"/proc/{pid}/root"), root)
        except OSError:
            continue
        process = _process(pid) if is_ours and found.state != "Z" else None
        # A strict snap has a root of its own, and yet is one of this host's services.
        if process and (is_here or (is_in_our_namespace(pid) and process.unit())):
            yield process


def listener(process: Process, address: str) -> Process | None:
    """The process behind a socket that `process` uses."""
    with contextlib.suppress(OSError), process.socket(address) as path:
        return listener_at(path)
    return None


def listener_at(path: str) -> Process | None:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(ANSWER_SECONDS)
            connection.connect(path)
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    except OSError:
        return None
    return _process(struct.unpack("3i", peer)[0])


def _process(pid: int) -> Process | None:
    args = files.read_text(f"/proc/{pid}/cmdline").rstrip("\0").split("\0")
    return Process(pid, tuple(args), found.started) if (found := status(pid)) else None


def version_of(program: str) -> tuple[int, int] | None:
    found = re.search(r" v?(\d+)\.(\d+)", run(program, "--version").stdout)
    return (int(found[1]), int(found[2])) if found else None


def run(*command: str, seconds: float = ANSWER_SECONDS) -> subprocess.CompletedProcess[str]:
    """A program that cannot start, or takes too long, has failed like any other."""
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
            env={**os.environ, "PATH": ":".join(programs.search_path()), "LC_ALL": "C"},
            check=False,
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", f"no answer in {seconds:g} s")
    except OSError as error:
        return subprocess.CompletedProcess(command, 1, "", f"{command[0]}: {error.strerror}")


def complaint(result: subprocess.CompletedProcess[str]) -> str:
    """Why a program failed, or "" if it did not."""
    if result.returncode == 0:
        return ""
    return (result.stderr.strip().splitlines() or [f"exit status {result.returncode}"])[-1]


def has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def unit_properties(unit: str, *names: str) -> dict[str, str]:
    if not has_systemd():
        return {}
    shown = run("systemctl", "show", f"--property={','.join(names)}", "--", unit).stdout
    return dict(line.split("=", 1) for line in shown.splitlines() if "=" in line)


def restart(unit: str) -> None:
    # Docker's unit allows three starts a minute, and a rollback may need the fourth.
    run("systemctl", "reset-failed", "--", unit)
    if run("systemctl", "restart", "--", unit, seconds=RESTART_SECONDS).returncode:
        raise EngineError(f"{unit} did not start (see journalctl -u {unit})")


def wait_until(condition: Callable[[], object], seconds: float = ANSWER_SECONDS) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def get(process: Process, address: str, resource: str) -> bytes | None:
    """An engine's answer over HTTP on its socket, or None."""
    connection = http.client.HTTPConnection("localhost")
    try:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(ANSWER_SECONDS)
        with process.socket(address) as path:
            connection.sock.connect(path)
        connection.request("GET", resource)
        response = connection.getresponse()
        return response.read() if response.status == http.client.OK else None
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()


def get_json(process: Process, address: str, resource: str) -> dict[str, Any] | None:
    try:
        answer = json.loads(get(process, address, resource) or b"")
    except ValueError:
        return None
    return answer if isinstance(answer, dict) else None
