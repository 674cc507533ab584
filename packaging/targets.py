"""Where the build for each processor has its tools and products. Run it for make's variables."""

import os
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(PROJECT))

from hook.architecture import NATIVE, SUPPORTED, Architecture  # noqa: E402

CACHE = Path(
    os.environ.get("GPUHOOK_CACHE")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuhook")
)


class Target:
    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.is_native = architecture == NATIVE
        # A cross build keeps everything in directories of its own.
        own = "" if self.is_native else architecture.package_name
        self.work = PROJECT / "build" / own / "bundle"
        self.dist = PROJECT / "dist" / own
        self.bundle = self.dist / "gpuhook"
        self.toolchain = CACHE / own / "toolchain"
        self.shell = CACHE / own / "shell"
        # The Python that the bundle runs on. The toolchain's runs here.
        self.python = self.toolchain if self.is_native else CACHE / own / "python"
        self.sysroot = self.toolchain / f"{architecture.name}-conda-linux-gnu/sysroot"

    def tool(self, name: str) -> Path:
        return self.toolchain / f"bin/{self.architecture.name}-conda-linux-gnu-{name}"


TARGETS = {name: Target(one) for one in SUPPORTED.values() for name in (one.package_name, one.name)}


def make_variables() -> str:
    lines = [f"ARCH_CHOICES := {' '.join(TARGETS)} all"]
    for name, target in TARGETS.items():
        lines.append(f"ARCH_{name} := {target.architecture.package_name}")
    for one in SUPPORTED.values():
        lines += [
            f"ARCH_all += {one.package_name}",
            f"DIST_{one.package_name} := {TARGETS[one.name].dist.relative_to(PROJECT)}",
            f"CONDA_{one.package_name} := {one.conda_platform}",
        ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(make_variables())
