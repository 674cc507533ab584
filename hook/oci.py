"""The OCI state and spec, checked as far as gpuhook relies on them."""

from __future__ import annotations

import os

from hook import files, jsonio
from hook.errors import ContainerError, InputError, quote
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

SIZE_LIMIT = 16 * files.MIB
# The shim's record of what it added. Runtimes ignore fields that they do not know, and unlike an
# annotation it cannot be set through an engine's API.
SHIM_FIELD = "gpuhook"
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "a number", bool: "a boolean"}


class State(Record):
    id: str
    pid: int
    bundle: str


def parse_object(data: bytes, name: str, advice: str) -> dict[str, Any]:
    try:
        document = jsonio.loads(data)
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON ({error})", advice) from None
    if not isinstance(document, dict):
        raise InputError(f"{name} is not a JSON object", advice)
    return document


def read_stdin() -> bytes:
    """What the runtime writes on a hook's stdin."""
    if os.isatty(0):
        raise InputError(
            "a runtime runs this hook", "to see what it would do, try `gpuhook explain`"
        )
    return files.read_all(0, "the state on stdin", SIZE_LIMIT)


def parse_state(data: bytes) -> State:
    advice = "run this as a prestart or createRuntime hook"
    state = parse_object(data, "the state on stdin", advice)
    bundle, pid = bundle_of(state, advice), state.get("pid")
    if type(pid) is not int or not 0 < pid < 2**31:
        raise InputError(f"the state's pid is {quote(pid)}, not a process", advice)
    if bundle == "/" and "root" in state:
        bundle = _bundle_that_crun_lost(str(state["root"]))
    return State(str(state.get("id", ""))[:256], pid, bundle)


def bundle_of(state: dict[str, Any], advice: str) -> str:
    bundle = state.get("bundle") or state.get("bundlePath")
    if not isinstance(bundle, str) or not bundle.startswith("/") or "\0" in bundle:
        raise InputError(f"the state's bundle is {quote(bundle)}, not an absolute path", advice)
    return bundle


def _bundle_that_crun_lost(rootfs: str) -> str:
    """crun reports its working directory, which it loses on making nodes for a user namespace."""
    command = files.read_text(f"/proc/{os.getppid()}/cmdline")
    words = command.replace("\0--bundle=", "\0-b\0").split("\0")
    named = [words[at + 1] for at, word in enumerate(words[:-1]) if word in ("-b", "--bundle")]
    for path in (*named[:1], os.path.dirname(rootfs)):
        if path.startswith("/") and os.path.isfile(f"{path}/config.json"):
            return path
    return "/"


def read_spec(path: str) -> bytes:
    try:
        return files.read(path, SIZE_LIMIT)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", "check the bundle") from None


class Spec:
    """A container's config.json. `document` is the whole of it, unknown fields and all."""

    def __init__(self, data: bytes, bundle: str, path: str) -> None:
        self.bundle = bundle
        self.path = path
        self.document = parse_object(data, path, "correct the container's spec")

    @classmethod
    def load(cls, bundle: str) -> Spec:
        path = os.path.join(bundle, "config.json")
        return cls(read_spec(path), bundle, path)

    def get(self, field: str, kind: type) -> Any:
        """The value of a dotted field, or an empty `kind` when it is absent or null."""
        value: Any = self.document
        names = field.split(".")
        for depth, name in enumerate(names, 1):
            value = value.get(name)
            if value is None:
                return kind()
            expected = kind if depth == len(names) else dict
            if type(value) is not expected:
                raise self.malformed(f"{'.'.join(names[:depth])} must be {_KINDS[expected]}")
        return value

    def items(self, field: str, kind: type) -> list[Any]:
        items: list[Any] = self.get(field, list)
        if not all(type(item) is kind for item in items):
            raise self.malformed(f"each item of {field} must be {_KINDS[kind]}")
        return items

    def malformed(self, problem: str) -> InputError:
        return InputError(f"{self.path}: {problem}", "correct the container's spec")

    def require(self, *fields: str) -> None:
        for field in fields:
            if self.document.get(field) is None:
                raise self.malformed(f"{field} is missing")
            self.get(field, dict)

    def environment(self) -> dict[str, str]:
        variables = {}
        for entry in self.items("process.env", str):
            name, equals, value = entry.partition("=")
            if equals:
                variables[name] = value
            elif name == "NVIDIA_VISIBLE_DEVICES":
                raise self.malformed(f"{name} in process.env has no '='")
        return variables

    def mounts(self) -> list[tuple[str, str]]:
        """The source and destination of each mount, normalised."""
        return [
            (_clean(mount.get("source")), _clean(f"/{mount.get('destination')}"))
            for mount in self.items("mounts", dict)
        ]

    def is_privileged(self) -> bool:
        return "CAP_SYS_ADMIN" in self.items("process.capabilities.bounding", str)

    def has_namespace(self, kind: str) -> bool:
        return any(one.get("type") == kind for one in self.items("linux.namespaces", dict))

    def rootfs(self) -> str:
        """The root, provided that what is written and mounted there stays off the host."""
        path = self.get("root.path", str)
        if not path or "\0" in path:
            raise self.malformed("root.path is missing")
        rootfs: str = os.path.abspath(os.path.join(self.bundle, path))
        if not os.path.isdir(rootfs):
            raise self.malformed(f"root.path {quote(rootfs)} is not a directory")
        if os.path.samefile(rootfs, "/"):
            raise ContainerError("root.path is the host's root", "give the container its own")
        if not self.has_namespace("mount"):
            raise ContainerError("the container has no mount namespace", "add one to its spec")
        return rootfs


def allows_everything(rules: Sequence[dict[str, object]]) -> bool:
    """Whether a device list ends in a rule for every device, as a privileged container's does."""
    for rule in reversed(rules):
        if rule.get("allow") is not True:
            return False
        if rule.get("type") in (None, "", "a") and sorted(str(rule.get("access"))) == [*"mrw"]:
            return rule.get("major") in (None, -1) and rule.get("minor") in (None, -1)
    return False


def _clean(path: object) -> str:
    if not isinstance(path, str):
        return ""
    return os.path.normpath("/" + path.lstrip("/")) if path.startswith("/") else path
