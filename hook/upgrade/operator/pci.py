"""The machine's PCI devices, whichever driver has them."""

from pathlib import Path

from hook import files
from hook.driver import kernel

NVIDIA, MELLANOX = "0x10de", "0x15b3"


def made_by(vendor: str) -> list[Path]:
    devices = (Path(kernel.PCI_DEVICES, name) for name in files.list_directory(kernel.PCI_DEVICES))
    return [device for device in devices if attribute(device, "vendor") == vendor]


def attribute(device: Path, name: str) -> str:
    return files.read_text(str(device / name)).strip()


def driver_of(device: Path) -> str:
    link = device / "driver"
    return link.readlink().name if link.is_symlink() else ""
