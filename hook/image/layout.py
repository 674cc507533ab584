"""What kind of image this is, as far as loading libraries goes."""

from __future__ import annotations

import os

from hook.architecture import NATIVE
from hook.config.settings import COMPAT_DIR
from hook.image import search, sites
from hook.image.compat import CudaCompat, read_compat
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence

    from hook.image.ldcache import Entry
    from hook.image.root import Image

MUSL_PATH_FILE = f"/etc/ld-musl-{NATIVE.name}.path"
_MAX_LISTED = 1024


class Layout(Record):
    lib: str
    lib32: str
    xorg: str
    is_musl: bool = False
    compat: CudaCompat | None = None
    # Where musl's loader looks.
    musl_path: Sequence[str] = ()
    # Libraries that only a fresh run of ldconfig would bring into the image's cache.
    unlisted: Sequence[Entry] = ()
    shadows: Sequence[search.Shadow] = ()
    # The names of NVIDIA's in each directory that was asked about, and what they are.
    listings: Mapping[str, Sequence[str]] = {}
    occupants: Mapping[str, sites.Occupant] = {}
    # Of the places where the host has a link to a directory, those where no link can go.
    real_directories: Sequence[str] = ()


def inspect(
    image: Image,
    searched: Mapping[str, Sequence[str]] | None = None,
    listed: Iterable[str] = (),
    compat_dir: str = COMPAT_DIR,
) -> Layout:
    """`searched` has the directories that are searched before ours, and our names to seek there."""
    listings = {
        directory: [name for name in image.peek(directory, _MAX_LISTED) if "nvidia" in name]
        for directory in listed
    }
    multiarch = f"/usr/lib/{NATIVE.triplet}"
    multiarch32 = f"/usr/lib/{NATIVE.compat32.triplet}" if NATIVE.compat32 else "/usr/lib32"
    is_musl = image.status(f"/lib/ld-musl-{NATIVE.name}.so.1") is not None
    if image.is_directory(multiarch) or image.is_directory(multiarch.removeprefix("/usr")):
        directories = multiarch, multiarch32, "/usr/lib/xorg/modules"
        is_musl = False  # Debian's musl package sits beside glibc.
    elif image.peek(multiarch, 1) or image.peek(multiarch.removeprefix("/usr"), 1):
        # A volume has it. Debian's loader also searches /usr/lib.
        directories = "/usr/lib", multiarch32, "/usr/lib/xorg/modules"
    elif is_musl:
        directories = "/usr/lib", "/usr/lib32", "/usr/lib/xorg/modules"
    else:
        # Arch has one directory under both names; RHEL keeps /usr/lib for 32 bits.
        lib, lib64 = image.status("/usr/lib"), image.status("/usr/lib64")
        merged = lib is not None and lib64 is not None and os.path.samestat(lib, lib64)
        lib32 = "/usr/lib32" if merged else "/usr/lib"
        directories = "/usr/lib64", lib32, "/usr/lib64/xorg/modules"
    return Layout(
        *directories,
        is_musl,
        read_compat(image, compat_dir) if compat_dir else None,
        search.musl_path(image, MUSL_PATH_FILE) if is_musl else (),
        () if is_musl else search.unlisted_libraries(image, directories[:2]),
        search.shadows(image, searched or {}),
        listings,
        sites.occupants(image, (f"{one}/{name}" for one in listings for name in listings[one])),
    )
