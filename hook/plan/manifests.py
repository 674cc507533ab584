"""Where the files go by which Vulkan, EGL, OpenCL and Xorg find the driver.

A loader reads several directories, and lists a GPU once for each file that leads to it. So ours
takes the place of an image's own copy, under whatever name, and further copies are blanked.
"""

from __future__ import annotations

from hook.architecture import SUPPORTED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from hook.driver.store.manifest import DriverFile

# Where each loader looks. The others look in /etc and /usr/share.
_TOPS = {
    "vulkan": ("/etc", "/etc/xdg", "/usr/local/share", "/usr/share"),
    "OpenCL": ("/etc",),
}
_ENDINGS = (".json", ".icd", ".conf")
_NOISE = (*SUPPORTED, "64")


def is_manifest(file: DriverFile) -> bool:
    return file.path.startswith("share/") and file.path.endswith(_ENDINGS)


def directories(file: DriverFile) -> list[str]:
    below = file.path.removeprefix("share").rpartition("/")[0]
    return [top + below for top in _TOPS.get(below.split("/")[1], ("/etc", "/usr/share"))]


def copies(file: DriverFile, listings: Mapping[str, Sequence[str]]) -> list[str]:
    """The root's files that stand for the same thing as ours."""
    ours = _meaning(file.path.rpartition("/")[2])
    return [
        f"{directory}/{name}"
        for directory in directories(file)
        for name in listings.get(directory, ())
        if _meaning(name) == ours
    ]


def among(file: DriverFile, paths: Sequence[str]) -> list[str]:
    """Those of the paths that a container's variables name which are meant for this file."""
    ours = _meaning(file.path.rpartition("/")[2])
    return [path for path in paths if _meaning(path.rpartition("/")[2]) == ours]


def identity(file: DriverFile) -> tuple[str, str]:
    directory, _, name = file.path.rpartition("/")
    return directory, _meaning(name)


def _meaning(name: str) -> str:
    """10_nvidia.json is 50_nvidia.json, and nvidia_icd.json is nvidia_icd.x86_64.json."""
    for noise in _NOISE:
        name = name.replace(noise, "")
    return name.lstrip("0123456789_-").replace("..", ".")
