"""What the driver has complained of in the kernel's log since it was loaded."""

import os
import re

from hook import files
from hook.record import Record

_RECORD = re.compile(r"^\d+,\d+,(\d{1,19}),[^;\n]*;(NVRM: .*)$", re.MULTILINE | re.ASCII)
_XID = re.compile(r"NVRM: Xid \((?:PCI:)?([0-9a-fA-F:]+)(?:\.\d)?[^)]*\): (\d{1,4})\b", re.ASCII)
_INIT_FAILED = re.compile(r"NVRM: GPU ([0-9a-fA-F:]+)\.\d: RmInitAdapter failed(! \(0x61:)?")
_RECOVERY = re.compile(r" to 0x[0-9a-f]+ \(([\w -]{1,40})\)", re.ASCII)
_LOADED = "NVRM: loading NVIDIA"
_SIZE_LIMIT = 64 * files.MIB

# In place of an Xid's number: a GPU failed to initialise, or did so for want of its firmware.
INIT_FAILED, NO_FIRMWARE = -1, -2
FELL_OFF_THE_BUS, RECOVERY_NEEDED = 79, 154
PROGRAM_FAULTS = (13, 31, 43, 45)
# After one of these the GPU does not work until it is reset.
FATAL = (79, 95, 119, 120, 140, 143)
MEANINGS = {
    INIT_FAILED: "RmInitAdapter failed",
    NO_FIRMWARE: "RmInitAdapter failed, since the kernel found no GSP firmware",
    48: "a double-bit ECC error",
    63: "memory is waiting to be remapped",
    64: "memory could not be remapped",
    74: "an NVLink error",
    79: "the GPU has fallen off the bus",
    94: "a contained ECC error",
    95: "an uncontained ECC error",
    119: "a GSP RPC timeout",
    120: "a GSP error",
    140: "an ECC error that was not recovered",
    143: "the GPU failed to initialise",
    **dict.fromkeys(range(144, 151), "an NVLink error"),
    154: "the GPU needs recovery",
}


class Complaint(Record):
    xid: int
    bus_id: str
    # On the log's own clock, which starts at boot.
    seconds: float
    # What Xid 154 asks for, such as "Node Reboot Required" or "None".
    recovery: str = ""

    def is_fatal(self) -> bool:
        return self.xid in FATAL or self.recovery.endswith(("Reset Required", "Reboot Required"))


def parse(text: str) -> list[Complaint]:
    """From the records of /dev/kmsg."""
    found: list[Complaint] = []
    for microseconds, message in _RECORD.findall(text):
        seconds = int(microseconds) / 1e6
        if message.startswith(_LOADED):
            found.clear()
        elif match := _XID.match(message):
            recovery = _RECOVERY.findall(message) if int(match[2]) == RECOVERY_NEEDED else []
            found.append(Complaint(int(match[2]), f"{match[1].lower()}.0", seconds, *recovery[:1]))
        elif match := _INIT_FAILED.match(message):
            kind = NO_FIRMWARE if match[2] else INIT_FAILED
            found.append(Complaint(kind, f"{match[1].lower()}.0", seconds))
    return found


def read() -> list[Complaint]:
    return parse(read_text())


def read_text() -> str:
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


def since(seconds: float) -> list[Complaint]:
    """Those that are later, and no program's own fault. None where the log cannot be read."""
    try:
        return [one for one in read() if one.seconds > seconds and one.xid not in PROGRAM_FAULTS]
    except OSError:
        return []
