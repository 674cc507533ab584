"""A scope's DeviceAllow, from which systemd writes the cgroup anew on every reload."""

from __future__ import annotations

import errno
import os
import stat
import time

from cgroups import dbus
from cgroups.location import SYSTEMD_SOCKET
from cgroups.rules import CgroupError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from cgroups.rules import Rule

_SERVICE = "org.freedesktop.systemd1"
_MANAGER = "/org/freedesktop/systemd1"
_TIMEOUT_SECONDS = 30


def device_path(rule: Rule) -> str:
    """systemd 240 and later read the numbers from this path. Older ones need it to exist."""
    return f"/dev/{'char' if rule.kind == 'c' else 'block'}/{rule.major}:{rule.minor}"


def _by_number(path: str) -> str:
    """An entry of DeviceAllow may name any node of the host's."""
    if not path.startswith("/") or path.startswith(("/dev/char/", "/dev/block/")):
        return path
    try:
        status = os.stat(path)
    except OSError:
        return path
    kind = "char" if stat.S_ISCHR(status.st_mode) else "block"
    return f"/dev/{kind}/{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"


class Scope:
    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._connection: dbus.Connection | None = None
        self._allowed: list[tuple[str, str]] = []

    def __enter__(self) -> Scope:
        self._allowed = self._property("DeviceAllow")
        return self

    def __exit__(self, *_: object) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def filters_devices(self) -> bool:
        """If not, a first entry would turn filtering on and take every other device away."""
        return bool(self._allowed) or self._property("DevicePolicy") != "auto"

    def missing(self, rules: Sequence[Rule]) -> list[Rule]:
        present = {(path, letter) for path, access in self._allowed for letter in access}
        return [
            rule
            for rule in rules
            if any((device_path(rule), letter) not in present for letter in rule.access)
        ]

    def allow(self, rules: Sequence[Rule]) -> None:
        # An empty list would clear DeviceAllow; any other is appended.
        if entries := [(device_path(rule), rule.access) for rule in self.missing(rules)]:
            self._set(("DeviceAllow", ("a(ss)", entries)))

    def withdraw(self, rules: Sequence[Rule]) -> None:
        gone = {device_path(rule): rule.access for rule in rules}
        left = [
            (path, "".join(one for one in access if one not in gone.get(_by_number(path), "")))
            for path, access in self._allowed
        ]
        if left == self._allowed:
            return
        kept = [(path, access) for path, access in left if access]
        # In one call, so that systemd never applies the empty list.
        changes: list[Any] = [("DeviceAllow", ("a(ss)", [])), ("DeviceAllow", ("a(ss)", kept))]
        if not kept and self._property("DevicePolicy") == "auto":
            changes.append(("DevicePolicy", ("s", "closed")))  # Or nothing would be filtered.
        self._set(*changes)

    def _set(self, *changes: Any) -> None:
        manager = f"{_SERVICE}.Manager"
        self._call(_MANAGER, manager, "SetUnitProperties", "sba(sv)", self._unit, True, changes)

    def _property(self, name: str) -> Any:
        label = "".join(
            chr(byte) if bytes([byte]).isalnum() else f"_{byte:02x}" for byte in self._unit.encode()
        )
        path, properties = f"{_MANAGER}/unit/{label}", "org.freedesktop.DBus.Properties"
        return self._call(path, properties, "Get", "ss", f"{_SERVICE}.Scope", name)[0]

    def _call(self, *call: Any) -> list[Any]:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while True:
            try:
                if not self._connection:
                    self._connection = dbus.Connection(SYSTEMD_SOCKET, _SERVICE, _TIMEOUT_SECONDS)
                return self._connection.call(*call)
            except dbus.RemoteError as error:
                raise CgroupError(
                    errno.EIO, f"systemd refused {call[2]}: {error.args[-1]}", self._unit
                ) from None
            except (ConnectionError, FileNotFoundError, BlockingIOError, TimeoutError):
                # daemon-reexec drops every connection, and for a moment the socket.
                self.__exit__()
                if time.monotonic() > deadline:
                    raise CgroupError(
                        errno.ETIMEDOUT,
                        f"systemd did not answer in {_TIMEOUT_SECONDS} s; see `systemctl status`",
                        self._unit,
                    ) from None
                time.sleep(0.02)
