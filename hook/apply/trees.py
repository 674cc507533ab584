"""A plan's mounts as finished trees, which `move_mount` can put in a running container."""

import os
from collections.abc import Sequence

from hook.apply import procfs
from hook.files import Descriptor
from hook.image.root import Image
from hook.linux import mounts, syscalls
from hook.linux.workshop import Workshop
from hook.plan.model import Mount

_TOP = "/top"


def of_mount(workshop: Workshop, mount: Mount, inner: Sequence[Mount] = ()) -> Descriptor:
    """`inner` are the mounts that lie in this one."""
    with workshop.bench() as bench, Image(bench) as image:
        _bind(mount, *image.mount_point(_TOP, mount.is_directory))
        with image.open_anywhere(_TOP) as top:
            image.adopt(top)
            for one in inner:
                _bind(one, *image.place(_TOP + one.target.removeprefix(mount.target)))
            return _taken(top)


def of_data(workshop: Workshop, data: bytes) -> Descriptor:
    with workshop.bench() as bench, Image(bench) as image:
        image.write(_TOP, data)
        return of_mount(workshop, Mount(bench + _TOP, _TOP))


def of_node(workshop: Workshop, source: str) -> Descriptor:
    flags = mounts.READ_ONLY | mounts.NO_SUID | mounts.NO_EXEC
    with workshop.bench() as bench, Image(bench) as image, _open(source) as node:
        mounts.bind(node, *image.mount_point(_TOP, is_directory=False), flags)
        with image.open_anywhere(_TOP) as top:
            return _taken(top)


def of_procfs(workshop: Workshop, shown: Sequence[str], covered: str, label: str) -> Descriptor:
    with workshop.bench() as bench, Image(bench) as image:
        image.directory(covered)
        procfs.cover(image, procfs.read_masks(shown), _open, label)
        with image.open_anywhere(covered) as top:
            return _taken(top)


def _bind(mount: Mount, parent: int, name: str) -> None:
    flags = mounts.NO_SUID | (0 if mount.source == os.devnull else mounts.NO_DEV)
    flags |= 0 if mount.writable else mounts.READ_ONLY
    flags |= 0 if mount.executable else mounts.NO_EXEC
    # What is writable lies in /tmp, where its owner could swap it for a link.
    with _open(mount.source, os.O_NOFOLLOW * mount.writable) as source:
        mounts.bind(source, parent, name, flags)


def _open(path: str, flags: int = 0) -> Descriptor:
    return Descriptor(os.open(path, os.O_PATH | flags))


def _taken(top: int) -> Descriptor:
    mounts.make_private(top)
    return syscalls.open_tree(top)
