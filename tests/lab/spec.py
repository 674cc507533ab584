"""An OCI spec with Docker's defaults."""

import os
from pathlib import Path

from tests.lab.base import SYSTEM_PATH

DEFAULT_CAPABILITIES = """
    CHOWN DAC_OVERRIDE FSETID FOWNER MKNOD NET_RAW SETGID SETUID SETFCAP SETPCAP NET_BIND_SERVICE
    SYS_CHROOT KILL AUDIT_WRITE
"""
# In the kernel's order, up to the last that runc 1.0.0-rc93 knows.
ALL_CAPABILITIES = """
    CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE
    NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO
    SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME
    SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG
    WAKE_ALARM BLOCK_SUSPEND AUDIT_READ
"""
# The host's id for root in a container with a user namespace.
MAPPED_ROOT = 100000


def cgroup_version():
    return 2 if os.path.exists("/sys/fs/cgroup/cgroup.controllers") else 1


def allow(path):
    """The rule that allows one of the host's nodes."""
    number = os.stat(path).st_rdev
    major, minor = os.major(number), os.minor(number)
    return {"allow": True, "type": "c", "major": major, "minor": minor, "access": "rwm"}


def device(path):
    """One of the host's nodes, as an entry of `linux.devices`."""
    rule, mode = allow(path), os.stat(path).st_mode & 0o777
    numbers = {"major": rule["major"], "minor": rule["minor"]}
    return {"path": str(path), "type": "c", **numbers, "fileMode": mode, "uid": 0, "gid": 0}


def bind(source, destination, *options):
    return _mount(str(destination), "bind", "rbind", *options, source=str(source))


def _mount(destination, kind, *options, source=None):
    entry = {"destination": destination, "type": kind}
    return {**entry, "source": source or kind, "options": list(options)}


def _capabilities(privileged):
    if not privileged:
        return [f"CAP_{name}" for name in DEFAULT_CAPABILITIES.split()]
    bounding = int(Path("/proc/self/status").read_text().split("CapBnd:")[1].split()[0], 16)
    names = enumerate(ALL_CAPABILITIES.split())
    return [f"CAP_{name}" for bit, name in names if bounding >> bit & 1]


def default_spec(rootfs, *, args, env, user, privileged, read_only, userns, cgroups_path):
    capabilities = _capabilities(privileged)
    safe = ("nosuid", "noexec", "nodev")
    sys_access = "rw" if privileged else "ro"
    namespaces = ["pid", "network", "ipc", "uts", "mount"]
    if cgroup_version() == 2:
        namespaces.append("cgroup")
    linux = {
        "cgroupsPath": cgroups_path,
        "devices": [],
        "resources": {"devices": [{"allow": privileged, "access": "rwm"}]},
    }
    if userns:
        namespaces.append("user")
        for key in ("uidMappings", "gidMappings"):
            linux[key] = [{"containerID": 0, "hostID": MAPPED_ROOT, "size": 65536}]
    linux["namespaces"] = [{"type": kind} for kind in namespaces]
    if privileged:
        nodes = (*Path("/dev").glob("nvidia*"), *Path("/dev").glob("nvidia*/*"))
        linux["devices"] = [device(node) for node in sorted(nodes) if node.is_char_device()]
    else:
        linux["maskedPaths"] = ["/proc/kcore", "/proc/keys", "/proc/timer_list", "/sys/firmware"]
        linux["readonlyPaths"] = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys"]
    held = capabilities if user[0] == 0 else []
    return {
        "ociVersion": "1.0.2",
        "hostname": "lab",
        "root": {"path": str(rootfs), "readonly": read_only},
        "process": {
            "args": list(args),
            "env": [f"{key}={value}" for key, value in {"PATH": SYSTEM_PATH, **env}.items()],
            "cwd": "/",
            "user": {"uid": user[0], "gid": user[1]},
            "capabilities": {"bounding": capabilities, "effective": held, "permitted": held},
        },
        "mounts": [
            _mount("/proc", "proc", *safe),
            _mount("/dev", "tmpfs", "nosuid", "strictatime", "mode=755", "size=65536k"),
            _mount("/dev/pts", "devpts", "nosuid", "noexec", "newinstance", "ptmxmode=0666"),
            _mount("/dev/shm", "tmpfs", *safe, "mode=1777", "size=65536k"),
            _mount("/dev/mqueue", "mqueue", *safe),
            _mount("/sys", "sysfs", *safe, "ro"),
            _mount("/sys/fs/cgroup", "cgroup", *safe, sys_access),
        ],
        "linux": linux,
    }
