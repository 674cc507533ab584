"""What every engine shares: NVIDIA's program names on PATH, and the refresh units.

A package brings both. From a tarball or a wheel, `install` makes them.
"""

import os

from hook import programs
from hook.engines import daemons, disk, own, units
from hook.engines.base import Edit, Engine, Options, same_file
from hook.engines.disk import Link
from hook.engines.install_record import Installed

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

    def strays(self, part: Installed | None, has_record: bool) -> list[Edit]:
        """Those that the record does not know. Beside a whole record, a link is the user's own."""
        known = part.entries if part else {}
        texts = [f"/etc/{name}" for name in units.texts("")]
        edits = [
            Edit(path, "whole", disk.read_file(path), None)
            for path in texts
            if path not in known and os.path.isfile(path) and not os.path.islink(path)
        ]
        links = [_wanted(unit) for unit in (units.SERVICE, units.PATH) if edits]
        if edits or not has_record:
            paths = [f"{self._link_directory}/{name}" for name in programs.NAMES]
            links += [path for path in paths if os.path.islink(path) and _leads_to_gpuhook(path)]
        unknown = [path for path in links if path not in known and os.path.islink(path)]
        return [*(Edit(path, "link", disk.read(path, True), None) for path in unknown), *edits]

    def _links(self) -> list[Edit]:
        if not disk.is_writable(self._link_directory):
            self.notes.append(
                f"{self._link_directory} is read-only, so `--gpus` and k3s will not find gpuhook; "
                "name another directory on their PATH with --link-dir"
            )
            return []
        edits = []
        for name in programs.NAMES:
            target = own.program(name)
            if not os.path.exists(programs.own(name)) or _is_first_on_path(name, target):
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
            for name, text in units.texts(own.program()).items()
            # `systemctl mask` links a unit to /dev/null.
            if not os.path.islink(f"/etc/{name}")
        ]
        for unit in units.SERVICE, units.PATH:
            path = _wanted(unit)
            link = Link(f"{_UNIT_DIRECTORY}/{unit}")
            edits.append(Edit(path, "link", disk.read(path, is_link=True), link))
        return edits


def sync_units() -> None:
    """Have systemd follow unit files that were just written or removed."""
    if not daemons.has_systemd():
        return
    is_present = os.path.exists(f"{_UNIT_DIRECTORY}/{units.PATH}")
    if not is_present and not os.path.exists(_PACKAGED_SERVICE):
        daemons.run("systemctl", "stop", units.PATH, units.TIMER)
    daemons.run("systemctl", "daemon-reload")
    if is_present:
        daemons.run("systemctl", "--no-block", "start", units.PATH)


def _wanted(unit: str) -> str:
    return f"{_UNIT_DIRECTORY}/{units.WANTED_BY}.wants/{unit}"


def _leads_to_gpuhook(link: str) -> bool:
    """To any copy of it, even one that has gone. pip's own link to the command is not ours."""
    directory, name = os.path.split(os.readlink(link))
    if not programs.is_bundle() and os.path.basename(link) == name:
        return False
    return name.startswith("gpuhook") or directory.endswith("/compat")


def _is_first_on_path(name: str, target: str) -> bool:
    """On a service's PATH, which is not the caller's."""
    return any(same_file(path, target) for path in own.find_as_service(name)[:1])
