"""What an ELF file needs, and whether it loads on every host that gpuhook supports."""

import io
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from elftools.elf.elffile import ELFFile
from elftools.elf.enums import ENUM_E_MACHINE

from hook.architecture import Architecture

MAGIC = b"\x7fELF"
# RHEL 8's.
GLIBC = (2, 28)


def needs(content: bytes) -> set[str]:
    """The libraries of an ELF file by name, and its loader by path."""
    found = set()
    if content.startswith(MAGIC):
        segment: Any
        for segment in ELFFile(io.BytesIO(content)).iter_segments():
            if segment["p_type"] == "PT_INTERP":
                found.add(segment.get_interp_name())
            elif segment["p_type"] == "PT_DYNAMIC":
                found.update(tag.needed for tag in segment.iter_tags("DT_NEEDED"))
    return found


def require_loadable(files: Iterable[tuple[str, bytes]], architecture: Architecture) -> None:
    """End the build if any of these files, each a name and its content, has a fault."""
    found = [f"{name} {one}" for name, content in files for one in faults(content, architecture)]
    if found:
        sys.exit("\n  ".join([f"these would not load on every {architecture.name} host:", *found]))


def faults(content: bytes, architecture: Architecture) -> Iterator[str]:
    if not content.startswith(MAGIC):
        return
    elf = ELFFile(io.BytesIO(content))
    if ENUM_E_MACHINE.get(elf["e_machine"]) != architecture.elf_machine or elf.elfclass != 64:
        yield f"is for another processor ({elf['e_machine']}, {elf.elfclass} bits)"
        return
    if not _fits_pages(elf, architecture.page_size):
        yield f"cannot load with {architecture.page_size // 1024} KiB pages"
    for version in sorted(set(_versions_needed(elf))):
        if _is_newer_glibc(version):
            yield f"needs {version}, which glibc {GLIBC[0]}.{GLIBC[1]} lacks"


def _fits_pages(elf: ELFFile, page: int) -> bool:
    headers = map(elf._get_segment_header, range(elf.num_segments()))
    loads = [header for header in headers if header["p_type"] == "PT_LOAD"]
    # mmap needs the second. Before 2.35, glibc insists on the first too.
    if any(one["p_align"] % page or (one["p_vaddr"] - one["p_offset"]) % page for one in loads):
        return False
    # Of two segments in one page, the later would replace the end of the earlier.
    return all(
        (earlier["p_vaddr"] + earlier["p_memsz"] - 1) // page < later["p_vaddr"] // page
        for earlier, later in itertools.pairwise(loads)
    )


def _versions_needed(elf: ELFFile) -> Iterator[str]:
    section: Any = elf.get_section_by_name(".gnu.version_r")
    for _, versions in section.iter_versions() if section else ():
        yield from (version.name for version in versions)


def _is_newer_glibc(version: str) -> bool:
    if number := re.match(r"GLIBC_(\d+)\.(\d+)", version):
        return (int(number[1]), int(number[2])) > GLIBC
    # Such as GLIBC_ABI_DT_RELR. The first of these came with 2.36.
    return version.startswith("GLIBC_ABI_")
