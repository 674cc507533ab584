"""Paths in a root: the walk for old kernels against openat2, on random trees of links."""

import errno
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hook.image.confined import Root
from hook.image.root import Image
from hook.linux import syscalls

STEPS = st.lists(st.sampled_from(["a", "b", "c", "..", ".", "outside"]), min_size=1, max_size=4)
PATHS = st.builds(
    lambda start, steps, end: start + "/".join(steps) + end,
    st.sampled_from(["/", "", "../"]),
    STEPS,
    st.sampled_from(["", "", "/"]),
)
PLACES = st.sampled_from(["a", "b", "c", "a/a", "a/b", "b/c", "a/b/c"])
TREES = st.dictionaries(PLACES, st.sampled_from(["directory", "directory", "file", "fifo"]) | PATHS)


def plant(top, tree):
    root = top / "root"
    root.mkdir()
    (top / "outside").mkdir()
    for place, what in sorted(tree.items()):
        path = root / place
        if any(tree.get(str(one)) != "directory" for one in path.relative_to(root).parents[:-1]):
            continue
        makers = {"directory": os.mkdir, "file": os.mknod, "fifo": os.mkfifo}
        if what in makers:
            makers[what](path)
        else:
            path.symlink_to(what)
    return root


def refuse_openat2(patch):
    def refused(*_):
        raise OSError(errno.ENOSYS, "no such call")

    patch.setattr(syscalls, "openat2", refused)


def outcome(open_path, path):
    try:
        with open_path(path) as fd:
            return os.readlink(f"/proc/self/fd/{fd}")
    except OSError as error:
        return errno.errorcode[error.errno]


@settings(max_examples=200)
@given(TREES, st.lists(PATHS, min_size=5, max_size=10))
def test_the_walk_agrees_with_openat2(tmp_path_factory, tree, paths):
    top = plant(tmp_path_factory.mktemp("tree"), tree)
    descriptors = len(os.listdir("/proc/self/fd"))
    with Root(str(top)) as root, pytest.MonkeyPatch.context() as patch:

        def by_kernel(path):
            # A mount or a rename anywhere on the machine makes the kernel ask for another try.
            while True:
                try:
                    return syscalls.openat2(root.fd, path, os.O_PATH, syscalls.RESOLVE_IN_ROOT)
                except BlockingIOError:
                    continue

        expected = [outcome(by_kernel, path) for path in paths]
        refuse_openat2(patch)
        assert [outcome(root.open, path) for path in paths] == expected
    assert all(one.startswith(("E", str(top))) for one in expected)
    assert len(os.listdir("/proc/self/fd")) == descriptors


@settings(max_examples=150)
@given(TREES, PATHS, st.booleans())
def test_a_write_lands_inside_the_root_or_fails(tmp_path_factory, tree, path, has_openat2):
    top = tmp_path_factory.mktemp("tree")
    with Image(str(plant(top, tree))) as image, pytest.MonkeyPatch.context() as patch:
        if not has_openat2:
            refuse_openat2(patch)
        try:
            image.write(f"/{path}/written", b"text")
        except OSError:
            assert not list(top.rglob("written"))
        else:
            assert image.read(f"/{path}/written", 4) == b"text"
    assert sorted(os.listdir(top)) == ["outside", "root"]
    assert not os.listdir(top / "outside")
    assert not list(top.rglob(".gpuhook-*"))


@settings(max_examples=150)
@given(TREES, PATHS)
def test_resolve_foretells_where_a_directory_is_made(tmp_path_factory, tree, path):
    top = plant(tmp_path_factory.mktemp("tree"), tree)
    with Image(str(top)) as image:
        try:
            foretold = image.resolve(path)
            made = image.directory(f"/{path}")
        except OSError:
            return
        assert os.readlink(f"/proc/self/fd/{made}") == f"{top}{foretold}".rstrip("/")


def test_only_a_regular_file_within_the_limit_is_read(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with (tmp_path / "huge").open("wb") as huge:
        huge.truncate(1 << 36)
    with Root(str(tmp_path)) as root:
        with pytest.raises(OSError, match="not a regular file"):
            root.read("/fifo", 100)
        with pytest.raises(OSError, match="larger than the limit"):
            root.read("/huge", 100)
