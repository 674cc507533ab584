"""Go's ways of writing flags, which NVIDIA's programs take: one dash or two, and a value after `=`
or in the next word."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

TRUTH = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False}


def read(
    args: Iterable[str], takes_value: Callable[[str], bool]
) -> Iterator[tuple[str, str, str | None]]:
    """Each word, its flag's name ("" for an operand), and the value if it has one."""
    words = iter(args)
    for word in words:
        name, equals, value = word.lstrip("-").partition("=")
        if not word.startswith("-"):
            yield word, "", None
        else:
            yield word, name, value if equals else next(words, None) if takes_value(name) else None
