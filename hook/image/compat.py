"""An image's own libcuda, meant for hosts with an older driver."""

from __future__ import annotations

from hook import jsonio
from hook.image.elf import Elf
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.image.root import Image

_MAX_FILES = 1024


class CudaCompat(Record):
    # With no link in it.
    directory: str
    version: str
    # The driver branches that it says it works on. None if it does not say.
    branches: Sequence[int] | None
    # The soname and ld.so.cache flags of each library beside it.
    libraries: Sequence[tuple[str, int]]
    # Where its files really are.
    files: Sequence[str] = ()
    # The version of CUDA that it says it has, or "".
    cuda: str = ""


def read_compat(image: Image, directory: str) -> CudaCompat | None:
    """None for a directory that is not one of its own, such as a library directory."""
    names = image.names(directory, _MAX_FILES + 1)
    if len(names) > _MAX_FILES:
        return None
    libcudas = [name for name in names if name.startswith("libcuda.so.") and name.count(".") > 2]
    if len(libcudas) != 1:
        return None
    libraries = []
    branches, cuda = None, ""
    real_files = []
    for name in names:
        try:
            with image.open_file(f"{directory}/{name}") as fd:
                real_files.append(image.resolve(f"{directory}/{name}"))
                elf = Elf(fd)
                if elf.soname() == name and (flags := elf.cache_flags()):
                    libraries.append((name, flags))
                if name == libcudas[0]:
                    branches, cuda = (
                        supported_branches(elf),
                        str((_note(elf) or {}).get("cuda version", "")),
                    )
        except (OSError, ValueError):
            continue
    version = libcudas[0].removeprefix("libcuda.so.")
    return CudaCompat(
        image.resolve(directory), version, branches, tuple(libraries), real_files, cuda
    )


def supported_branches(elf: Elf) -> list[int] | None:
    if (note := _note(elf)) is None:
        return None
    listed = branches if isinstance(branches := note.get("driver"), list) else []
    return [branch for branch in listed if type(branch) is int]


def _note(elf: Elf) -> dict[str, object] | None:
    for owner, _, content in elf.notes():
        if owner == b"NVIDIA Corporation" and content.startswith(b"{"):
            try:
                # NVIDIA's libraries say "driver", and its toolkit takes any case.
                return dict(jsonio.loads(content.rstrip(b"\0").lower()))
            except (ValueError, ImportError):  # Wording the error takes an import.
                return {}
    return None
