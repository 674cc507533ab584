"""Which of the free devices a container should get."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from hook.device_plugin.offer import Device

# How close two devices are. One NVLink outweighs any path over PCI.
_SAME_GPU, _PER_NVLINK = 10_000, 100
_SAME_SWITCH, _SAME_ROOT_PORT, _SAME_HOST_BRIDGE, _SAME_NUMA_NODE = 50, 40, 30, 20
# Up to this many sets, each is tried.
_EXHAUSTIVE_LIMIT = 2000


def closeness(one: Device, other: Device) -> int:
    if one.bus_id == other.bus_id:
        return _SAME_GPU
    here, there = one.place, other.place
    direct = max(here.nvlinks.get(other.bus_id, 0), there.nvlinks.get(one.bus_id, 0))
    switched = min(here.nvlinks.get("switch", 0), there.nvlinks.get("switch", 0))
    shared = len({*here.bridges} & {*there.bridges})
    if shared > 2:
        # Below the root port. With one switch between them, only their own ports differ.
        is_one_switch = max(len(here.bridges), len(there.bridges)) - shared <= 1
        by_pci = _SAME_SWITCH if is_one_switch else _SAME_ROOT_PORT
    elif here.numa_node != there.numa_node:
        # A virtual machine may hang the GPUs of several nodes from one host bridge.
        by_pci = 0
    elif shared:
        by_pci = _SAME_ROOT_PORT if shared == 2 else _SAME_HOST_BRIDGE
    else:
        by_pci = _SAME_NUMA_NODE
    return (direct + switched) * _PER_NVLINK + by_pci


def prefer(
    devices: Mapping[str, Device],
    available: Sequence[str],
    required: Sequence[str],
    size: int,
    policy: str,
) -> list[str]:
    """`required`, and then the best of `available` up to `size`. Any input gets an answer."""
    chosen = [*dict.fromkeys(required)]
    free = {*available} - {*chosen}
    # In the offer's order, since the kubelet's differs from call to call.
    known = [name for name in devices if name in free and not devices[name].problem]
    needed = max(size - len(chosen), 0)
    count = min(needed, len(known))
    fixed = [devices[name] for name in chosen if name in devices]
    if any(devices[name].replicas for name in known):
        picked = _replicas(devices, known, fixed, count, policy)
    else:
        picked = [known[at] for at in _closest([devices[name] for name in known], fixed, count)]
    return [*chosen, *[*picked, *sorted(free - {*known})][:needed]]


def _closest(free: Sequence[Device], fixed: Sequence[Device], count: int) -> Sequence[int]:
    """The tightest set, and among equals the one that breaks up the fewest close pairs."""
    places = range(len(free))
    near = [[closeness(free[a], free[b]) * (a != b) for b in places] for a in places]
    pull = [sum(closeness(one, other) for other in fixed) for one in free]
    ties = [*map(sum, near)]

    def merit(group: Sequence[int]) -> tuple[int, int]:
        inside = sum(near[a][b] for a, b in itertools.combinations(group, 2))
        return inside + sum(pull[at] for at in group), -sum(ties[at] for at in group)

    def grown() -> Iterator[Sequence[int]]:
        for seed in places:
            group, gain = [seed], {at: pull[at] for at in places if at != seed}
            while len(group) < count:
                gain = {at: value + near[group[-1]][at] for at, value in gain.items()}
                group.append(max(gain, key=gain.__getitem__))
                del gain[group[-1]]
            yield group

    is_small = math.comb(len(free), count) <= _EXHAUSTIVE_LIMIT
    groups: Iterator[Sequence[int]] = itertools.combinations(places, count) if is_small else grown()
    return max(groups, key=merit)


def _replicas(
    devices: Mapping[str, Device],
    free: Sequence[str],
    fixed: Sequence[Device],
    count: int,
    policy: str,
) -> list[str]:
    """From the least used device each time, or with `packed` from the most used."""
    left: dict[str, list[str]] = {}
    for name in free:
        left.setdefault(devices[name].uuid, []).append(name)
    taken = Counter(one.uuid for one in fixed)
    pull = {uuid: sum(closeness(devices[left[uuid][0]], one) for one in fixed) for uuid in left}

    def rank(uuid: str) -> tuple[int, int, int]:
        used = devices[left[uuid][0]].replicas - len(left[uuid])
        return -used if policy == "packed" else used, taken[uuid], -pull[uuid]

    picked = []
    for _ in range(count):
        best = min(left, key=rank)
        picked.append(left[best].pop(0))
        if not left[best]:
            del left[best]
        if not taken[best]:
            for uuid, names in left.items():
                pull[uuid] += closeness(devices[names[0]], devices[picked[-1]])
        taken[best] += 1
    return picked
