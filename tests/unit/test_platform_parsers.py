"""JetPack's lists and release file, and requirements on a host with no driver branch."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hook.driver.platforms import csv_lists, tegra
from hook.driver.platforms.csv_lists import Entry
from hook.driver.store import manifest
from hook.errors import ConfigError
from hook.request import requirements

names = st.lists(
    st.from_regex(r"[a-z][a-z0-9*,_ -]{0,6}[a-z]", fullmatch=True), min_size=1, max_size=3
)
spaces = st.sampled_from(["", " ", "\t ", "\xa0"])


@given(
    st.lists(
        st.tuples(st.sampled_from(csv_lists.KINDS), names, spaces, st.sampled_from(["/", "//"])),
        min_size=1,
    ),
    st.sampled_from(["\n", "\r\n", "\r", ",\n", "\n\n# A comment\n"]),
    st.sampled_from([str, str.upper, '"{}"'.format]),
)
def test_a_list_reads_the_same_however_it_is_typed(rows, newline, spell):
    lines = [
        f"{gap}{spell(kind)}{gap},{gap}{slash}{slash.join(['dev', *path])}{gap}"
        for kind, path, gap, slash in rows
    ]
    expected = [Entry(kind, "/".join(["/dev", *path])) for kind, path, _, _ in rows]
    assert csv_lists.parse(newline.join(lines)) == (expected, [])


@given(st.lists(st.sampled_from(["dev", "lib", ",", "/", "..", ".", "a", " ", "\n"])))
def test_any_entry_is_a_plain_path_and_a_node_is_in_dev(pieces):
    entries, _ = csv_lists.parse("dev, a\ndev," + "".join(pieces))
    assert entries[0] == Entry("dev", "/dev/a")
    for entry in entries:
        assert os.path.normpath(entry.pattern) == entry.pattern != "/"
        assert entry.pattern.startswith("/dev/" if entry.kind == "dev" else "/")


def test_lines_that_mean_nothing_are_counted():
    text = "lib\nlib,\ndir, /\nfile, /a\ndev, /etc/a\n\nsym, /a\n"
    assert csv_lists.parse(text) == ([Entry("sym", "/a")], [1, 2, 3, 4, 5])


def test_files_as_editors_save_them(tmp_path):
    path = tmp_path / "l4t.csv"
    path.write_text("lib, /é", "utf-8-sig")
    assert csv_lists.read(str(path)) == ([Entry("lib", "/é")], [])
    path.write_text("lib, /a", "utf-16")
    with pytest.raises(ConfigError, match="not UTF-8"):
        csv_lists.read(str(path))
    path.write_text("lib, /a\n" * csv_lists.SIZE_LIMIT)
    with pytest.raises(ConfigError, match="limit of 1 MiB"):
        csv_lists.read(str(path))


@given(st.integers(32, 99), st.integers(0, 20), st.integers(0, 20), st.text())
def test_the_release(major, minor, patch, rest):
    text = f"# R{major} (release), REVISION: {minor}.{patch}, GCID: 1, {rest}"
    assert tegra.parse_release(text) == f"{major}.{minor}.{patch}"


@given(st.lists(st.sampled_from(["R36", "R²", "REVISION:", "4.3", "../x", " ", ","])))
def test_any_release_can_name_a_directory(pieces):
    assert manifest.is_home(tegra.parse_release("".join(pieces)))


@pytest.mark.parametrize(
    ("expression", "left"),
    [
        ("cuda>=12.8 brand=tesla,driver>=470", "cuda>=12.8"),
        ("cuda>=12.8,driver>=550", "cuda>=12.8"),
        ("cuda>=12.8,driver>=550 brand=tesla", ""),
        ("arch=8.7 cuda>=12,arch>9", "arch=8.7 cuda>=12,arch>9"),
        ("nonsense", "nonsense"),
    ],
)
def test_conditions_without_driver_and_brand(expression, left):
    assert requirements.without_keys(expression, ("driver", "brand")) == left
