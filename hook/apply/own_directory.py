"""The driver's directory as a tmpfs of the container's own, where the host has none to mount."""

import os
from collections.abc import Callable, Sequence

from hook.driver.store.manifest import View
from hook.image.root import Image
from hook.linux import mounts, selinux
from hook.plan.model import Mount

_RESTRICTED = mounts.NO_SUID | mounts.NO_DEV


class OwnDirectory:
    def __init__(self, view: View, selinux_label: str) -> None:
        self._view = view
        self._options = f"mode=755,size=1m{selinux.mount_option(selinux_label)}"

    def lay(
        self, image: Image, wanted: Sequence[Mount], bind: Callable[[Mount], None]
    ) -> list[Mount]:
        """Make the first of `wanted` and those inside it, and return the ones that are left.

        Files of our own making are mounted from here too, since the container's /dev may be the
        host's, and there is then no other place for them.
        """
        top, left = wanted[0].target, []
        place = image.mount_point(top, is_directory=True)
        with mounts.new("tmpfs", *place, _RESTRICTED, self._options) as tmpfs:
            image.adopt(tmpfs)
            for mount in wanted[1:]:
                if mount.target.startswith(f"{top}/"):
                    bind(mount)
                elif not mount.text or not _cover(image, mount, top):
                    left.append(mount)
            for file in self._view.files:
                folder, name = os.path.split(f"{top}/{file.path}")
                for alias in (alias for alias in file.names if alias != name):
                    image.symlink(f"{folder}/{alias}", name)
            mounts.restrict(tmpfs, mounts.READ_ONLY)
        return left


def _cover(image: Image, mount: Mount, top: str) -> bool:
    copy = f"{top}/.{os.path.basename(mount.target)}"
    try:
        place = image.mount_point(mount.target, is_directory=False)
    except OSError:
        return False  # Whoever mounts the rest meets this too, and reports it.
    image.write(copy, mount.text.encode())
    with image.open_file(copy) as source:
        mounts.bind(source, *place, mounts.READ_ONLY | _RESTRICTED)
    return True
