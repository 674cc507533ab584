"""Keeping the loaded module's GSP firmware where the kernel finds it.

The kernel fetches it each time a GPU initialises, and a package upgrade may have removed it.
"""

import os
from contextlib import suppress

from hook import files, log
from hook.driver.store.manifest import DriverFile, DriverFiles
from hook.errors import describe

UPDATES = "/lib/firmware/updates"
# One more directory for the kernel to search. There is one such slot for the whole host.
SEARCH_PATH = "/sys/module/firmware_class/parameters/path"
_IN_STORE = "/files/firmware"


def missing(driver_files: DriverFiles) -> list[DriverFile]:
    release = os.uname().release
    searched = [
        *filter(None, [files.read_text(SEARCH_PATH).strip()]),
        *(f"{top}{below}" for top in (UPDATES, "/lib/firmware") for below in (f"/{release}", "")),
    ]
    return [
        file
        for file in _only_in_store(driver_files)
        if not any(os.path.exists(top + file.path.removeprefix("firmware")) for top in searched)
    ]


def provide(driver_files: DriverFiles) -> None:
    """Link what only the store still has, and take away the links that are no longer needed."""
    withdraw(keeping=driver_files.version if _only_in_store(driver_files) else "")
    try:
        for file in missing(driver_files):
            path = UPDATES + file.path.removeprefix("firmware")
            files.make_directories(os.path.dirname(path))
            with files.Replacement(path) as draft:
                os.symlink(file.source, draft)
            log.event("info", "firmware", f"linked {path} to the store, for the loaded module")
    except OSError as error:
        # A driver container needs that slot for itself.
        if driver_files.root == "/" and not files.read_text(SEARCH_PATH).strip():
            _set_search_path(driver_files.home + _IN_STORE)
        if missing(driver_files):
            problem = f"the kernel cannot be given its GSP firmware ({describe(error)})"
            log.warning("firmware", f"{problem}; an idle GPU will fail until the next reboot")


def withdraw(keeping: str = "") -> None:
    for version in {*files.list_directory(f"{UPDATES}/nvidia")} - {keeping}:
        directory = f"{UPDATES}/nvidia/{version}"
        for path in (f"{directory}/{name}" for name in files.list_directory(directory)):
            with suppress(OSError):
                if f"{_IN_STORE}/nvidia/{version}/" in os.readlink(path):
                    os.unlink(path)
                    os.rmdir(directory)
    slot = files.read_text(SEARCH_PATH).strip()
    if slot.endswith(_IN_STORE) and not slot.endswith(f"/{keeping}{_IN_STORE}"):
        _set_search_path("")


def _only_in_store(driver_files: DriverFiles) -> list[DriverFile]:
    return [
        file
        for file in driver_files.files
        if file.path.startswith("firmware/") and _IN_STORE in file.origin
    ]


def _set_search_path(path: str) -> None:
    with suppress(OSError), open(SEARCH_PATH, "w") as slot:
        slot.write(path or "\n")
