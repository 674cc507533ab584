"""The fuzzer's targets, on seeded damage to well-formed inputs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz import samples
from tests.fuzz.targets import TARGETS

SEEDS = samples.seeds()
PATCHES = st.binary(max_size=4) | st.sampled_from([b"\xff" * 8, bytes(4), b"\x1b[", b",", b" "])


@pytest.mark.parametrize("name", TARGETS)
@settings(max_examples=300)
@given(draws=st.data())
def test_damaged_input(name, draws):
    data = bytearray(draws.draw(st.sampled_from(SEEDS[name])))
    for place, patch in draws.draw(st.lists(st.tuples(st.integers(0, len(data)), PATCHES))):
        data[place : place + len(patch)] = patch
    TARGETS[name](bytes(data))


@pytest.mark.parametrize("name", TARGETS)
def test_input_cut_short_anywhere(name):
    for seed in SEEDS[name]:
        for size in range(len(seed) + 1):
            TARGETS[name](seed[:size])
