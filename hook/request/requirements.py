"""NVIDIA_REQUIRE_*: conditions on the driver and the GPUs. A space is OR, and a comma is AND."""

from __future__ import annotations

from hook.errors import RequirementError, quote
from hook.request.devices import is_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from hook.request.model import Asked

    # The actual value for each key. "" is unknown, and a key that is absent does not apply.
    Facts = Mapping[str, str]

SIZE_LIMIT = 16384
_KEYS = ("cuda", "driver", "arch", "brand")
# The results of comparing the actual value with the wanted one under which each operator holds.
_OPERATORS = {"=": (0,), "!=": (-1, 1), "<": (-1,), "<=": (-1, 0), ">": (1,), ">=": (0, 1)}


def requested(asked: Asked) -> Sequence[tuple[str, str]]:
    if asked.requirements is None or not asked.legacy_cuda_version:
        return asked.requirements or ()
    major_minor = ".".join([*asked.legacy_cuda_version.strip().split("."), "0"][:2])
    if parse_version(major_minor) is None:
        raise RequirementError(
            f"CUDA_VERSION is {quote(asked.legacy_cuda_version)}, which is not a version",
            "correct it, or set NVIDIA_REQUIRE_CUDA",
        )
    return [*asked.requirements, ("CUDA_VERSION", f"cuda>={major_minor}")]


def parse_version(text: str) -> list[int] | None:
    """Lists compare as versions do: trailing zeros are dropped."""
    parts = text.split(".")
    if not all(map(is_number, parts)):
        return None
    numbers = [int(part) for part in parts]
    while numbers and numbers[-1] == 0:
        numbers.pop()
    return numbers


def enforce(requirements: Sequence[tuple[str, str]], each_gpu: Sequence[Facts]) -> list[str]:
    """Raise unless every requirement holds for every GPU. Returns warnings."""
    if sum(len(expression) + 1 for _, expression in requirements) > SIZE_LIMIT:
        raise RequirementError(
            f"NVIDIA_REQUIRE_* is over {SIZE_LIMIT} characters in all", "shorten it"
        )
    distinct = {tuple(facts.items()): facts for facts in each_gpu}.values()
    warnings = [
        f"{quote(term)} in {origin[:64]} cannot be judged without NVML, and is taken to hold"
        for origin, expression in requirements
        for facts in distinct
        for term in _check(origin[:64], expression, facts)
    ]
    return list(dict.fromkeys(warnings))


def _check(origin: str, expression: str, facts: Facts) -> list[str]:
    """The terms that had to be assumed for `expression` to hold."""
    first_failure = None
    assumptions = None
    for alternative in expression.split():
        assumed = []
        for term in filter(None, alternative.split(",")):
            key, holds = _judge(origin, term, facts)
            if holds is False:
                first_failure = first_failure or (alternative, key)
                break
            if holds is None:
                assumed.append(term)
        else:
            if not assumed:
                return []
            assumptions = assumptions or assumed
    if assumptions or not first_failure:
        return assumptions or []
    alternative, key = first_failure
    advice = "use another GPU or image"
    if key in ("cuda", "driver"):
        advice = "update the driver, or use an image for an earlier CUDA"
    raise RequirementError(
        f"unsatisfied condition: {quote(alternative)[1:-1]} ({origin}), "
        f"since {key} is {facts[key]}",
        advice,
    )


def _judge(origin: str, term: str, facts: Facts) -> tuple[str, bool | None]:
    rest = term.lstrip("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ")
    key, wanted = term[: len(term) - len(rest)].lower(), rest.lstrip("<>=!")
    operator = rest[: len(rest) - len(wanted)]
    wanted_version = parse_version(wanted)
    well_formed = (
        wanted and operator in ("=", "!=") if key == "brand" else wanted_version is not None
    )
    if key not in _KEYS or operator not in _OPERATORS or not well_formed:
        raise RequirementError(
            f"invalid expression {quote(term)} in {origin}",
            "write terms such as cuda>=12.4, driver<560, arch>=8.0 or brand=tesla",
        )
    if key not in facts:
        return key, True
    if key == "brand" and facts[key]:
        return key, (facts[key].lower() == wanted.lower()) == (operator == "=")
    actual = parse_version(facts[key])
    if actual is None or wanted_version is None:
        return key, None
    return key, (actual > wanted_version) - (actual < wanted_version) in _OPERATORS[operator]
