"""Runs guest scenes with the control plane beside the guest, where it is not emulated.

    python -m tests.lab run v2 --parts PART... -- python -m tests.lab.kube_guest PYTEST_ARGUMENT...

The guest gets a network card whose only peer is this lab's loopback. `kube.Cluster` finds it.
"""

import os
import shutil
import sys

from tests.lab import kube, runner
from tests.lab.base import STATE, write

QEMU = "qemu-system-x86_64"
NETWORK = "-netdev user,id=lab,ipv6=off -device virtio-net-pci,netdev=lab,romfile="


def main(pytest_args):
    script = f'#!/bin/sh\nexec {shutil.which(QEMU)} "$@" {NETWORK}\n'
    os.environ["PATH"] = (
        f"{write(STATE / 'qemu' / QEMU, script, 0o755).parent}:{os.environ['PATH']}"
    )
    with kube.Cluster(controllers=True, scheduler=True) as cluster:
        cluster.install_chart(**kube.GUEST_VALUES)
        write(kube.BESIDE_THE_GUEST, "")
        return runner.run_tests(["vm-v2"], True, pytest_args)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
