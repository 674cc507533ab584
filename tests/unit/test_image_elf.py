"""Our ELF reader, against pyelftools."""

import io
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile
from hypothesis import given
from hypothesis import strategies as st

from hook.image.compat import supported_branches
from hook.image.elf import Elf
from tests.fuzz.samples import compat_note, library
from tests.fuzz.targets import opened

TEXT = st.text(st.characters(min_codepoint=33, max_codepoint=126), min_size=1, max_size=80)


def assert_agrees(data):
    reference = ELFFile(io.BytesIO(data))
    segments = reference.iter_segments("PT_DYNAMIC")
    sonames = [tag.soname for segment in segments for tag in segment.iter_tags("DT_SONAME")]
    notes = [note for one in reference.iter_sections("SHT_NOTE") for note in one.iter_notes()]
    with opened(data) as fd:
        elf = Elf(fd)
        assert (elf.bits, elf.soname()) == (reference.elfclass, "".join(sonames))
        assert [(owner.decode(), content) for owner, _, content in elf.notes()] == [
            (note["n_name"], note["n_descdata"]) for note in notes
        ]


def test_the_machines_own_libraries():
    found = sorted(path for path in Path("/usr/lib").glob("*/lib*.so.*") if not path.is_symlink())
    small = [path for path in found if path.stat().st_size < 1 << 20][:25]
    assert len(small) > 10
    for path in small:
        assert_agrees(path.read_bytes())


@given(TEXT, st.sampled_from([32, 64]), st.none() | TEXT)
def test_either_word_size(soname, bits, note):
    data = library(soname, bits, note)
    assert_agrees(data)
    with opened(data) as fd:
        assert Elf(fd).cache_flags() == {32: 0x3, 64: 0x303}[bits]


@pytest.mark.parametrize(
    ("note", "branches"),
    [
        (None, None),
        (compat_note([535, 550]), [535, 550]),
        (compat_note([True, "550", 535]), [535]),
        (compat_note("550"), []),
        ('{"Driver": [550]}', [550]),
        ('{"Driver": [550', []),
        ('{"a":' * 5000, []),
    ],
    ids=range(7),
)
def test_the_forward_compatibility_note(note, branches):
    with opened(library("libcuda.so.1", note=note)) as fd:
        assert supported_branches(Elf(fd)) == branches


@pytest.mark.parametrize("data", [b"", b"INPUT(-lcuda)", b"\x7fELF\2\2", b"\x7fELF\2\1"])
def test_what_is_no_library_is_refused(data):
    with opened(data) as fd, pytest.raises(ValueError, match=r"not a little|cut short"):
        Elf(fd)
