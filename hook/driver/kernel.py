"""What the kernel says of the driver, from files that never block and never wake a GPU."""

from __future__ import annotations

import os

from hook import files

PROC = "/proc/driver/nvidia"
MODULES = "/sys/module"
PCI_DEVICES = "/sys/bus/pci/devices"


def init_state(module: str = "nvidia") -> str:
    """ "live", "coming" or "going", or "" when the module is not loaded."""
    state = files.read_text(f"{MODULES}/{module}/initstate").strip()
    # A driver that is built in, or shown by a sandbox, has its procfs files and no initstate.
    return state or ("live" if module == "nvidia" and os.path.exists(f"{PROC}/version") else "")


def module_version() -> str:
    return parse_version(files.read_text(f"{MODULES}/nvidia/version")) or parse_version(
        files.read_text(f"{PROC}/version").partition("\n")[0]
    )


def parse_version(line: str) -> str:
    return next(filter(is_version, line.split()), "")


def is_version(word: str) -> bool:
    """Whether `word` is a driver's version, such as 565.77 or 550.54.15."""
    parts = word.split(".")
    return (
        2 <= len(parts) <= 3
        and len(parts[0]) >= 3
        and word.isascii()
        and all(map(str.isdigit, parts))
    )


def parse_fields(text: str) -> dict[str, str]:
    """The `Key: value` lines of the driver's procfs files."""
    pairs = (line.partition(":") for line in text.split("\n"))
    return {key.strip(): value.strip() for key, colon, value in pairs if colon}


def parse_majors(text: str) -> dict[str, int]:
    """The character majors in /proc/devices, by name."""
    rows = (line.split() for line in text.partition("Block devices:")[0].split("\n"))
    return {row[1]: int(row[0]) for row in rows if len(row) == 2 and row[0].isdecimal()}


def majors() -> dict[str, int]:
    return parse_majors(files.read_text("/proc/devices"))


def bus_ids() -> list[str]:
    """The GPUs that the module drives, in PCI order."""
    # A domain can have more than four digits.
    return sorted(files.list_directory(f"{PROC}/gpus"), key=len)


def is_asleep(bus_id: str) -> bool:
    return files.read_text(f"{PCI_DEVICES}/{bus_id}/power/runtime_status").startswith("suspend")


def is_off_the_bus(bus_id: str) -> bool:
    """A device that has fallen off the bus reads as all ones. To read one that sleeps wakes it."""
    if is_asleep(bus_id):
        return False
    try:
        with files.Descriptor(os.open(f"{PCI_DEVICES}/{bus_id}/config", os.O_RDONLY)) as fd:
            return os.read(fd, 8) == b"\xff" * 8
    except OSError:
        return False


def load_identity() -> list[object]:
    """Changes with each boot, each load of the module, and each GPU that is bound or unbound.

    sysfs gives every entry that it creates a new inode number.
    """
    return [
        files.read_text("/proc/sys/kernel/random/boot_id"),
        module_version(),
        _inode(f"{MODULES}/nvidia"),
        [[bus_id, _inode(f"{PCI_DEVICES}/{bus_id}/driver")] for bus_id in bus_ids()],
    ]


def mig_instances(minor: int) -> list[tuple[int, int]]:
    """The GPU instance and compute instance of each MIG device on a GPU."""
    tree = f"{PROC}/capabilities/gpu{minor}/mig"
    return [
        (gpu_instance, compute_instance)
        for gpu_instance in _numbered(tree, "gi")
        for compute_instance in _numbered(f"{tree}/gi{gpu_instance}", "ci")
    ]


def mig_identity() -> list[object]:
    """Changes when a GPU is partitioned anew. In procfs, times also move when nothing has."""
    return [
        [minor, gi, ci, _inode(f"{PROC}/capabilities/gpu{minor}/mig/gi{gi}/ci{ci}")]
        for minor in _numbered(f"{PROC}/capabilities", "gpu")
        for gi, ci in mig_instances(minor)
    ]


def _numbered(directory: str, prefix: str) -> list[int]:
    numbers = (name.removeprefix(prefix) for name in files.list_directory(directory))
    return sorted(int(number) for number in numbers if number.isdecimal())


def _inode(path: str) -> int:
    try:
        return os.lstat(path).st_ino
    except OSError:
        return 0
