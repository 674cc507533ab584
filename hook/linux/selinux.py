"""Labels that let a confined container use what we make for it."""

from __future__ import annotations

import os

from hook.errors import InputError, quote

_READABLE_BY_CONTAINERS = b"system_u:object_r:container_ro_file_t:s0"


def is_enabled() -> bool:
    return os.path.exists("/sys/fs/selinux/enforce")


def share(path: str) -> None:
    """Let every container read one of our files. A policy without that type fails nothing."""
    if is_enabled():
        try:
            os.setxattr(path, "security.selinux", _READABLE_BY_CONTAINERS, follow_symlinks=False)
        except OSError:
            pass


def mount_option(label: str) -> str:
    """What to append to a new filesystem's options, for it to be the container's."""
    if not label or not is_enabled():
        return ""
    if '"' in label or not label.isprintable():
        raise InputError(
            f"linux.mountLabel is {quote(label)}, which is no label", "correct the spec"
        )
    return f',context="{label}"'
