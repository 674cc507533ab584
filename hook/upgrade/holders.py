"""What keeps the nvidia module loaded: processes, and the modules that depend on it."""

import os
from collections.abc import Sequence

from ctypes_nvml import PROCESS_NAME as NVML_PROCESS
from hook import files
from hook.driver import kernel
from hook.linux import open_devices, processes
from hook.linux.open_devices import Device
from hook.record import Record
from hook.upgrade import owners

DRM_MODULE = "nvidia_drm"
_GPU_MAJOR = 195
_CONTROL_NODES = {255: "nvidiactl", 254: "nvidia-modeset"}
# GDRCopy's module depends on nvidia, and has a device of its own.
_DRIVER_PREFIXES = ("nvidia", "gdrdrv")


class Process(Record):
    pid: int
    name: str
    # In clock ticks since boot. With `pid`, it names one process for good.
    started: int
    devices: Sequence[str]
    container: str | None = None
    pod: str | None = None
    unit: str | None = None

    def is_our_nvml(self) -> bool:
        """Not by its name alone, which any container can take."""
        return self.name == NVML_PROCESS and processes.is_in_our_namespace(self.pid)

    def label(self) -> str:
        owner = (
            (self.pod and f"pod {self.pod}")
            or (self.container and f"container {self.container[:12]}")
            or self.unit
        )
        return f"{self.name} (pid {self.pid}{f', {owner}' if owner else ''})"


class Module(Record):
    name: str
    references: int
    used_by: Sequence[str]

    def is_held(self) -> bool:
        """By more than the modules that depend on it."""
        return self.references > len(self.used_by)


class Holders(Record):
    processes: Sequence[Process] = ()
    # nvidia and what depends on it, in the order in which they can be unloaded.
    modules: Sequence[Module] = ()
    # How many processes could not be looked into.
    unreadable: int = 0

    def strangers(self) -> list[Process]:
        return [process for process in self.processes if not process.is_our_nvml()]

    def pods(self) -> set[str]:
        return {process.pod for process in self.strangers() if process.pod}

    def is_held(self) -> bool:
        return any(module.is_held() for module in self.modules)

    def is_pinned(self) -> bool:
        """Held by something that would remain if every process went, such as a console."""
        if not self.processes:
            return self.is_held()
        devices = (device for process in self.processes for device in process.devices)
        return not any(device.startswith("dri/") for device in devices) and any(
            module.name == DRM_MODULE and module.is_held() for module in self.modules
        )


def find() -> Holders:
    if not kernel.init_state():
        return Holders()
    names = _DeviceNames()
    found = []
    unreadable = 0
    for pid in processes.pids():
        try:
            if process := _examine(pid, names):
                found.append(process)
        except PermissionError:
            unreadable += 1
        except OSError:
            continue  # It has ended.
    return Holders(found, modules(), unreadable)


def modules() -> list[Module]:
    ordered: dict[str, Module] = {}

    def visit(name: str) -> None:
        directory = f"{kernel.MODULES}/{name}"
        if name not in ordered and kernel.init_state(name):
            users = files.list_directory(f"{directory}/holders")
            for user in users:
                visit(user)
            count = files.read_text(f"{directory}/refcnt").strip()
            ordered[name] = Module(name, int(count) if count.isdecimal() else 0, users)

    visit("nvidia")
    return list(ordered.values())


class _DeviceNames:
    """The driver's character devices, by number: a node can have any name in a container."""

    def __init__(self) -> None:
        majors = kernel.majors().items()
        self._drivers = {major: name for name, major in majors if name.startswith(_DRIVER_PREFIXES)}
        self._drm = {}
        for bus_id in kernel.bus_ids():
            directory = f"{kernel.PCI_DEVICES}/{bus_id}/drm"
            for node in files.list_directory(directory):
                self._drm[files.read_text(f"{directory}/{node}/dev").strip()] = f"dri/{node}"

    def get(self, device: Device) -> str | None:
        major, minor = device
        if major == _GPU_MAJOR:
            return _CONTROL_NODES.get(minor, f"nvidia{minor}")
        if (driver := self._drivers.get(major)) == "nvidia-uvm":
            return "nvidia-uvm-tools" if minor else driver
        return f"{driver}:{minor}" if driver else self._drm.get(f"{major}:{minor}")


def _examine(pid: int, names: _DeviceNames) -> Process | None:
    if not (status := processes.status(pid)):
        return None
    thread = processes.live_thread(pid) if status.state == "Z" else pid
    held = {*filter(None, map(names.get, open_devices.opened(thread)))}
    # Only if need be: reading the maps of a process that is stuck in the driver can block.
    held = held or {*filter(None, map(names.get, open_devices.mapped(thread)))}
    if not held:
        return None
    owner = owners.parse(files.read_text(f"/proc/{thread}/cgroup"))
    name = os.fsencode(status.name).decode(errors="replace")
    return Process(pid, name, status.started, sorted(held), owner.container, owner.pod, owner.unit)
