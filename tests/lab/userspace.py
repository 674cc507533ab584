"""Installing NVIDIA's real userspace on the lab's host, or under a driver root.

Each file is copied once for the life of the lab, onto the filesystem of /usr and /var/lib. From
there an installation, and a store made of it, is only hard links.
"""

import contextlib
import errno
import functools
import os
import re
import shutil
from pathlib import Path

from tests.lab import parts, system
from tests.lab.base import sh, stamp, write

DEPOT = Path("/var/lib/lab")
LD_CACHE = Path("/etc/ld.so.cache")
CUDA_VERSIONS = {"535": 12020, "550": 12040}
# The 64-bit and the 32-bit library directory.
FLAT_LAYOUTS = {
    "runfile": ("usr/lib/x86_64-linux-gnu", "usr/lib/i386-linux-gnu"),
    "rhel": ("usr/lib64", "usr/lib"),
}
_copies = {}
_ld_caches = {}


def full_version(version):
    """`550` is Debian's version on that branch; a version with dots is itself."""
    version = str(version)
    return version if "." in version else (parts.path(f"driver-{version}") / "version").read_text()


class Installation:
    """One driver's files under one root. `files` and `links` are their paths on the host."""

    def __init__(self, branch, layout, root, extras, real_nvml):
        self.root = root
        self.version = full_version(branch)
        self.cuda_version = CUDA_VERSIONS[branch]
        self.files, self.links = [], []
        entries = {}
        for name in (f"driver-{branch}", *(f"driver-{branch}-{extra}" for extra in extras)):
            entries.update(_entries(parts.path(name) / "root", layout))
        backing = root if root == Path("/") else _furnish(root)
        for name, source in entries.items():
            path = root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            if isinstance(source, str):
                path.symlink_to(source)
                self.links.append(path)
                continue
            if path.name == f"libnvidia-ml.so.{self.version}" and not real_nvml:
                stand_in = parts.path("nvml") / "libnvidia-ml.so"
                write(path, stamp(stand_in, f"{self.version} {self.cuda_version}"))
            else:
                _link_or_copy(_copy_in_depot(source), backing / name)
            self.files.append(path)
        self.config = root / "etc/ld.so.conf.d/lab-driver.conf"
        directories = FLAT_LAYOUTS["runfile" if layout == "debian" else layout]
        write(self.config, "".join(f"/{path}\n" for path in directories))
        update_ld_cache(root, tuple(entries))

    def find(self, name):
        """The one regular file whose name starts with `name`."""
        [path] = [path for path in self.files if path.name.startswith(name)]
        return path

    def remove(self):
        for path in (*self.files, *self.links, self.config):
            if path.is_dir() and not path.is_symlink():
                system.remove(path)
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                path.unlink()
        for directory in {path.parent for path in self.files if "nvidia" in path.parent.parts}:
            with contextlib.suppress(OSError):
                directory.rmdir()


def update_ld_cache(root, contents):
    """Run the host's ldconfig, or reuse its answer for the same contents of /."""
    if root != Path("/"):
        sh("/sbin/ldconfig", "-X", "-r", root)
    elif contents in _ld_caches:
        write(LD_CACHE, _ld_caches[contents])
    else:
        sh("/sbin/ldconfig", "-X")
        _ld_caches[contents] = LD_CACHE.read_bytes()


def _furnish(root):
    """Give a driver root a skeleton. Return the path by which hard links can reach it."""
    backing = root
    root.mkdir(parents=True, exist_ok=True)
    if root.is_relative_to("/run"):
        # As a driver container does, which binds its own root to /run/nvidia/driver.
        backing = DEPOT / "roots" / str(root).replace("/", "-")
        backing.mkdir(parents=True, exist_ok=True)
        if not backing.samefile(root):
            system.mount(backing, root, flags=system.MS_BIND)
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True, exist_ok=True)
        if not (root / name).exists():
            (root / name).symlink_to(f"usr/{name}")
    write(root / "etc/ld.so.conf", "include /etc/ld.so.conf.d/*.conf\n")
    return backing


@functools.cache
def _entries(tree, layout):
    """Each path of a part in a layout, with its file (a Path) or its link's target (a str)."""
    entries = {}
    for directory, _, names in os.walk(tree):
        for path in (Path(directory, name) for name in sorted(names)):
            entries[str(path.relative_to(tree))] = os.readlink(path) if path.is_symlink() else path
    return entries if layout == "debian" else dict(_flatten(entries, *FLAT_LAYOUTS[layout]))


def _flatten(entries, lib64, lib32):
    """Move Debian's files to where NVIDIA's installer puts them."""
    moves = (
        (r"usr/lib/x86_64-linux-gnu/(nvidia/current/)?", f"{lib64}/"),
        (r"usr/lib/i386-linux-gnu/(nvidia/current/)?", f"{lib32}/"),
        (r"usr/lib/nvidia/current/(?=nvidia_drv)", f"{lib64}/xorg/modules/drivers/"),
        (r"usr/lib/nvidia/current/(?=libglxserver)", f"{lib64}/xorg/modules/extensions/"),
        (r"usr/lib/nvidia/current/(?=nvidia-(smi|debugdump|bug-report.sh)$)", "usr/bin/"),
        (r"usr/sbin/", "usr/bin/"),
        (r"etc/nvidia/current/(?=nvidia-drm-outputclass)", "usr/share/X11/xorg.conf.d/"),
        (rf"{lib64}/(?=libvdpau)", f"{lib64}/vdpau/"),
        (rf"{lib64}/(?=nvidia-drm_gbm)", f"{lib64}/gbm/"),
        (rf"{lib64}/(?=nvoptix.bin)", "usr/share/nvidia/"),
    )
    for debian_name, source in entries.items():
        if isinstance(source, str) and source.startswith("/"):
            continue
        name = debian_name
        for pattern, replacement in moves:
            name = re.sub(f"^{pattern}", replacement, name)
        if not name.startswith("usr/lib/nvidia/"):
            yield name, f"../{source}" if "/gbm/" in name else source


def _copy_in_depot(source):
    """A copy of a cached file, made afresh if a test has changed the last one through a link."""

    def fingerprint():
        status = copy.stat()
        return status.st_size, status.st_mtime_ns, status.st_mode, status.st_uid, status.st_gid

    copy = DEPOT / "files" / str(source).lstrip("/")
    if source not in _copies or _copies[source] != fingerprint():
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.unlink(missing_ok=True)
        shutil.copy2(source, copy)
        _copies[source] = fingerprint()
    return copy


def _link_or_copy(source, path):
    try:
        os.link(source, path)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        shutil.copy2(source, path)
