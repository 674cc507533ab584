"""The arm64 guest: a whole emulated machine, since user emulation has no setns or bpf."""

import shlex
from pathlib import Path

import pytest

from tests.lab import parts
from tests.lab.base import CHECKOUT, SYSTEM_PATH, LabError, run, write

PARTS = ("qemu-aarch64", "arm64-kernel", "arm64-root", "arm64-parts", "arm64-python")
DIST = CHECKOUT / "dist/arm64"
GUEST_SECONDS = 1800


def run_tests(scratch, *args):
    """Run pytest in the guest, where it is a lab and dist/ has the arm64 build.

    Returns pytest's exit status and its output.
    """
    if not DIST.exists():
        raise LabError(f"there is no {DIST}: run `make test-platforms`")
    # pytest is pure Python, so this machine's copy serves.
    packages = Path(pytest.__file__).parents[1]
    options = ["-p", "no:cacheprovider", "--basetemp=/tmp/tests", "--no-header", *map(str, args)]
    job = f"""
        mkdir /run/lab && echo vm-arm64 >/run/lab/name
        mount --bind /checkout/dist/arm64 /checkout/dist
        export PATH={SYSTEM_PATH} HOME=/root PYTHONPATH=/packages PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
        cd /checkout
        /python/bin/python -B -m pytest {shlex.join(options)} >/job/output 2>&1
        echo $? >/job/status
    """
    write(scratch / "run", job)
    shares = {
        "root": parts.path("arm64-root") / "root",
        "parts": parts.path("arm64-parts"),
        "python": parts.path("arm64-python"),
        "packages": packages,
        "checkout": CHECKOUT,
        "job": scratch,
    }
    kernel = parts.path("arm64-kernel")
    command = [
        *(parts.path("qemu-aarch64") / "bin/qemu-system-aarch64", "-machine", "virt"),
        *("-cpu", "neoverse-n1", "-smp", "2", "-m", "3G"),
        *("-nodefaults", "-display", "none", "-no-reboot", "-serial", "stdio"),
        *("-kernel", kernel / "kernel", "-initrd", kernel / "initramfs"),
        *("-append", "console=ttyAMA0 quiet panic=-1 mitigations=off"),
    ]
    for tag, path in shares.items():
        command += ["-fsdev", f"local,id={tag},path={path},security_model=none,multidevs=remap"]
        command += ["-device", f"virtio-9p-device,fsdev={tag},mount_tag={tag}"]
    console = run(*command, timeout=GUEST_SECONDS)
    if not (scratch / "status").exists():
        raise LabError(f"the guest stopped early:\n{console.stdout[-4000:]}{console.stderr}")
    return int((scratch / "status").read_text()), (scratch / "output").read_text()
