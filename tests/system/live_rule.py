"""The control: a prestart hook that allows a GPU only in the live cgroup, as NVIDIA's does.

Run as `python -m tests.system.live_rule MINOR...`. It also mounts the host's nodes.
"""

import json
import sys
from pathlib import Path

import cgroups
from cgroups import v1, v2
from tests.lab.base import sh


def hook(*minors, path=sys.executable):
    """The hook's entry for a spec."""
    return {
        "path": str(path),
        "args": [sys.executable, "-m", __name__, *map(str, minors)],
        "env": [f"PYTHONPATH={Path(__file__).parents[2]}"],
    }


def main(minors):
    state = json.load(sys.stdin)
    spec = json.loads(Path(state["bundle"], "config.json").read_text())
    for minor in minors:
        node = "/dev/nvidia" + ("ctl" if minor == 255 else str(minor))
        target = spec["root"]["path"] + node
        Path(f"/proc/{state['pid']}/root{target}").touch()
        sh("/usr/bin/nsenter", "-m", "-t", state["pid"], "/bin/mount", "--bind", node, target)
    cgroup = cgroups.locate(state["pid"])
    own_level = cgroups.Cgroup(cgroup.version, cgroup.mount, cgroup.path)
    rules = [cgroups.Rule("c", 195, minor) for minor in minors]
    try:
        if cgroup.version == 1:
            v1.allow(own_level, rules)
        else:
            v2.allow(own_level, rules, None)
    except cgroups.CgroupError as error:
        print(error, file=sys.stderr)  # The scope above denies it, and the test will see that.


if __name__ == "__main__":
    main([int(minor) for minor in sys.argv[1:]])
