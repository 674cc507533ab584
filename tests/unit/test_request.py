"""Reading a request from a spec, and judging its requirements against a simple model."""

import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hook.config import Config
from hook.errors import InputError, RequirementError
from hook.request import builder, environment, requirements
from hook.request.model import HOOK, SHIM, Untouched
from tests.fuzz.samples import CUDA_REQUIREMENT
from tests.fuzz.targets import FACTS, spec_of

EVERY = Config.supported_capabilities
OPERATORS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
VERSIONS = st.lists(st.sampled_from(["0", "1", "01", "2", "10"]), min_size=1, max_size=3).map(
    ".".join
)
BRANDS = st.sampled_from(["tesla", "Tesla", "GeForce"])
TERMS = st.tuples(
    st.sampled_from(["cuda", "CUDA", "driver", "arch"]), st.sampled_from([*OPERATORS]), VERSIONS
) | st.tuples(st.just("brand"), st.sampled_from(["=", "!="]), BRANDS)
GPUS = st.fixed_dictionaries(
    {"cuda": VERSIONS, "driver": VERSIONS, "arch": VERSIONS, "brand": BRANDS}
)


def ask(config=None, way=HOOK, **variables):
    env = {f"NVIDIA_{name.upper()}": value for name, value in variables.items()}
    spec = spec_of({"NVIDIA_VISIBLE_DEVICES": "0", **env})
    try:
        return builder.build(environment.read(spec, way), config or Config())
    except Untouched:
        return None


@given(
    st.lists(st.sampled_from(["0", "7", "1:0", "GPU-a", "all", "none", "void", ""])),
    st.sampled_from([",", " ,", ", ", ",\t", "\r,"]),
)
def test_a_device_list(items, separator):
    asked = ask(visible_devices=separator.join(items))
    keywords = [item for item in items if item in ("all", "none")]
    if "void" in items or not any(items):
        assert asked is None
    elif keywords:
        assert asked.devices == (("all",) if keywords[0] == "all" else ())
    else:
        assert sorted(asked.devices) == sorted({*items} - {""})


@given(st.sets(st.sampled_from(EVERY), min_size=1))
def test_capabilities_bring_what_they_imply_and_no_more(names):
    implied = {"compute"} if "video" in names else set()
    implied |= {"graphics"} if "display" in names else set()
    value = " , ".join(sorted(names))
    assert {*ask(driver_capabilities=value).capabilities} == names | implied
    assert ask(way=SHIM, driver_capabilities=value).capabilities == EVERY
    enforced = ask(Config(enforce_capabilities=True), SHIM, driver_capabilities=value)
    assert {*enforced.capabilities} == names | implied


def test_supported_capabilities_cut_all_and_refuse_a_name():
    config = Config(supported_capabilities=("utility", "ngx"))
    assert ask(config, driver_capabilities="all").capabilities == ("utility", "ngx")
    assert ask(config).capabilities == ("utility",)
    with pytest.raises(InputError, match="unsupported capability 'compute'"):
        ask(config, driver_capabilities="compute")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"visible_devices": "0," * 1024 + "0"}, "over 1024 devices"),
        ({"driver_capabilities": "none"}, "unsupported capability"),
        ({"imex_channels": "1048576"}, "not an IMEX channel"),
        ({"imex_channels": "-1"}, "not an IMEX channel"),
        ({"imex_channels": "٣"}, "not an IMEX channel"),
        ({"mig_config_devices": "all"}, "needs CAP_SYS_ADMIN"),
    ],
)
def test_a_bad_request_is_named(variables, message):
    with pytest.raises(InputError, match=message):
        ask(**variables)


def model_holds(term, facts):
    key, sign, wanted = term
    if key == "brand":
        return OPERATORS[sign](facts[key].lower(), wanted.lower())

    def padded(version):
        return [int(part) for part in f"{version}.0.0".split(".")[:3]]

    return OPERATORS[sign](padded(facts[key.lower()]), padded(wanted))


def holds(expression, *each_gpu):
    try:
        requirements.enforce([("X", expression)], each_gpu)
    except RequirementError as error:
        if "unsatisfied condition" not in str(error):
            raise
        return False
    return True


@given(
    st.lists(st.lists(TERMS, min_size=1, max_size=3), min_size=1, max_size=3),
    st.lists(GPUS, min_size=1, max_size=2),
)
def test_a_space_is_or_and_a_comma_is_and_for_every_gpu(alternatives, gpus):
    expression = " ".join(",".join(map("".join, terms)) for terms in alternatives)
    expected = all(
        any(all(model_holds(term, gpu) for term in terms) for terms in alternatives) for gpu in gpus
    )
    assert holds(expression, *gpus) == expected


def test_a_cuda_images_own_requirement():
    assert holds(CUDA_REQUIREMENT, {**FACTS, "brand": "Nvidia"})
    assert not holds(CUDA_REQUIREMENT, {**FACTS, "brand": "GeForce"})


@pytest.mark.parametrize("term", ["cuda==12", "cuda>=", "brand>tesla", "ram>1", "cuda>=1.x", "12"])
def test_a_malformed_term_counts_only_when_it_is_reached(term):
    assert holds(f"cuda>=1 {term}", FACTS)
    with pytest.raises(RequirementError, match="invalid expression"):
        holds(f"{term} cuda>=1", FACTS)


def test_a_requirement_past_the_limit_is_refused():
    with pytest.raises(RequirementError, match="over 16384 characters"):
        holds("cuda>=1 " * 3000, FACTS)
