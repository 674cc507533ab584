"""Room to write in a root on a read-only filesystem.

Each top directory that we write in gets an overlay, in the container's namespace alone. Its upper
layer is a tmpfs that lies hidden beneath it, and it is made read-only once we are done.
"""

from __future__ import annotations

import os
import stat

from hook.linux import mounts, namespaces, selinux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.files import Descriptor
    from hook.image.root import Image


class Layers:
    def __init__(self, selinux_label: str) -> None:
        self._context = selinux.mount_option(selinux_label)
        self._overlays: list[Descriptor] = []

    def lay(self, image: Image, paths: Sequence[str]) -> None:
        """Make `paths` writable, where the kernel lets us. The writer reports the rest."""
        volumes = namespaces.mounted_on(image.fd)
        for name in _top_directories(image, paths, volumes):
            inside = {one: image.open_anywhere(one) for one in volumes if _is_in(one, f"/{name}")}
            with self._cover(image, name) as top:
                image.adopt(top)
            for path, volume in inside.items():
                with volume, image.open(path) as target:
                    mounts.bind_as_it_is(volume, target, recursive=True)
        image.forget_directories()

    def seal(self) -> None:
        while self._overlays:
            with self._overlays.pop() as overlay:
                mounts.restrict(overlay, mounts.READ_ONLY)

    def _cover(self, image: Image, name: str) -> Descriptor:
        flags = os.fstatvfs(image.fd).f_flag & (mounts.NO_SUID | mounts.NO_DEV | mounts.NO_EXEC)
        with (
            image.open(f"/{name}/.") as lower,
            mounts.new("tmpfs", image.fd, name, 0, f"mode=700,size=32m{self._context}") as tmpfs,
        ):
            status = os.fstat(lower)
            for directory in ("upper", "work"):
                os.mkdir(directory, stat.S_IMODE(status.st_mode), dir_fd=tmpfs)
            layers = f"lowerdir=fd/{lower},upperdir=fd/{tmpfs}/upper,workdir=fd/{tmpfs}/work"
            try:
                os.chown("upper", status.st_uid, status.st_gid, dir_fd=tmpfs)
                overlay = mounts.new("overlay", image.fd, name, flags, layers + self._context)
                self._overlays.append(overlay)
            except OSError:
                # As in a user namespace before Linux 5.11. The directory goes back on top.
                mounts.bind_as_it_is(lower, tmpfs, recursive=False)
        return image.open_anywhere(f"/{name}")


def _top_directories(image: Image, paths: Sequence[str], volumes: Sequence[str]) -> list[str]:
    names = set()
    for path in paths:
        try:
            real = image.resolve(os.path.dirname(path))
        except OSError:
            continue
        name = real.split("/")[1]
        if name and not any(_is_in(real, one) for one in volumes) and image.is_directory(name):
            names.add(name)
    return sorted(names)


def _is_in(path: str, directory: str) -> bool:
    return f"{path}/".startswith(f"{directory}/")
