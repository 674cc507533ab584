"""Our ld.so.cache, against the machine's real ldconfig and loader."""

import os
import re
import shutil
import struct
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hook.image.ldcache import Cache, Entry
from tests.fuzz.samples import library
from tests.lab.base import run, sh, write
from tests.lab.toolchain import compile_c

LDCONFIG = "/sbin/ldconfig"
FLAGS = 0x303
PLACEHOLDER = "x" * 32
FORMATS = ("new", "compat", "old")
NAMES = st.from_regex(r"lib[abé_-]{0,3}([1-9][0-9]?)?\.so\.[1-9][0-9]?", fullmatch=True)


def ldconfig(root, *options):
    write(root / "etc/ld.so.conf", "/first\n/second\n")
    sh(*as_root(), LDCONFIG, "-r", root, *options)
    return (root / "etc/ld.so.cache").read_bytes()


def as_root():
    return ["unshare", "--map-root-user"] if os.geteuid() else []


def listed(root, data):
    """The names and paths that ldconfig reads in a cache, in order."""
    output = sh(LDCONFIG, "-p", "-C", write(root / "listed", data))
    return re.findall(r"^\t(\S+) \(.*\) => (\S+)$", output, re.MULTILINE)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    source = write(directory / "empty.c", "int empty;\n")
    flags = ("-shared", "-nostdlib", "-Wl,--no-as-needed")
    compile_c(source, directory / "library", *flags, f"-Wl,-soname,{PLACEHOLDER}")
    compile_c(source, directory / "program", *flags, directory / "library")
    return directory


class Loader:
    """A root with the machine's loader in it, and libraries that it can really load."""

    def __init__(self, root, template):
        self.root, self._template = root, template
        shutil.copy("/lib64/ld-linux-x86-64.so.2", root / "loader")

    def _copy(self, kind, path, name):
        padded = name.encode().ljust(len(PLACEHOLDER), b"\0")
        content = (self._template / kind).read_bytes().replace(PLACEHOLDER.encode(), padded)
        write(self.root / path[1:], content, 0o755)

    def add(self, path):
        name = Path(path).name
        self._copy("library", path, name)
        return Entry(name, path, FLAGS)

    def finds(self, cache, name):
        write(self.root / "etc/ld.so.cache", cache)
        self._copy("program", "/program", name)
        result = run(*as_root(), "/usr/sbin/chroot", self.root, "/loader", "--list", "/program")
        found = re.search(rf"{re.escape(name)} => (/\S+)", result.stdout)
        return found and found[1]


@pytest.fixture
def loader(tmp_path, template):
    return Loader(tmp_path, template)


@settings(max_examples=40)
@given(
    st.sets(NAMES, max_size=12), st.sets(NAMES, min_size=1, max_size=6), st.sampled_from(FORMATS)
)
@example({"libé.so.1", "libéa.so.1", "libéb.so.1"}, {"liba.so.1"}, "new")
def test_a_merge_is_what_ldconfig_would_write(tmp_path_factory, theirs, ours, kind):
    root = tmp_path_factory.mktemp("root")
    for name in theirs | {"libc.so.6"}:
        write(root / "second" / name, library(name))
    before = ldconfig(root, "-c", kind)
    assert [(one.name, one.path) for one in Cache(before).entries()] == listed(root, before)
    merged = Cache(before).merged([Entry(name, f"/first/{name}", FLAGS) for name in ours])
    for name in ours:
        (root / "second" / name).unlink(missing_ok=True)
        write(root / "first" / name, library(name))
    assert listed(root, merged) == listed(root, ldconfig(root))


@pytest.mark.parametrize("kind", FORMATS)
def test_the_loader_finds_ours_and_the_same_copy_of_theirs(loader, kind):
    for path in ("/first/libtwice.so.1", "/second/libtwice.so.1", "/first/libcuda.so.1"):
        loader.add(path)
    before = ldconfig(loader.root, "-c", kind)
    assert loader.finds(before, "libcuda.so.1") == "/first/libcuda.so.1"
    after = Cache(before).merged([loader.add("/driver/libcuda.so.1")])
    assert loader.finds(after, "libcuda.so.1") == "/driver/libcuda.so.1"
    assert loader.finds(before, "libtwice.so.1") == "/first/libtwice.so.1"
    assert loader.finds(after, "libtwice.so.1") == "/first/libtwice.so.1"


