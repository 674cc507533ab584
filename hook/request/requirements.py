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
    major_minor = ".".join(
        [*asked.legacy_cuda_version.strip().removeprefix("v").split("."), "0"][:2]
    )
    # As one term, whatever it holds.
    term = f"cuda>={major_minor}".replace(",", "_")
    return [*asked.requirements, ("CUDA_VERSION", "_".join(term.split()))]


def parse_version(text: str) -> list[int] | None:
    """Lists compare as versions do: trailing zeros are dropped."""
    parts = text.split(".")
    if not all(map(is_number, parts)):
        return None
    numbers = [int(part) for part in parts]
    while numbers and numbers[-1] == 0:
        numbers.pop()
    return numbers


def without_keys(expression: str, keys: Sequence[str]) -> str:
    """For a host that has no such facts. An alternative that rests on them is no way out."""

    def judged(alternative: str) -> str:
        terms = alternative.split(",")
        return ",".join(term for term in terms if (_parse(term) or [""])[0] not in keys)

    whole = [one for one in expression.split() if judged(one) == one]
    parts = [*map(judged, expression.split())]
    return " ".join(whole or parts * all(parts))


def enforce(
    requirements: Sequence[tuple[str, str]], each_gpu: Sequence[Facts], is_lenient: bool = False
) -> list[str]:
    """Raise unless every requirement holds for every GPU. Returns warnings.

    `is_lenient` takes a malformed term to hold: NVIDIA's shim and CDI start such images.
    """
    if sum(len(expression) + 1 for _, expression in requirements) > SIZE_LIMIT:
        raise _refusal(f"NVIDIA_REQUIRE_* is over {SIZE_LIMIT} characters in all", "shorten it")
    distinct = {tuple(facts.items()): facts for facts in each_gpu}.values()
    warnings = [
        f"{quote(term)} in {origin[:64]} {why}, and is taken to hold"
        for origin, expression in requirements
        for facts in distinct
        for term in _check(origin[:64], expression, facts, is_lenient)
        for why in ["cannot be judged without NVML" if _parse(term) else "is not a condition"]
    ]
    return list(dict.fromkeys(warnings))


def _refusal(cause: str, remedy: str) -> RequirementError:
    return RequirementError(cause, f"{remedy}. NVIDIA_DISABLE_REQUIRE=1 skips this check")


def _check(origin: str, expression: str, facts: Facts, is_lenient: bool) -> list[str]:
    """The terms that had to be assumed for `expression` to hold."""
    first_failure = None
    assumptions = None
    for alternative in expression.split():
        assumed = []
        for term in filter(None, alternative.split(",")):
            if not (parsed := _parse(term)) and not is_lenient:
                raise _refusal(
                    f"invalid expression {quote(term)} in {origin}",
                    "write terms such as cuda>=12.4, driver<560, arch>=8.0 or brand=tesla",
                )
            key, holds = (parsed[0], _judge(*parsed, facts)) if parsed else ("", None)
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
    raise _refusal(
        f"unsatisfied condition: {quote(alternative)[1:-1]} ({origin}), "
        f"since {key} is {facts[key]}",
        advice,
    )


def _parse(term: str) -> tuple[str, str, str] | None:
    """The key, the operator and the value."""
    rest = term.lstrip("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ")
    key, wanted = term[: len(term) - len(rest)].lower(), rest.lstrip("<>=!")
    operator = rest[: len(rest) - len(wanted)]
    if key == "brand":
        return (key, operator, wanted) if wanted and operator in ("=", "!=") else None
    is_sound = key in _KEYS and operator in _OPERATORS and parse_version(wanted) is not None
    return (key, operator, wanted) if is_sound else None


def _judge(key: str, operator: str, wanted: str, facts: Facts) -> bool | None:
    if key not in facts:
        return True
    if key == "brand" and facts[key]:
        return (facts[key].lower() == wanted.lower()) == (operator == "=")
    actual, version = parse_version(facts[key]), parse_version(wanted)
    if actual is None or version is None:
        return None
    return (actual > version) - (actual < version) in _OPERATORS[operator]
