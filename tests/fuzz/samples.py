"""Well-formed inputs, for tests and as the fuzzer's seeds."""

import json
import struct

from hook.image import ldcache

CUDA_REQUIREMENT = (
    "cuda>=12.6 brand=tesla,driver>=470,driver<471 brand=nvidia,driver>=550,driver<551"
)


def library(soname, bits=64, note=None):
    """The least that an ELF reader takes for a shared library. `note` is the compat note's text."""
    word = "Q" if bits == 64 else "I"
    header_size, segment_size, section_size = (64, 56, 64) if bits == 64 else (52, 32, 40)
    address = 0x10000
    dynamic_start = header_size + 2 * segment_size
    strings_start = dynamic_start + 8 * bits // 8
    strings = b"\0" + soname.encode() + b"\0"
    strings += bytes(-len(strings) % 8)
    tags = (5, address + strings_start, 10, len(strings), 14, 1, 0, 0)
    dynamic = struct.pack(f"<8{word}", *tags)
    notes = b""
    if note is not None:
        text = note.encode() + b"\0"
        notes = struct.pack("<III20s", 19, len(text), 1, b"NVIDIA Corporation")
        notes += text + bytes(-len(text) % 4)
    notes_start = strings_start + len(strings)
    end = notes_start + len(notes)

    def segment(kind, start, size):
        fields = (start, address + start, address + start, size, size)
        if bits == 64:
            return struct.pack("<II6Q", kind, 4, *fields, 8)
        return struct.pack("<8I", kind, *fields, 4, 4)

    def section(kind, start, size):
        return struct.pack(f"<II4{word}II2{word}", 0, kind, 0, 0, start, size, 0, 0, 4, 0)

    identity = b"\x7fELF" + bytes([bits // 32, 1, 1])
    machine = 62 if bits == 64 else 3
    places = (0, header_size, end)
    sizes = (header_size, segment_size, 2, section_size, 3, 1)
    return b"".join(
        (
            struct.pack(f"<16sHHI3{word}I6H", identity, 3, machine, 1, *places, 0, *sizes),
            segment(1, 0, end),
            segment(2, dynamic_start, len(dynamic)),
            dynamic + strings + notes,
            section(0, 0, 0),
            section(3, strings_start, len(strings)),
            section(7, notes_start, len(notes)),
        )
    )


def compat_note(branches):
    return json.dumps({"format": 1, "CUDA version": "12.9", "driver": branches, "device": [1, 2]})


def seeds():
    names = ("libc.so.6", "libcuda.so.1", "libz.so.1")
    cache = ldcache.Cache().merged([ldcache.Entry(name, f"/lib/{name}", 0x303) for name in names])
    old = b"ld.so-1.7.0\0" + struct.pack("<4I", 1, 0x303, 5, 0) + b"/lib/libz.so.1\0"
    return {
        "cache": [cache, old, old[:28] + bytes(4) + cache],
        "elf": [library("libcuda.so.1", bits, compat_note([535, 550])) for bits in (32, 64)],
        "request": [b"0,1:0,nvidia.com/gpu=2\ncompute,video\n0,7\n9.0.176\n\n/a:/b", b"all\nall"],
        "requirement": [
            CUDA_REQUIREMENT.encode(),
            b"arch!=7.5,cuda<=13",
            b"cuda>=12.4 brand=tesla,driver>=470,driver<471 brand=nvidia,driver>=535,driver<536",
        ],
    }
