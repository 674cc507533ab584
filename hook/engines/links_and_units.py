"""What every engine shares: NVIDIA's program names on PATH, and the refresh units.

A package brings both. From a tarball or a wheel, `install` makes them.
"""

import os

from hook import programs
from hook.engines import daemons, disk, units
from hook.engines.base import Edit, Engine, Options, same_file
from hook.engines.disk import Link

# It comes before /usr/bin on PATH, so NVIDIA's programs are hidden and need not be removed.
LINK_DIRECTORY = "/usr/local/bin"
_UNIT_DIRECTORY = "/etc/systemd/system"
_PACKAGED_SERVICE = f"/usr/lib/systemd/system/{units.SERVICE}"


class LinksAndUnits(Engine):
    name = "host"

    def __init__(self, link_directory: str = LINK_DIRECTORY, with_units: bool = True) -> None:
        super().__init__()
        self._link_directory = link_directory
        self._with_units = with_units

    def plan(self, options: Options) -> list[Edit]:
        return [
            *(self._links() if self._link_directory else []),
            *(self._units() if self._with_units else []),
        ]

    def _links(self) -> list[Edit]:
        if not disk.is_writable(self._link_directory):
            self.notes.append(
                f"{self._link_directory} is read-only, so `--gpus` and k3s will not find gpuhook; "
                "name another directory on their PATH with --link-dir"
            )
            return []
        edits = []
        for name in programs.NAMES:
            target = programs.own(name)
            if not os.path.exists(target) or _is_first_on_path(name, target):
                continue
            path = f"{self._link_directory}/{name}"
            before = disk.read(path, is_link=True)
            if not isinstance(before, bytes):
                edits.append(Edit(path, "link", before, Link(target)))
            elif not same_file(path, target):
                self.notes.append(f"{path} is another program, and hides ours; remove it")
        return edits

    def _units(self) -> list[Edit]:
        if not daemons.has_systemd():
            self.notes.append("systemd is not running; run `gpuhook refresh` at each boot")
            return []
        # Units that an earlier tarball left would override the package's, so they follow too.
        is_local = os.path.exists(f"{_UNIT_DIRECTORY}/{units.SERVICE}")
        if os.path.exists(_PACKAGED_SERVICE) and not is_local:
            return []
        edits = [
            Edit(f"/etc/{name}", "whole", disk.read_file(f"/etc/{name}"), text.encode())
            for name, text in units.texts(programs.own()).items()
            # `systemctl mask` links a unit to /dev/null.
            if not os.path.islink(f"/etc/{name}")
        ]
        for unit in units.SERVICE, units.PATH:
            path = f"{_UNIT_DIRECTORY}/{units.WANTED_BY}.wants/{unit}"
            link = Link(f"{_UNIT_DIRECTORY}/{unit}")
            edits.append(Edit(path, "link", disk.read(path, is_link=True), link))
        return edits


def sync_units() -> None:
    """Have systemd follow unit files that were just written or removed."""
    if not daemons.has_systemd():
        return
    is_present = os.path.exists(f"{_UNIT_DIRECTORY}/{units.PATH}")
    if not is_present and not os.path.exists(_PACKAGED_SERVICE):
        daemons.run("systemctl", "stop", units.PATH)
    daemons.run("systemctl", "daemon-reload")
    if is_present:
        daemons.run("systemctl", "--no-block", "start", units.PATH)


def _is_first_on_path(name: str, target: str) -> bool:
    """On a service's PATH, which is not the caller's."""
    paths = [f"{directory}/{name}" for directory in programs.FALLBACK_PATH.split(":")]
    return any(same_file(path, target) for path in [*filter(os.path.exists, paths)][:1])
