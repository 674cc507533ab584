"""What the driver has complained of in the kernel's log since it was loaded."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterator

from hook import files
from hook.config import Config
from hook.doctor.findings import OK, PROBLEM, UNKNOWN, WARNING, Finding
from hook.record import Record

_RECORD = re.compile(r"^\d+,\d+,(\d{1,19}),[^;\n]*;(NVRM: .*)$", re.MULTILINE | re.ASCII)
_XID = re.compile(r"NVRM: Xid \((?:PCI:)?([0-9a-fA-F:]+)(?:\.\d)?[^)]*\): (\d{1,4})\b", re.ASCII)
_INIT_FAILED = re.compile(r"NVRM: GPU ([0-9a-fA-F:]+)\.\d: RmInitAdapter failed")
_LOADED = "NVRM: loading NVIDIA"
_SIZE_LIMIT = 64 * files.MIB

_RESET = "`nvidia-smi --gpu-reset -i {gpu}`, or else `reboot`"
_GSP = (
    f"{_RESET}. If it recurs, upgrade the driver, or with the proprietary module put "
    "`options nvidia NVreg_EnableGpuFirmware=0` in /etc/modprobe.d"
)
_POWER = "power the host off and on. If it recurs, check the GPU's power, cooling and seating"
# By Xid. None stands for a failed initialisation, which has no number.
_FAULTS: dict[int | None, tuple[str, str, str]] = {
    None: (PROBLEM, "RmInitAdapter failed", _POWER),
    48: (PROBLEM, "a double-bit ECC error", _RESET),
    63: (WARNING, "memory is waiting to be remapped", _RESET),
    64: (PROBLEM, "memory could not be remapped", _RESET),
    74: (PROBLEM, "an NVLink error", _RESET),
    79: (PROBLEM, "the GPU has fallen off the bus", _POWER),
    94: (WARNING, "a contained ECC error", "restart the program that it struck"),
    95: (PROBLEM, "an uncontained ECC error", _RESET),
    119: (PROBLEM, "a GSP RPC timeout", _GSP),
    120: (PROBLEM, "a GSP error", _GSP),
}


class Complaint(Record):
    xid: int | None
    bus_id: str
    # Since boot.
    seconds: float


def parse(text: str) -> list[Complaint]:
    """From the records of /dev/kmsg."""
    found: list[Complaint] = []
    for microseconds, message in _RECORD.findall(text):
        seconds = int(microseconds) / 1e6
        if message.startswith(_LOADED):
            found.clear()
        elif match := _XID.match(message):
            found.append(Complaint(int(match[2]), f"{match[1].lower()}.0", seconds))
        elif match := _INIT_FAILED.match(message):
            found.append(Complaint(None, f"{match[1].lower()}.0", seconds))
    return found


def check(_: Config) -> Iterator[Finding]:
    try:
        complaints = parse(_read())
    except FileNotFoundError:
        yield Finding("kernel-log", UNKNOWN, "there is no /dev/kmsg", "run this on the host")
        return
    for xid, (status, meaning, remedy) in _FAULTS.items():
        if same := [one for one in complaints if one.xid == xid]:
            gpus = sorted({one.bus_id for one in same})
            minutes = max(time.monotonic() - same[-1].seconds, 0) // 60
            what = f"Xid {xid} ({meaning})" if xid else meaning
            message = f"{what} on {', '.join(gpus)}: {len(same)}, the last {minutes:.0f} min ago"
            yield Finding("kernel-log", status, message, remedy.format(gpu=",".join(gpus)))
    if others := Counter(one.xid for one in complaints if one.xid not in _FAULTS):
        counts = ", ".join(f"{count} of Xid {xid}" for xid, count in others.most_common(8))
        message = f"{counts}; 13, 31, 43 and 45 are mostly a program's own fault"
        yield Finding("kernel-log", WARNING, message, "dmesg | grep Xid")
    if not complaints:
        yield Finding("kernel-log", OK, "no Xid since the module was loaded")


def _read() -> str:
    data = bytearray()
    with files.Descriptor(os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)) as fd:
        while len(data) < _SIZE_LIMIT:
            try:
                if not (record := os.read(fd, 1 << 16)):
                    break
            except BrokenPipeError:
                continue  # The ring has overtaken us, and goes on from its oldest record.
            except BlockingIOError:
                break
            data += record
    return data.decode(errors="replace")
