"""`update` through the shim. containerd sends its own device list, and crun obeys it."""

from __future__ import annotations

import os

from hook import files, jsonio, oci, paths
from hook.errors import GpuhookError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from hook.config import Config
    from hook.entry.runtime_args import Invocation

# On the cgroup, once an update has made its rules differ from the spec's.
_DIVERGED = "trusted.gpuhook.diverged"


def keep_grant(args: list[str], call: Invocation, config: Config) -> list[str]:
    """The arguments to run, with the resources replaced where they would revoke a GPU."""
    option = call.options["resources"]
    from_stdin = option.value == "-"
    # A pipe can be read only once, so whatever we read is passed on from memory.
    try:
        with open(0 if from_stdin else option.value, "rb", closefd=not from_stdin) as source:
            data = files.read_all(source.fileno(), "the resources to update", oci.SIZE_LIMIT)
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        return args  # The runtime says so in its own words.
    try:
        resources = jsonio.loads(data)
    except ValueError:
        resources = None
    if isinstance(resources, dict) and resources.get("devices") and _amend(resources, call, config):
        data = jsonio.dumps(resources)

    copy = _unnamed_file()
    files.write_all(copy, data)
    os.lseek(copy, 0, os.SEEK_SET)
    if from_stdin:
        os.dup2(copy, 0)
        os.close(copy)
        return args
    word = f"{args[option.word][: option.offset]}/proc/self/fd/{copy}"
    return [*args[: option.word], word, *args[option.word + 1 :]]


def _unnamed_file() -> int:
    """One that the runtime inherits. Not every Python has memfd_create."""
    for directory in (paths.run_dir(), "/dev/shm", "/run", "/tmp"):
        try:
            fd = os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o600)
        except OSError:
            continue
        os.set_inheritable(fd, True)
        return fd
    raise GpuhookError("there is nowhere to put the resources", "make /run or /tmp writable")


def _amend(resources: dict[str, Any], call: Invocation, config: Config) -> bool:
    import cgroups
    from hook import oci
    from hook.apply import access
    from hook.containers import discovery, grants

    sent = resources["devices"]
    well_formed = isinstance(sent, list) and all(isinstance(rule, dict) for rule in sent)
    if not well_formed or not call.operands or config.no_cgroups or paths.is_rootless():
        return False
    # runc ignores the list, so only crun's state matters.
    root = call.global_value("root") or f"{os.environ.get('XDG_RUNTIME_DIR') or '/run'}/crun"
    state = f"{root}/{call.operands[-1]}"
    container = os.path.exists(f"{state}/status") and discovery.from_state(
        state, cgroups.hierarchy()
    )
    if not container or not (given := grants.recorded(container, config)):
        return False
    cgroup = container.cgroup
    grant = {access.rule_for(node) for node in (*given.nodes, *given.revoked)}

    def beyond_grant(rules: list[Any]) -> list[Any]:
        return [one for one in map(_normalised, rules) if isinstance(one, dict) or one not in grant]

    unchanged = beyond_grant(sent) == beyond_grant([*container.rules])
    if unchanged and _DIVERGED not in os.listxattr(cgroup.path):
        # Applying even the same list again denies everything for a moment on cgroup v1.
        del resources["devices"]
        return True
    os.setxattr(cgroup.path, _DIVERGED, b"1")
    if not oci.allows_everything(sent):
        revoked = {(node.major, node.minor) for node in given.revoked}
        resources["devices"] = [
            *(one for one in sent if not _allows_one_of(_normalised(one), revoked)),
            *map(access.spec_rule, given.held()),
        ]
    return True


def _allows_one_of(rule: Any, numbers: set[tuple[int, int]]) -> bool:
    is_allowing = not isinstance(rule, dict) and rule.allow and rule.kind == "c"
    return is_allowing and (rule.major, rule.minor) in numbers


def _normalised(rule: dict[str, Any]) -> object:
    from hook.apply import access

    try:
        return access.parse_rule(rule)
    except ValueError:
        return rule
