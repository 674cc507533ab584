"""What to tell whoever named a device that the host does not have."""

import re

from hook.driver.gpus.inventory import Inventory
from hook.request.devices import is_qualified

_SHORTEST_PREFIX = 4


def advice(name: str, inventory: Inventory) -> str:
    """Nothing is guessed: a near miss is only pointed out."""
    if is_qualified(name):
        return "a CDI device of that kind must be asked of the engine, as with --device"
    return _near_miss(name[:200], inventory) or _what_there_is(inventory)


def _near_miss(name: str, inventory: Inventory) -> str:
    def exist(*names: str) -> bool:
        return all(one.lower() == "all" or inventory.look_up([one]) for one in names)

    bare = name.strip("\"'[]() ")
    if re.fullmatch(r"(?:devices?|gpus?)=.*", bare, re.IGNORECASE):
        return f"that is how --gpus takes it, so here leave out {bare.partition('=')[0]}="
    if bare.startswith("count="):
        return "that is how --gpus takes it, so here list the GPUs, as in 0,1"
    if bare != name and exist(bare):
        return f"write {bare}, with no quotes or brackets"
    if len(words := re.split(r"[\s;]+", bare)) > 1 and exist(*words):
        return f"put commas between the devices, as in {','.join(words)}"
    if (found := re.fullmatch(r"(\d{1,2})-(\d{1,2})", bare, re.ASCII)) and exist(*found.groups()):
        first, last = sorted(map(int, found.groups()))
        return f"list each GPU, as in {','.join(map(str, range(first, last + 1)))}"
    if found := re.fullmatch(r"(?:/dev/)?nvidia(\d{1,3})", bare, re.ASCII):
        for gpu in (gpu for gpu in inventory.gpus if gpu.minor == int(found[1])):
            own = gpu.bus_id if gpu.index is None else gpu.index
            return f"/dev/nvidia{gpu.minor} is {gpu.label()}, so write {own}"
    if (found := re.fullmatch(r"(?:cuda|gpu)[: _-](\d{1,3})", bare, re.I | re.A)) and exist(
        found[1]
    ):
        return f"write only the index, {found[1]}"
    if exist(f"0000:{bare}"):
        return f"write the PCI address with its domain, as 0000:{bare}"
    if bare.lower() in ("-1", "true", "yes", "any", "*"):
        return "write all for every GPU, or void for none"
    digits = re.sub(r"^(gpu|mig)-", "", bare.lower())
    uuids = [one for gpu in inventory.gpus for one in (gpu.uuid, *(mig.uuid for mig in gpu.migs))]
    matches = [uuid for uuid in uuids if uuid[4:].lower().startswith(digits)]
    if len(digits) >= _SHORTEST_PREFIX and matches:
        return f"write the whole UUID, {' or '.join(matches[:2])}"
    return ""


def _what_there_is(inventory: Inventory) -> str:
    indices = [gpu.index for gpu in inventory.gpus if gpu.index is not None]
    have = f"GPUs {min(indices)} to {max(indices)}" if len(indices) > 1 else "GPU 0"
    have = have if indices else "no GPU"
    others = f", and {len(inventory.withheld)} that this process may not open"
    return f"this host has {have}, as `gpuhook info` shows{others * bool(inventory.withheld)}"
