"""Taking the GPUs from nouveau and vfio-pci, since nvidia cannot bind a GPU that has a driver."""

import time
from pathlib import Path

from hook import files, log
from hook.driver import kernel
from hook.errors import UnavailableError, describe
from hook.upgrade import unloading
from hook.upgrade.operator import pci

NOUVEAU = "nouveau"
RELEASE_SECONDS = 10.0
# VGA and 3D controllers. An NVSwitch is neither.
_GPU_CLASSES = ("0x0300", "0x0302")
_CONSUMER = "consumer:pci:"


def remove() -> None:
    # A console holds nouveau until its GPU is unbound.
    has_console = not _unload_nouveau()
    for gpu in pci.made_by(pci.NVIDIA):
        if pci.attribute(gpu, "class").startswith(_GPU_CLASSES) and pci.driver_of(gpu) != "nvidia":
            _unbind(gpu)
            for function in _companions(gpu):
                if "vfio" in pci.driver_of(function):
                    _unbind(function)
    end = time.monotonic() + RELEASE_SECONDS
    while has_console and not _unload_nouveau():
        if time.monotonic() >= end:
            raise UnavailableError(
                "nouveau is in use, and NVIDIA's driver cannot load beside it",
                "stop the display server, or boot with modprobe.blacklist=nouveau",
            )
        time.sleep(unloading.POLL_SECONDS)


def _unload_nouveau() -> bool:
    if not kernel.init_state(NOUVEAU):
        return True
    if is_gone := unloading.remove_module(NOUVEAU):
        log.report(f"unloaded {NOUVEAU}")
    return is_gone


def _companions(gpu: Path) -> list[Path]:
    """A graphics card's audio function, which is passed to a virtual machine along with it."""
    links = (name for name in files.list_directory(str(gpu)) if name.startswith(_CONSUMER))
    return [gpu.with_name(link.removeprefix(_CONSUMER)) for link in links]


def _unbind(device: Path) -> None:
    try:
        # An override keeps nvidia away even from a device that nothing has bound.
        if pci.attribute(device, "driver_override") not in ("", "(null)", "nvidia"):
            (device / "driver_override").write_text("\n")
        if driver := pci.driver_of(device):
            # Said first, since the write blocks while a virtual machine has the device.
            log.report(f"unbinding {device.name} from {driver}")
            (device / "driver/unbind").write_text(device.name)
    except OSError as error:
        # The other GPUs can still serve.
        log.warning("unbind", f"cannot unbind {device.name} ({describe(error)})")
