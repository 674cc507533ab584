"""From a process to the cgroup that filters its devices."""

from __future__ import annotations

import os

from cgroups.rules import CgroupError

SYSTEMD_SOCKET = "/run/systemd/private"


class Cgroup:
    """`path` is the process's own directory, under the hierarchy's `mount`.

    `scope` is the directory of its systemd scope, or "". crun puts the process one level below.
    """

    __slots__ = ("mount", "path", "scope", "version")

    def __init__(self, version: int, mount: str, path: str, scope: str = "") -> None:
        self.version = version
        self.mount = mount
        self.path = path
        self.scope = scope

    @property
    def unit(self) -> str:
        return os.path.basename(self.scope)

    def at(self, path: str, subgroup: str = "container") -> Cgroup:
        """Another cgroup of this hierarchy, by its directory."""
        parent, name = os.path.split(path)
        scope = parent if name == subgroup else path
        managed = scope.endswith(".scope") and os.path.exists(SYSTEMD_SOCKET)
        return Cgroup(self.version, self.mount, path, scope if managed else "")

    def levels(self) -> list[str]:
        """Each directory whose filter belongs to the container, outermost first."""
        return [self.scope, self.path] if self.scope not in ("", self.path) else [self.path]

    def __repr__(self) -> str:
        return f"<cgroup v{self.version} {self.path}>"


def locate(pid: int, subgroup: str = "container") -> Cgroup:
    """`subgroup` is the name of the child that the runtime may have made in its scope."""
    memberships = parse_membership(_read(f"/proc/{pid}/cgroup"))
    mountinfo = _read("/proc/self/mountinfo")
    # On a hybrid host v1 filters devices, unless it is hidden from the runtime, and so from us.
    for version in sorted(memberships):
        if found := find_mount(mountinfo, version, memberships[version]):
            return Cgroup(version, found[0], found[0]).at(found[1], subgroup)
    raise CgroupError("no cgroup that filters devices is mounted; mount one, or set no-cgroups")


def hierarchy() -> Cgroup:
    """The top of the hierarchy that filters devices, as far as it is mounted here."""
    own = locate(os.getpid())
    return Cgroup(own.version, own.mount, own.mount)


def parse_membership(text: str) -> dict[int, str]:
    """From /proc/PID/cgroup: the path in each hierarchy that can filter devices, by version."""
    paths = {}
    for line in text.split("\n"):
        number, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if number == "0" or "devices" in controllers.split(","):
            paths[2 if number == "0" else 1] = path
    return paths


def find_mount(mountinfo: str, version: int, member: str) -> tuple[str, str] | None:
    """The hierarchy's mount point, and the directory of `member` in it."""
    marker = " - cgroup " if version == 1 else " - cgroup2 "
    found = []
    for line in mountinfo.split("\n"):
        if marker not in line:
            continue
        fields = line.split(" ")
        if len(fields) < 10 or (version == 1 and "devices" not in fields[-1].split(",")):
            continue
        # In a nested container the mount shows only a part of the hierarchy.
        root, mount = unescape(fields[3]).rstrip("/"), unescape(fields[4])
        if f"{member}/".startswith(f"{root}/") and ".." not in member[len(root) :].split("/"):
            found.append((mount, f"{mount}{member[len(root) :]}".rstrip("/")))
    # Containers' views of the hierarchy are mounted on the host too, at longer paths.
    return min(reversed(found), key=lambda pair: len(pair[0]), default=None)


def unescape(field: str) -> str:
    """Undo mountinfo's octal escapes."""
    for escape, char in (("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")):
        field = field.replace(escape, char)
    return field


def _read(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.read())
