"""The simulated GPU host."""

import contextlib
import functools
import itertools
import os
import signal
import socket
from pathlib import Path

from tests.lab import gpus, modules, system, userspace
from tests.lab.base import BUNDLE, STATE, require_lab, wait_for, write
from tests.lab.nvml import Nvml

CONFIG = Path("/etc/gpuhook/config.toml")
NVIDIA_CONFIG = Path("/etc/nvidia-container-runtime/config.toml")
SOCKETS = {
    "persistenced": Path("/run/nvidia-persistenced/socket"),
    "fabricmanager": Path("/run/nvidia-fabricmanager/socket"),
    "mps": Path("/tmp/nvidia-mps/control"),
}
SCRATCH = STATE / "scratch"
REMOVED_ON_RESET = (
    CONFIG.parent,
    NVIDIA_CONFIG.parent,
    *(path.parent for path in SOCKETS.values()),
    "/var/lib/gpuhook",
    "/lib/firmware/updates",
    "/run/gpuhook",
    "/run/nvidia",
    "/etc/cdi",
    "/run/cdi",
    "/dev/char",
    "/dev/dri",
    SCRATCH,
    userspace.DEPOT / "roots",
)


class Host:
    """Starts, and is reset to: eight GPUs, with driver 550 loaded and installed as by Debian."""

    def __init__(self):
        self.lab = require_lab()
        _prepare_lab()
        self.majors = modules.majors()
        self.scratch = SCRATCH
        # What is pushed here is undone at the next reset.
        self.cleanups = contextlib.ExitStack()
        self.installations = {}
        self._module = None
        self._partitions = itertools.count()
        self.reset()

    def reset(self):
        self.cleanups.close()
        _kill_product_processes()
        if self._module:
            self._module.remove()
        for root, installation in self.installations.items():
            if root == Path("/"):
                installation.remove()
            else:
                system.remove(root)
        self.installations = {}
        system.remove(*REMOVED_ON_RESET)
        self.remove_nodes()
        self.scratch.mkdir()
        self._module = modules.SimulatedModule()
        self.nvml = Nvml()
        self.gpus = gpus.make_gpus(8)
        self.install()
        self.load()

    # The kernel module.

    def load(self, version="550", dependents=("nvidia_uvm", "nvidia_modeset"), **options):
        """Load the module, in place of any that is loaded, and make its nodes."""
        self.unload()
        self.version = userspace.full_version(version)
        self.nvml.publish(self.gpus)
        self.make_nodes()
        self._module.load(self.version, self._proc_files(), dependents, **options)

    def unload(self, **options):
        """Unload the module. Its nodes stay, as they do on a real host."""
        self._module.unload(**options)
        self.version = None

    @property
    def initstate(self):
        return modules.initstate()

    def set_initstate(self, state):
        self._module.set_initstate(state)

    def end_delay(self):
        """Let a real module that is `coming` or `going` finish now."""
        self._module.end_delay()

    def use_kernel_module(self):
        """From now until the reset, `load` loads a real module. None is loaded yet."""
        real = modules.KernelModule()
        self._module.remove()
        self._module, self.version = real, None

    def _proc_files(self):
        return gpus.proc_files(self.gpus, self.version)

    # The GPUs.

    def set_gpus(self, count, **traits):
        """Fit other GPUs, and load the module afresh. `traits` are fields of `Gpu`."""
        self.gpus = gpus.make_gpus(count, **traits)
        self.remove_nodes()
        self.load(self.version or "550")

    def publish(self):
        """Show changes to `gpus` in NVML and procfs, with no reload."""
        self.nvml.publish(self.gpus)
        if self.version:
            self._module.publish(self._proc_files())

    def lose(self, index):
        self.gpus[index].lost = True
        self.publish()

    def partition(self, index, instances, nodes=True, profile="1g.10gb"):
        """Give a GPU MIG devices, with new UUIDs, and return them.

        `instances` is a count, or (GPU instance, compute instance) pairs, or None for MIG off.
        `profile` is one name, or a list with one for each.
        """
        gpu, generation = self.gpus[index], next(self._partitions)
        gpu.mig_enabled = instances is not None
        if isinstance(instances, int):
            instances = [(7 + number, 0) for number in range(instances)]
        gpu.migs = [
            gpus.Mig(
                index=number,
                uuid=gpus.make_uuid("MIG", f"{generation} {gpu.uuid} {number}"),
                gpu_instance=outer,
                compute_instance=inner,
                caps=(gpus.cap_minor(gpu.minor, outer), gpus.cap_minor(gpu.minor, outer, inner)),
                profile=profile if isinstance(profile, str) else profile[number],
            )
            for number, (outer, inner) in enumerate(instances or ())
        ]
        if nodes:
            self._make_cap_nodes(gpu)
        self.publish()
        return gpu.migs

    # Device nodes.

    make_node = staticmethod(system.make_node)

    def make_nodes(self):
        for path, numbers in control_nodes().items():
            self.make_node(f"/dev/{path}", *numbers)
        self._make_cap_node(gpus.CONFIG_CAP, 0o400)
        self._make_cap_node(gpus.MONITOR_CAP)
        for gpu in self.gpus:
            self.make_node(gpu.node, gpus.NVIDIA_MAJOR, gpu.minor)
            self._make_cap_nodes(gpu)

    def remove_nodes(self):
        system.remove(*Path("/dev").glob("nvidia*"))

    def _make_cap_nodes(self, gpu):
        for minor in {minor for mig in gpu.migs for minor in mig.caps}:
            self._make_cap_node(minor)

    def _make_cap_node(self, minor, mode=0o444):
        path = f"/dev/nvidia-caps/nvidia-cap{minor}"
        self.make_node(path, self.majors["nvidia-caps"], minor, mode)

    # Files.

    def install(self, branch="550", layout="debian", root="/", extras=(), real_nvml=False):
        """Install a driver's userspace under `root`, in place of any that is there."""
        root = Path(root)
        if previous := self.installations.pop(root, None):
            previous.remove()
        installation = userspace.Installation(str(branch), layout, root, extras, real_nvml)
        self.installations[root] = installation
        return installation

    def uninstall(self, root="/"):
        self.installations[Path(root)].remove()
        userspace.update_ld_cache(Path(root), ())

    @property
    def driver(self):
        """The installation on /."""
        return self.installations[Path("/")]

    def make_socket(self, name):
        """Listen, until the reset, as `persistenced`, `fabricmanager` or `mps`."""
        path = SOCKETS[name]
        path.parent.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)
        listener = self.cleanups.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(path))
        listener.listen()
        path.chmod(0o777)
        return path

    def write_config(self, text, path=CONFIG):
        return write(path, text)


