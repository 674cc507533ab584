"""All that depends on the processor, for gpuhook and for its build."""

from __future__ import annotations

import sys

from hook.record import Record


class Architecture(Record):
    # As uname, rpm and musl have it.
    name: str
    # As Debian and OCI images have it.
    package_name: str
    conda_platform: str
    # Debian's directory of libraries.
    triplet: str
    loader: str
    elf_machine: int
    # Of an entry in ld.so.cache.
    cache_flags: int
    # The largest that its kernels are built with.
    page_size: int = 4096
    # The loader sorts its cache by C chars.
    has_signed_chars: bool = False
    # The one that the capability compat32 is for.
    compat32: Architecture | None = None


_I386 = Architecture("i386", "i386", "linux-32", "i386-linux-gnu", "/lib/ld-linux.so.2", 3, 0x0003)
SUPPORTED = {
    one.name: one
    for one in (
        Architecture(
            "x86_64",
            "amd64",
            "linux-64",
            "x86_64-linux-gnu",
            "/lib64/ld-linux-x86-64.so.2",
            elf_machine=62,
            cache_flags=0x0303,
            has_signed_chars=True,
            compat32=_I386,
        ),
        Architecture(
            "aarch64",
            "arm64",
            "linux-aarch64",
            "aarch64-linux-gnu",
            "/lib/ld-linux-aarch64.so.1",
            elf_machine=183,
            cache_flags=0x0A03,
            page_size=65536,
        ),
    )
}
# By ELF machine and word size.
CACHE_FLAGS = {
    **{(one.elf_machine, 64): one.cache_flags for one in SUPPORTED.values()},
    (_I386.elf_machine, 32): _I386.cache_flags,
}
# Not by uname, which names another processor under linux32.
_TRIPLET: str = vars(sys.implementation)["_multiarch"]
NATIVE = next(one for name, one in SUPPORTED.items() if _TRIPLET.startswith(name))
