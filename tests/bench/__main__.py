import argparse
import os
import platform
import sys
from pathlib import Path

from tests.bench import scenes, timing
from tests.lab.base import LabError, current_lab, sh
from tests.lab.containers import runtime_program
from tests.lab.host import Host
from tests.lab.spec import cgroup_version

SCENES = ("ratios", "footprint", "cold", "growth", "parts")
PARTS = ("image-400", "image-4000", "driver-550-graphics", "time")


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.bench", description="Time container starts."
    )
    parser.add_argument(
        "scenes", nargs="*", choices=SCENES, metavar="SCENE", help=", ".join(SCENES)
    )
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--lab", default=f"v{cgroup_version()}")
    parser.add_argument(
        "--toolkit",
        type=lambda path: Path(path).resolve(),
        help="a directory with another toolkit's nvidia-container-runtime and its -hook",
    )
    options = parser.parse_args()
    if options.rounds < 4:
        parser.error("quartiles need at least 4 rounds")
    if not current_lab():
        lab = ["-m", "tests.lab", "run", options.lab, "--parts", *PARTS, "--"]
        os.execv(
            sys.executable,
            [sys.executable, *lab, sys.executable, "-m", "tests.bench", *sys.argv[1:]],
        )

    runc = sh(runtime_program("runc"), "--version").splitlines()[0]
    print(f"Simulated driver, lab {current_lab()}, {runc}, Linux {platform.release()}")
    print(f"{os.cpu_count()} CPUs with a load of {os.getloadavg()[0]:.1f}, {options.rounds} rounds")
    timing.adopt_containers()
    host = Host()
    for name in options.scenes or SCENES[:2]:
        bench = scenes.Bench(host, options.rounds, options.toolkit)
        bench.reset()
        with host.cleanups:
            getattr(bench, name)()


try:
    main()
except LabError as error:
    sys.exit(f"bench: {error}")
