"""An image's loader configuration, and the options of what we mount for it."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hook.errors import InputError
from hook.image import search
from hook.image.root import Image
from hook.linux import selinux
from tests.fuzz.samples import library
from tests.lab.base import write

DIRECTORIES = st.lists(st.sampled_from(["/a", "/b/c", "/d e"]), unique=True)
FORMS = st.sampled_from(["{}\n", "{}/\r\n", "  {} # why\n", "\n#/x\ninclude /y/*\n{}\n"])


def unlisted(root):
    with Image(str(root)) as image:
        return [(one.name, one.path) for one in search.unlisted_libraries(image, ["/usr/lib64"])]


@given(DIRECTORIES, FORMS)
def test_the_first_directory_of_ld_so_conf_wins(tmp_path_factory, listed, form):
    root = tmp_path_factory.mktemp("root")
    for directory in ("a", "b/c", "d e", "x"):
        write(root / directory / "libown.so.1.2", library("libown.so.1"))
    write(root / "etc/ld.so.conf.d/own.conf", "".join(map(form.format, listed)))
    assert unlisted(root) == [("libown.so.1", f"{one}/libown.so.1.2") for one in listed[:1]]


def test_only_what_changed_after_the_cache_is_searched(tmp_path):
    write(tmp_path / "a/libown.so.1", library("libown.so.1"))
    write(tmp_path / "etc/ld.so.conf", "/a\n")
    cache = write(tmp_path / "etc/ld.so.cache", "built")
    os.utime(cache, (2**32, 2**32))
    assert unlisted(tmp_path) == []
    os.utime(cache, (1, 1))
    assert unlisted(tmp_path) == [("libown.so.1", "/a/libown.so.1")]


@given(st.binary() | st.text("/\0\n:#.a").map(str.encode))
def test_any_bytes_in_a_loaders_configuration(tmp_path_factory, junk):
    root = tmp_path_factory.mktemp("root")
    write(root / "own/libown.so.1", library("libown.so.1"))
    write(root / "etc/ld.so.conf", data := junk + b"\n/own\n")
    assert unlisted(root) == [("libown.so.1", "/own/libown.so.1")]
    with Image(str(root)) as image:
        directories = search.musl_path(image, "/etc/ld.so.conf")
    assert os.fsencode("".join(directories)) == data.replace(b":", b"").replace(b"\n", b"")


def test_a_mount_takes_the_containers_label_only_under_selinux(monkeypatch):
    label = "system_u:object_r:container_file_t:s0:c1,c2"
    monkeypatch.setattr(selinux, "is_enabled", lambda: False)
    assert selinux.mount_option(label) == ""
    monkeypatch.setattr(selinux, "is_enabled", lambda: True)
    assert selinux.mount_option(label) == f',context="{label}"'
    with pytest.raises(InputError, match="no label"):
        selinux.mount_option('x",upperdir="/')
