"""Generated device rules, and the plainest possible statement of what they mean."""

from hypothesis import strategies as st

from cgroups import Rule

# Few numbers, so that rules overlap. No driver has these majors.
MAJORS, MINORS = (4000, 4001), (0, 1, 70000)
ACCESSES = ("r", "w", "m", "rw", "rwm")

rules = st.builds(
    Rule,
    st.sampled_from("abc"),
    st.sampled_from((None, *MAJORS)),
    st.sampled_from((None, *MINORS)),
    st.sampled_from(ACCESSES),
    st.booleans(),
)
policies = st.lists(rules, max_size=8)
grants = st.lists(
    st.builds(Rule, *map(st.sampled_from, ("bc", MAJORS, MINORS, ("r", "rw")))), max_size=4
)
# Each is one question to the kernel: opening for both takes one, and mknod another.
REQUESTS = [
    Rule(kind, major, minor, access)
    for kind in "bc"
    for major in MAJORS
    for minor in MINORS
    for access in ("r", "w", "rw", "m")
]


def allows(policy, request):
    """The last rule that matches decides, and with none the answer is no."""
    asked = set(request.access)
    for rule in reversed(policy):
        same_device = (
            rule.kind in ("a", request.kind)
            and rule.major in (None, request.major)
            and rule.minor in (None, request.minor)
        )
        if same_device and (asked <= set(rule.access) if rule.allow else asked & set(rule.access)):
            return rule.allow
    return False
