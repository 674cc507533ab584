"""ctypes_nvml's public API. The system tests put a stand-in library behind it."""

import os
import signal
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctypes_nvml
from ctypes_nvml import NvmlError, call_isolated, queries

LONG = 600
values = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@settings(max_examples=20)
@given(values)
def test_a_result_comes_back(value):
    assert call_isolated(lambda: value, LONG) == value


def test_a_result_may_be_larger_than_a_pipe():
    assert call_isolated(lambda: "x" * 10**6, LONG) == "x" * 10**6


def test_a_crash_is_transient():
    with pytest.raises(NvmlError, match="crashed") as caught:
        call_isolated(lambda: os.kill(os.getpid(), signal.SIGKILL), LONG)
    assert (caught.value.transient, caught.value.code) == (True, None)


def test_a_late_child_is_abandoned():
    with pytest.raises(NvmlError, match=r"no answer in 0\.1 s") as caught:
        call_isolated(lambda: time.sleep(LONG), 0.1)
    assert not caught.value.transient


def test_the_watch_can_end_the_wait():
    def watch():
        raise KeyError

    with pytest.raises(KeyError):
        call_isolated(lambda: time.sleep(LONG), LONG, watch=watch)


def test_the_child_keeps_none_of_our_descriptors(tmp_path):
    def look():
        links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
        return [link for link in links if "/proc/" not in link]

    with (tmp_path / "ours").open("w"):
        assert call_isolated(look, LONG) == ["/dev/null"] * 3


@pytest.mark.parametrize("ask", [ctypes_nvml.inventory, ctypes_nvml.cuda_version])
def test_a_missing_library_is_named(ask, tmp_path):
    with pytest.raises(NvmlError, match=r"missing\.so") as caught:
        ask(str(tmp_path / "missing.so"), deadline=LONG)
    assert not caught.value.transient


@pytest.mark.parametrize(
    ("code", "failures", "tries", "succeeds"),
    [(10, 2, 3, True), (999, 1, 2, True), (999, 3, 3, False), (18, 1, 1, False), (4, 1, 1, False)],
)
def test_only_transient_errors_are_retried(monkeypatch, tmp_path, code, failures, tries, succeeds):
    def gpus(*_, **__):
        # Each try is a process of its own.
        (tmp_path / str(os.getpid())).touch()
        if len(os.listdir(tmp_path)) <= failures:
            raise NvmlError("no", code)
        return [{"index": 0}]

    monkeypatch.setattr(queries, "gpus", gpus)
    retried = []
    try:
        outcome = ctypes_nvml.inventory(attempts=3, deadline=LONG, before_retry=retried.append)
    except NvmlError as error:
        outcome = error.code
    assert outcome == ([{"index": 0}] if succeeds else code)
    assert len(os.listdir(tmp_path)) == tries
    assert [error.code for error in retried] == [code] * (tries - 1)


def test_the_last_attempt_settles_for_a_faulty_gpu(monkeypatch):
    def gpus(_, tolerant):
        if not tolerant:
            raise NvmlError("no", 999)
        return [{"index": 0, "fault": "does not answer"}]

    monkeypatch.setattr(queries, "gpus", gpus)
    assert ctypes_nvml.inventory(attempts=2, deadline=LONG)[0]["fault"] == "does not answer"