@pytest.mark.parametrize("kind", ["new", "compat"])
def test_glibc_hwcaps_entries_keep_their_meaning(loader, kind):
    tuned = "/first/glibc-hwcaps/x86-64-v2"
    for directory in ("/first", tuned):
        loader.add(f"{directory}/libfast.so.1")
        loader.add(f"{directory}/libcuda.so.1")
    before = ldconfig(loader.root, "-c", kind)
    after = Cache(before).merged([loader.add("/driver/libcuda.so.1")])
    assert kind != "new" or loader.finds(before, "libfast.so.1") == f"{tuned}/libfast.so.1"
    assert loader.finds(after, "libfast.so.1") == loader.finds(before, "libfast.so.1")
    assert loader.finds(after, "libcuda.so.1") == "/driver/libcuda.so.1"


@pytest.mark.parametrize(
    ("offset", "value"),
    [(24, 0), (24, 2**32 - 1), (32, 2**31), (48 + 8, 2**31)],
    ids=["no strings", "endless strings", "lost extension", "one lost path"],
)
def test_damage_that_the_loader_survives_costs_no_other_entry(loader, offset, value):
    for name in ("liba.so.1", "libb.so.1", "libz.so.1"):
        loader.add(f"/first/{name}")
    damaged = bytearray(ldconfig(loader.root))
    struct.pack_into("<I", damaged, offset, value)
    after = Cache(bytes(damaged)).merged([loader.add("/driver/libcuda.so.1")])
    for cache in (bytes(damaged), after):
        assert loader.finds(cache, "liba.so.1") == "/first/liba.so.1"
    assert loader.finds(after, "libcuda.so.1") == "/driver/libcuda.so.1"


def test_another_word_size_keeps_its_entry():
    narrow, wide = Entry("libcuda.so.1", "/32/libcuda.so.1", 3), Entry("libcuda.so.1", "/64", FLAGS)
    cache = Cache(Cache().merged([narrow]))
    assert cache.has(narrow)
    assert not cache.has(wide)
    assert Cache(cache.merged([wide])).entries() == [wide, narrow]


def test_starting_again_drops_stale_entries_and_does_not_grow_the_file():
    old, new = (Entry(name, f"/driver/{name}", FLAGS) for name in ("libx.so.535", "libx.so.550"))
    once = Cache(Cache().merged([old])).merged([new], ["/driver/"])
    assert Cache(once).entries() == [new]
    assert Cache(once).merged([new], ["/driver/"]) == once


def test_a_name_that_is_not_utf_8_is_kept():
    entry = Entry(os.fsdecode(b"lib\xff.so"), os.fsdecode(b"/\xfe/lib\xff.so"), FLAGS)
    assert Cache(Cache().merged([entry])).entries() == [entry]


@pytest.mark.parametrize(
    "data",
    [b"text", b"glibc-ld.so.cache1.1", b"glibc-ld.so.cache1.1" + b"\xfe" * 28, b"ld.so-1.7.0"],
)
def test_what_is_no_cache_is_refused(data):
    with pytest.raises(ValueError, match=r"cut short|not an ld"):
        Cache(data)


def test_entries_that_sort_alike_are_walked_once_for_all_names(monkeypatch):
    alike = [Entry(f"liba.so.{'0' * zeros}1", "/a", FLAGS) for zeros in range(200)]
    cache = Cache(Cache().merged(alike))
    looks = []
    key_of = cache._key
    monkeypatch.setattr(cache, "_key", lambda index: looks.append(index) or key_of(index))
    assert all(map(cache.has, alike))
    assert len(looks) < 10 * len(alike)
