"""The command line of runc and crun, as far as the shim must understand it."""

from __future__ import annotations

from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Mapping, Sequence

CREATING_VERBS = ("create", "run", "restore")
GLOBAL_OPTIONS = ("root", "log", "log-format", "log-level", "rootless", "criu", "cgroup-manager")
GLOBAL_SWITCHES = ("debug", "systemd-cgroup", "version", "help", "usage")
CREATING_OPTIONS = (
    *("bundle", "config", "pid-file", "console-socket", "preserve-fds", "pidfd-socket"),
    *("image-path", "work-path", "manage-cgroups-mode", "empty-ns", "lsm-profile"),
    *("lsm-mount-context", "network-lock"),
)
CREATING_SWITCHES = (
    *("detach", "keep", "no-pivot", "no-new-keyring", "no-subreaper", "help", "tcp-established"),
    *("tcp-close", "ext-unix-sk", "shell-job", "file-locks", "auto-dedup", "lazy-pages"),
)
_UPDATING = (
    *("resources", "blkio-weight", "pids-limit", "l3-cache-schema", "mem-bw-schema"),
    *(f"cpu-{one}" for one in ("period", "quota", "burst", "share", "idle")),
    *("cpu-rt-period", "cpu-rt-runtime", "cpuset-cpus", "cpuset-mems", "kernel-memory"),
    *("kernel-memory-tcp", "memory", "memory-reservation", "memory-swap"),
)
_LETTERS = {"b": "bundle", "f": "config", "r": "resources", "d": "detach", "h": "help"}
_GLOBAL_LETTERS = {"v": "version", "V": "version", "h": "help"}


class Option(Record):
    value: str
    # Where the value stands: the index of its word, and how much of that word comes before it.
    word: int
    offset: int


class Invocation(Record):
    verb: str
    # The index of the verb. The words before it are the global options.
    verb_at: int
    global_options: Mapping[str, Option]
    options: Mapping[str, Option]
    operands: Sequence[str]

    def global_value(self, name: str) -> str:
        return self.global_options[name].value if name in self.global_options else ""

    def value(self, name: str) -> str:
        return self.options[name].value if name in self.options else ""

    def uses_systemd(self) -> bool:
        switch = self.global_options.get("systemd-cgroup")
        is_on = switch is not None and switch.value.lower() not in ("0", "f", "false")
        return is_on or self.global_value("cgroup-manager") == "systemd"


def parse(args: Sequence[str]) -> Invocation:
    global_options: dict[str, Option] = {}
    at = 0
    while at < len(args) and _is_option(args[at]):
        at = _take(args, at, GLOBAL_OPTIONS, GLOBAL_SWITCHES, _GLOBAL_LETTERS, global_options)
    at += args[at : at + 1] == ["--"]
    verb_at, verb = at, args[at] if at < len(args) else ""
    options: dict[str, Option] = {}
    operands = []
    at += 1
    while at < len(args) and args[at] != "--":
        if not _is_option(args[at]):
            operands.append(args[at])
            at += 1
        elif verb == "update":
            at = _take(args, at, _UPDATING, ("help",), _LETTERS, options)
        else:
            at = _take(args, at, CREATING_OPTIONS, CREATING_SWITCHES, _LETTERS, options)
    return Invocation(verb, verb_at, global_options, options, [*operands, *args[at + 1 :]])


def _is_option(word: str) -> bool:
    return word.startswith("-") and word not in ("-", "--")


def _take(
    args: Sequence[str],
    at: int,
    valued: Sequence[str],
    switches: Collection[str],
    letters: Mapping[str, str],
    found: dict[str, Option],
) -> int:
    """Read the option at `at` in Go's syntax or GNU's, and return the index after it."""
    word = args[at]
    name, equals, value = word.lstrip("-").partition("=")
    name = letters.get(name, name)
    known = (*valued, *switches)
    if name not in known and word.startswith("--"):
        # crun takes any prefix that is unique.
        completions = [one for one in known if one.startswith(name)]
        name = completions[0] if len(completions) == 1 else name
    elif name not in known and letters.get(word[1]) in valued:
        name, equals, value = letters[word[1]], "=", word[2:]  # crun's -bDIR
    if name in valued and not equals:
        found[name] = Option(args[at + 1] if at + 1 < len(args) else "", at + 1, 0)
        return at + 2
    found[name] = Option(value, at, len(word) - len(value))
    return at + 1
