"""The labs by name, and the command that enters each."""

import os
import shutil
import sys
from pathlib import Path

from tests.lab import parts
from tests.lab.base import BUNDLE, CACHE_ROOT, CHECKOUT, SOURCES, SYSTEM_PATH, LabError, run, sh

LABS = ("v1", "v2", "v1-systemd", "v2-systemd", "vm-v1", "vm-v2")
DEFAULT_LABS = ("v1", "v2")
# For each host package, a program that shows it is there.
SYSTEMD_PACKAGES = {"systemd": "systemctl", "dbus": "dbus-daemon"}
GUEST_PACKAGES = {
    **SYSTEMD_PACKAGES,
    "qemu-system-x86": "qemu-system-x86_64",
    "sysvinit-utils": "killall5",
}
HOST_PACKAGES = {**GUEST_PACKAGES, "iproute2": "ip", "gcc": "gcc", "make": "make", "xz-utils": "xz"}


def _missing(packages):
    return [name for name, tool in packages.items() if not shutil.which(tool, path=SYSTEM_PATH)]


def set_up_host():
    missing = _missing(HOST_PACKAGES)
    # The kernel's build tools link to it.
    if "libelf.so.1" not in sh("/sbin/ldconfig", "-p"):
        missing.append("libelf1")
    if not missing:
        return
    env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    apt = ("apt-get", "-q", "-o", "DPkg::Lock::Timeout=600")
    print(f"lab: installing {' '.join(missing)}", file=sys.stderr)
    # A broken third-party source fails the update, and need not stop the install.
    run(*apt, "update", env=env, timeout=None)
    sh(*apt, "install", "--yes", "--no-install-recommends", *missing, env=env, timeout=None)


def _cgroup_version(lab):
    return "v1" if "v1" in lab else "v2"


def needs_guest(lab):
    """Whether the lab is a guest, or wants a cgroup version that this machine has not mounted."""
    signs = {"v1": ["devices"], "v2": ["cgroup.controllers", "unified/cgroup.controllers"]}
    mounted = any(Path("/sys/fs/cgroup", sign).exists() for sign in signs[_cgroup_version(lab)])
    return lab.startswith("vm-") or not mounted


def prepare(lab, part_names, command):
    """Fetch the parts, and return the command line that runs `command` in the lab."""
    if os.geteuid() != 0:
        raise LabError("the lab makes namespaces, cgroups and device nodes: run it as root")
    systemd = lab.endswith("-systemd")
    packages = GUEST_PACKAGES if needs_guest(lab) else SYSTEMD_PACKAGES if systemd else {}
    if missing := _missing(packages):
        raise LabError(f"lab {lab} needs {', '.join(missing)}: run `python -m tests.lab setup`")
    names = sorted(parts.with_needs({*parts.DEFAULT, *part_names}))
    for name in names:
        parts.path(name)

    version = _cgroup_version(lab)
    settings = (f"GPUHOOK_CACHE={CACHE_ROOT}", f"{parts.DECLARED_VARIABLE}={','.join(names)}")
    line = ["env", *settings, f"PYTHONPATH={CHECKOUT}", *command]
    if not lab.startswith("vm-"):
        line = [SOURCES / "confine.sh", version, "systemd" if systemd else "plain", *line]
    if needs_guest(lab):
        line = [SOURCES / "vm.sh", parts.path("guest"), version, *line]
    carried = (CHECKOUT, BUNDLE, CACHE_ROOT, sys.prefix, sys.base_prefix)
    paths = ":".join(os.path.realpath(path) for path in carried if os.path.exists(path))
    return [str(word) for word in ("env", f"LAB_PATHS={paths}", *line)]
