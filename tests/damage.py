"""Sound inputs with a little damage. Random ones never get past a parser's first check."""

import copy

from hypothesis import strategies as st


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _places(value[key])
            yield value, key


@st.composite
def document(draw, sound, junk):
    """`sound` with one value, at any depth, left out or replaced by `junk`."""
    top = [copy.deepcopy(sound)]
    parent, key = draw(st.sampled_from([*_places(top)]))
    if parent is not top and draw(st.booleans()):
        del parent[key]
    else:
        parent[key] = draw(junk)
    return top[0]


@st.composite
def text(draw, sound, junk):
    """`sound` with up to three characters, at one place, replaced by `junk`."""
    start = draw(st.sampled_from(range(len(sound) + 1)))
    return sound[:start] + draw(junk) + sound[start + draw(st.integers(0, 3)) :]