def control_nodes():
    """The nodes in /dev that belong to no one GPU, with their numbers."""
    uvm = modules.majors()["nvidia-uvm"]
    return {
        "nvidiactl": (gpus.NVIDIA_MAJOR, gpus.CONTROL_MINOR),
        "nvidia-modeset": (gpus.NVIDIA_MAJOR, gpus.MODESET_MINOR),
        "nvidia-uvm": (uvm, 0),
        "nvidia-uvm-tools": (uvm, 1),
    }


@functools.cache
def _prepare_lab():
    os.umask(0o022)
    # The kernel lets a user namespace mount proc and sysfs only while a copy is wholly visible.
    for kind, flags in ("proc", 0), ("sysfs", system.MS_RDONLY):
        uncovered = STATE / "uncovered" / kind
        if not uncovered.exists():
            uncovered.mkdir(parents=True)
            system.mount(kind, uncovered, kind, flags)


def product_processes():
    """The pids of every process that runs the product, or has NVML loaded, except this one."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            program = os.readlink(f"/proc/{pid}/exe")
            if int(pid) != os.getpid() and (
                program.startswith(f"{BUNDLE}/")
                or os.path.basename(program).startswith(("gpuhook", "nvidia-container"))
                or b"/libnvidia-ml.so" in Path(f"/proc/{pid}/maps").read_bytes()
            ):
                found.append(int(pid))
    return found


def _kill_product_processes():
    def kill_them():
        pids = product_processes()
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return not pids

    wait_for(kill_them, "the product's processes to die")
