"""The `nvidia` kernel module: simulated with files anywhere, or a real stand-in in the guest."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

from tests.lab import parts, system
from tests.lab.base import STATE, LabError, current_lab, run, sh, stamp, wait_for, write
from tests.lab.gpus import NVIDIA_MAJOR

SYS_MODULE = Path("/sys/module")
PROC_DRIVER = Path("/proc/driver")
DEPENDENTS = ("nvidia_uvm", "nvidia_modeset", "nvidia_drm")
DYNAMIC = (
    "nvidia-uvm",
    "nvidia-nvswitch",
    "nvidia-nvlink",
    "nvidia-caps",
    "nvidia-caps-imex-channels",
)


@functools.cache
def _kernel_devices():
    """The real /proc/devices, kept in a file since the simulation covers it."""
    saved = STATE / "kernel-devices"
    if not saved.exists():
        write(saved, Path("/proc/devices").read_text())
    return saved.read_text()


@functools.cache
def majors():
    """A major for each dynamic name, and for "unrelated", that no real driver serves."""
    taken = {int(number) for number in re.findall(r"^ *(\d+) ", _kernel_devices(), re.MULTILINE)}
    free = (major for major in range(509, 383, -1) if major not in taken)
    return dict(zip((*DYNAMIC, "unrelated"), free, strict=False))


def _is_old(version):
    """Before 545, major 195 is `nvidia-frontend`, and there are no IMEX channels."""
    return int(version.split(".")[0]) < 545


class SimulatedModule:
    """Files mounted over /proc/driver, /proc/devices, /proc/modules and /sys/module."""

    def __init__(self):
        _kernel_devices()
        self.covers = {
            Path("/proc", name): STATE / f"proc-{name}"
            for name in ("devices", "modules")
            if Path("/proc", name).exists()
        }
        self.remove()
        for directory in (PROC_DRIVER, SYS_MODULE):
            system.mount("lab", directory, "tmpfs", options="mode=555")
        for target, cover in self.covers.items():
            system.mount(write(cover, ""), target, flags=system.MS_BIND)
        write(SYS_MODULE / "firmware_class/parameters/path", "\n")
        self.unload()

    def remove(self):
        system.unmount_beneath(PROC_DRIVER, SYS_MODULE, *self.covers)

    def load(self, version, files, dependents, initstate="live"):
        self.publish(files)
        for name in (*dependents, "nvidia"):
            users = [user for user in dependents if _depends_on(user) == name]
            # Renamed into place, so that nobody sees half a module.
            draft = SYS_MODULE / ".loading"
            (draft / "holders").mkdir(parents=True)
            for user in users:
                (draft / "holders" / user).symlink_to(f"../../{user}")
            for file, value in ("version", version), ("refcnt", len(users)):
                (draft / file).write_text(f"{value}\n")
            (draft / "initstate").write_text(f"{initstate if name == 'nvidia' else 'live'}\n")
            if name == "nvidia":
                self._list_devices(version, dependents)
            draft.rename(SYS_MODULE / name)
        self._list_modules()

    def unload(self):
        for name in ("nvidia", *DEPENDENTS):
            if (SYS_MODULE / name).exists():
                shutil.rmtree((SYS_MODULE / name).rename(SYS_MODULE / ".unloading"))
        for directory in PROC_DRIVER.iterdir():
            shutil.rmtree(directory)
        self._list_devices(None, ())
        self._list_modules()

    def set_initstate(self, state):
        write(SYS_MODULE / "nvidia/initstate", f"{state}\n")
        self._list_modules()

    def publish(self, files):
        """Make /proc/driver hold exactly `files`. What is unchanged stays in place."""
        stale = []
        for directory, _, names in os.walk(PROC_DRIVER, topdown=False):
            stale += [Path(directory, name) for name in names]
        for path in stale:
            if str(path.relative_to(PROC_DRIVER)) not in files:
                path.unlink()
                if not any(path.parent.iterdir()):
                    os.removedirs(path.parent)
        for name, text in files.items():
            path = PROC_DRIVER / name
            if not path.is_file() or path.read_text() != text:
                write(path, text, 0o444)

    def _list_devices(self, version, dependents):
        entries = []
        if version:
            names = ["nvidia-frontend"] if _is_old(version) else ["nvidia", "nvidiactl"]
            if "nvidia_modeset" in dependents and not _is_old(version):
                names.insert(1, "nvidia-modeset")
            entries = [(NVIDIA_MAJOR, name) for name in names]
            left_out = {
                "nvidia-uvm": "nvidia_uvm" not in dependents,
                "nvidia-caps-imex-channels": _is_old(version),
            }
            entries += sorted((majors()[name], name) for name in DYNAMIC if not left_out.get(name))
        real = re.sub(r"^ *\d+ nvidia.*\n", "", _kernel_devices(), flags=re.MULTILINE)
        added = "".join(f"{major:3} {name}\n" for major, name in entries)
        self.covers[Path("/proc/devices")].write_text(real.replace("\nBlock", f"{added}\nBlock"))

    def _list_modules(self):
        if not (cover := self.covers.get(Path("/proc/modules"))):
            return
        lines = []
        for module in sorted(SYS_MODULE.glob("nvidia*"), reverse=True):
            users = [f"{user.name}," for user in (module / "holders").iterdir()]
            initstate = (module / "initstate").read_text().strip()
            state = {"coming": "Loading", "going": "Unloading"}.get(initstate, "Live")
            used_by = "".join(users) or "-"
            lines.append(f"{module.name} 16384 {len(users)} {used_by} {state} 0x{0:016} (POE)\n")
        cover.write_text("".join(lines))


def _depends_on(name):
    return "nvidia_modeset" if name == "nvidia_drm" else "nvidia"


class KernelModule:
    """The stand-ins in tests/lab/module, loaded into the guest's kernel."""

    FILES = STATE / "module-procfs"

    def __init__(self):
        if not current_lab().startswith("vm-"):
            raise LabError("only the labs vm-v1 and vm-v2 load kernel modules")
        self.built = parts.path("kernel-module")
        self.pending = []

    def remove(self):
        """Unload, once the processes that held the module have gone."""

        def is_unloaded():
            self._zero("init_ms")
            self._zero("exit_ms")
            if any(process.poll() is None for process in self.pending):
                return False
            for name in self._loaded():
                run("rmmod", name)
            return not self._loaded()

        wait_for(is_unloaded, "the modules to unload")

    def end_delay(self):
        self._zero("init_ms" if initstate() == "coming" else "exit_ms")

    def _zero(self, parameter):
        with contextlib.suppress(OSError):
            (SYS_MODULE / "nvidia/parameters" / parameter).write_text("0")

    def _loaded(self):
        """In the order in which they can be unloaded."""
        return [name for name in (*DEPENDENTS[::-1], "nvidia") if (SYS_MODULE / name).exists()]

    def load(self, version, files, dependents, init_seconds=0, exit_seconds=0):
        """With `init_seconds`, return as soon as the module is `coming`."""
        self._write_files(files)
        options = {
            "nvidia": f"procfs={self.FILES} caps_major={majors()['nvidia-caps']}"
            f" frontend={int(_is_old(version))}"
            f" init_ms={int(init_seconds * 1000)} exit_ms={int(exit_seconds * 1000)}",
            "nvidia_uvm": f"major={majors()['nvidia-uvm']}",
        }
        steps = []
        for name in ("nvidia", *dependents):
            file = write(STATE / f"modules/{name}.ko", stamp(self.built / f"{name}.ko", version))
            steps.append(f"insmod {file} {options.get(name, '')}")
        if init_seconds:
            self._in_background(steps)
            wait_for((PROC_DRIVER / "nvidia/version").exists, "the module to start loading")
        else:
            sh("sh", "-ec", "\n".join(steps))

    def unload(self, wait=True):
        """Without `wait`, return as soon as the module is `going`."""
        steps = [f"rmmod {name}" for name in self._loaded()]
        if wait:
            sh("sh", "-ec", "\n".join(steps))
        else:
            self._in_background(steps)
            wait_for(lambda: initstate() != "live", "the module to start unloading")

    def set_initstate(self, state):
        raise LabError(f"a real module is not set to {state}: give init_seconds or exit_seconds")

    def publish(self, files):
        self._write_files(files)
        (SYS_MODULE / "nvidia/parameters/reread").write_text("1")

    def _write_files(self, files):
        directories = {str(parent) for name in files for parent in Path(name).parents} - {"."}
        entries = [(f"{name}/", "") for name in sorted(directories)] + list(files.items())
        write(self.FILES, "".join(f"driver/{name}\0{text}\0" for name, text in entries))

    def _in_background(self, steps):
        self.pending.append(subprocess.Popen(["sh", "-ec", "\n".join(steps)]))


def initstate():
    """`live`, `coming`, `going`, or None with no module."""
    try:
        return (SYS_MODULE / "nvidia/initstate").read_text().strip()
    except OSError:
        return None
