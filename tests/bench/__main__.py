import argparse
import os
import platform
import subprocess
import sys
from pathlib import Path

from tests.bench import scenes, timing
from tests.lab import labs
from tests.lab.base import LabError, current_lab
from tests.lab.host import Host

SCENES = ("ratios", "docker", "footprint", "cold", "growth", "parts")
PARTS = (
    "image-400",
    "image-4000",
    "driver-550-graphics",
    "time",
    *scenes.RUNTIMES,
    "docker",
    "containerd",
)
LABS = ("v1", "v2", "v1-systemd", "v2-systemd")


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.bench", description="Time container starts."
    )
    parser.add_argument(
        "scenes", nargs="*", choices=SCENES, metavar="SCENE", help=", ".join(SCENES)
    )
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--lab", action="append", choices=LABS)
    parser.add_argument("--runtime", action="append", choices=scenes.RUNTIMES)
    parser.add_argument(
        "--toolkit",
        type=lambda path: Path(path).resolve(),
        help="a directory with another toolkit's nvidia-container-runtime and its -hook",
    )
    options = parser.parse_args()
    if options.rounds < 4:
        parser.error("quartiles need at least 4 rounds")
    if not current_lab():
        # A lab that this machine's cgroups cannot hold would be emulated.
        for name in options.lab or [one for one in LABS if not labs.needs_guest(one)]:
            lab = [sys.executable, "-m", "tests.lab", "run", name, "--parts", *PARTS, "--"]
            command = [*lab, sys.executable, "-m", "tests.bench", *sys.argv[1:]]
            if status := subprocess.call(command):
                sys.exit(status)
        return

    print(f"\nSimulated driver, lab {current_lab()}, Linux {platform.release()}")
    print(f"{os.cpu_count()} CPUs with a load of {os.getloadavg()[0]:.1f}, {options.rounds} rounds")
    timing.adopt_containers()
    host = Host()
    for name in options.scenes or SCENES[:3]:
        bench = scenes.Bench(
            host, options.rounds, options.toolkit, options.runtime or scenes.RUNTIMES
        )
        bench.reset()
        with host.cleanups:
            getattr(bench, name)()


try:
    main()
except LabError as error:
    sys.exit(f"bench: {error}")
