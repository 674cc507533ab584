"""What kind of image this is, as far as loading libraries goes."""

from __future__ import annotations

import os

from hook import jsonio
from hook.image.elf import Elf
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.image.root import Image

MACHINE = os.uname().machine
COMPAT_DIR = "/usr/local/cuda/compat"
_MAX_COMPAT_FILES = 64


class CudaCompat(Record):
    """The image's own libcuda, meant for hosts with an older driver."""

    version: str
    # The driver branches that it says it works on. None if it does not say.
    branches: Sequence[int] | None
    # The soname and ld.so.cache flags of each library beside it.
    libraries: Sequence[tuple[str, int]]


class Layout(Record):
    lib: str
    lib32: str
    xorg: str
    is_musl: bool = False
    compat: CudaCompat | None = None


def inspect(image: Image) -> Layout:
    multiarch = f"/usr/lib/{MACHINE}-linux-gnu"
    is_musl = image.status(f"/lib/ld-musl-{MACHINE}.so.1") is not None
    if image.is_directory(multiarch) or image.is_directory(multiarch.removeprefix("/usr")):
        directories = multiarch, "/usr/lib/i386-linux-gnu", "/usr/lib/xorg/modules"
        is_musl = False  # Debian's musl package sits beside glibc.
    elif is_musl:
        directories = "/usr/lib", "/usr/lib32", "/usr/lib/xorg/modules"
    else:
        # Arch has one directory under both names; RHEL keeps /usr/lib for 32 bits.
        lib, lib64 = image.status("/usr/lib"), image.status("/usr/lib64")
        merged = lib is not None and lib64 is not None and os.path.samestat(lib, lib64)
        directories = (
            "/usr/lib64",
            "/usr/lib32" if merged else "/usr/lib",
            "/usr/lib64/xorg/modules",
        )
    return Layout(*directories, is_musl, _cuda_compat(image))


def _cuda_compat(image: Image) -> CudaCompat | None:
    names = image.names(COMPAT_DIR, _MAX_COMPAT_FILES)
    libcudas = [name for name in names if name.startswith("libcuda.so.") and name.count(".") > 2]
    if len(libcudas) != 1:
        return None
    libraries = []
    branches = None
    for name in names:
        try:
            with image.open_file(f"{COMPAT_DIR}/{name}") as fd:
                elf = Elf(fd)
                if elf.soname() == name and (flags := elf.cache_flags()):
                    libraries.append((name, flags))
                if name == libcudas[0]:
                    branches = supported_branches(elf)
        except (OSError, ValueError):
            continue
    return CudaCompat(libcudas[0].removeprefix("libcuda.so."), branches, tuple(libraries))


def supported_branches(elf: Elf) -> list[int] | None:
    for owner, _, content in elf.notes():
        if owner == b"NVIDIA Corporation" and content.startswith(b"{"):
            try:
                branches = jsonio.loads(content.rstrip(b"\0")).get("Driver")
            except (ValueError, ImportError):  # Wording the error takes an import.
                return []
            listed = branches if isinstance(branches, list) else []
            return [branch for branch in listed if type(branch) is int]
    return None
