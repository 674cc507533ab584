"""Covering /proc/driver/nvidia, so that a container sees its own GPUs and makes no nodes."""

from __future__ import annotations

import os

from hook import files
from hook.driver.kernel import PROC
from hook.linux import mounts, selinux
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from hook.image.root import Image

_RESTRICTED = mounts.NO_SUID | mounts.NO_DEV | mounts.NO_EXEC


class Masks(Record):
    # By name, under /proc/driver/nvidia.
    copies: Mapping[str, str]
    # The host's paths that show through.
    sources: Sequence[str]


def masked_params() -> str:
    """With ModifyDeviceFiles at 1, NVIDIA's libraries make a node for every GPU of the host."""
    return files.read_text(f"{PROC}/params").replace("ModifyDeviceFiles: 1", "ModifyDeviceFiles: 0")


def read_masks(shown: Sequence[str]) -> Masks:
    copies = {name: files.read_text(f"{PROC}/{name}") for name in ("version", "registry")}
    paths = [f"{PROC}/{name}" for name in shown]
    return Masks({**copies, "params": masked_params()}, [*filter(os.path.exists, paths)])


def cover(
    image: Image, masks: Masks, open_source: Callable[[str], files.Descriptor], selinux_label: str
) -> None:
    # A nested container's procfs may lack the driver's directory, which its libraries read.
    covered = next((path for path in (PROC, "/proc/driver") if image.is_directory(path)), None)
    if covered is None:
        return  # It has no procfs, or the host's own.
    options = f"mode=555,size=1m{selinux.mount_option(selinux_label)}"
    with mounts.new("tmpfs", *image.place(covered), _RESTRICTED, options) as tmpfs:
        image.adopt(tmpfs)
        image.directory(f"{PROC}/gpus")
        for name, text in masks.copies.items():
            image.write(f"{PROC}/{name}", os.fsencode(text))
        for path in masks.sources:
            with open_source(path) as source:
                place = image.mount_point(path, os.path.isdir(source))
                mounts.bind(source, *place, mounts.READ_ONLY | _RESTRICTED)
        mounts.restrict(tmpfs, mounts.READ_ONLY)
