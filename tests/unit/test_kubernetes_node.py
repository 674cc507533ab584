import errno
import os
import shutil
import tomllib
from pathlib import Path

import pytest

from hook import files
from hook.errors import ConfigError
from hook.node import chart_config
from hook.node.bundles import Bundles, digest

SETTING = '[gpuhook]\non-unavailable = "cpu"\n'


@pytest.fixture
def bundles(tmp_path):
    shelf = Bundles(str(tmp_path / "opt/gpuhook"))
    with shelf.lock():
        yield shelf


@pytest.fixture
def source(tmp_path):
    def make(text):
        root = tmp_path / text
        shutil.rmtree(root, ignore_errors=True)
        (root / "bin").mkdir(parents=True)
        (root / "bin/gpuhook").write_text(text)
        (root / "bin/gpuhook").chmod(0o755)
        (root / "bin/gpuhook-runtime").symlink_to("gpuhook")
        (root / "data").write_text(text)
        return root

    return make


def test_a_bundle_is_copied_once(bundles, source):
    copy = bundles.add(source("one"))
    inode = (copy / "data").stat().st_ino
    assert bundles.add(source("one")) == copy
    assert (copy / "data").stat().st_ino == inode
    assert os.access(copy / "bin/gpuhook-runtime", os.X_OK)
    assert [bundles.switch_to(copy), bundles.switch_to(copy)] == [True, False]


def test_a_damaged_copy_is_replaced(bundles, source):
    damaged = bundles.add(source("one"))
    (damaged / "data").write_text("")
    sound = bundles.add(source("one"))
    assert sound != damaged
    assert digest(sound) == digest(source("one"))


def test_a_full_disk_leaves_the_current_bundle_and_no_litter(bundles, source, monkeypatch):
    bundles.switch_to(bundles.add(source("one")))
    before = sorted(bundles.shelf.iterdir())

    def fail(*_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(files, "write_all", fail)
    with pytest.raises(OSError, match="full"):
        bundles.add(source("two"))
    assert sorted(bundles.shelf.iterdir()) == before
    assert (bundles.current / "bin/gpuhook-runtime").read_text() == "one"


def test_pruning_keeps_what_is_linked_or_named(bundles, source):
    named, unused, previous, current = copies = [bundles.add(source(text)) for text in "abcd"]
    for copy in copies:
        bundles.switch_to(copy)
    assert bundles.prune([f'{{"path": "{named}/bin/gpuhook"}}']) == [unused.name]
    assert {*bundles.shelf.glob("[!.]*")} == {named, previous, current}


def test_removal_spares_what_else_is_in_the_directory(bundles, source):
    bundles.switch_to(bundles.add(source("one")))
    (bundles.directory / "notes").touch()
    bundles.remove()
    assert os.listdir(bundles.directory) == ["notes"]


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(chart_config, "PATH", str(tmp_path / "gpuhook/config.toml"))
    return Path(chart_config.PATH)


@pytest.mark.parametrize("text", [SETTING, "\ufeff" + SETTING.replace("\n", " \r\n")])
def test_the_charts_config_comes_and_goes(config, text):
    chart_config.apply(text)
    assert tomllib.loads(config.read_text()) == tomllib.loads(SETTING)
    chart_config.apply("")
    assert not config.exists()


def test_a_restart_keeps_what_install_added_to_the_config(config):
    chart_config.apply(SETTING)
    config.write_text(added := config.read_text() + "wait-seconds = 1\n")
    chart_config.apply(SETTING)
    assert config.read_text() == added


def test_a_bad_config_leaves_the_good_one(config):
    chart_config.apply(SETTING)
    with pytest.raises(ConfigError, match="the chart's `config`"):
        chart_config.apply(SETTING.replace("cpu", "gpu"))
    assert '"cpu"' in config.read_text()


def test_a_nodes_own_config_is_never_touched(config):
    config.parent.mkdir()
    config.write_text("# mine\n")
    chart_config.apply("")
    with pytest.raises(ConfigError, match="has its own"):
        chart_config.apply(SETTING)
    assert config.read_text() == "# mine\n"
