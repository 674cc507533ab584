"""What the Xids in the kernel's log mean for the administrator."""

import time
from collections import Counter
from collections.abc import Iterator

from hook.config import Config
from hook.doctor.findings import OK, PROBLEM, UNKNOWN, WARNING, Finding
from hook.driver import kernel_log
from hook.driver.kernel_log import INIT_FAILED, MEANINGS, NO_FIRMWARE, RECOVERY_NEEDED, Complaint

_RESET = "`nvidia-smi --gpu-reset -i {gpu}`, or else `reboot`"
_GSP = (
    f"{_RESET}. If it recurs, upgrade the driver, or with the proprietary module put "
    "`options nvidia NVreg_EnableGpuFirmware=0` in /etc/modprobe.d"
)
_POWER = "power the host off and on. If it recurs, check the GPU's power, cooling and seating"
# Where a reset is not the remedy.
_REMEDIES = {
    INIT_FAILED: _POWER,
    NO_FIRMWARE: "`gpuhook refresh`, or reinstall the loaded version's firmware, or `reboot`",
    79: _POWER,
    94: "restart the program that it struck",
    119: _GSP,
    120: _GSP,
    143: _POWER,
}
_MILD = (63, 94)


def check(_: Config) -> Iterator[Finding]:
    try:
        complaints = _in_force(kernel_log.read())
    except FileNotFoundError:
        yield Finding("kernel-log", UNKNOWN, "there is no /dev/kmsg", "run this on the host")
        return
    for xid, meaning in MEANINGS.items():
        if same := [one for one in complaints if one.xid == xid]:
            gpus = sorted({one.bus_id for one in same})
            minutes = max(time.monotonic() - same[-1].seconds, 0) // 60
            needs = ", ".join(sorted({one.recovery for one in same} - {""}))
            what = f"Xid {xid} ({needs or meaning})" if xid > 0 else meaning
            message = f"{what} on {', '.join(gpus)}: {len(same)}, the last {minutes:.0f} min ago"
            remedy = "`reboot`" if "Reboot" in needs else _REMEDIES.get(xid, _RESET)
            status = WARNING if xid in _MILD else PROBLEM
            yield Finding("kernel-log", status, message, remedy.format(gpu=",".join(gpus)))
    if others := Counter(one.xid for one in complaints if one.xid not in MEANINGS):
        counts = ", ".join(f"{count} of Xid {xid}" for xid, count in others.most_common(8))
        message = f"{counts}; 13, 31, 43 and 45 are mostly a program's own fault"
        yield Finding("kernel-log", WARNING, message, "dmesg | grep Xid")
    if not complaints:
        yield Finding("kernel-log", OK, "no Xid since the module was loaded")


def _in_force(complaints: list[Complaint]) -> list[Complaint]:
    """Each Xid 154 takes the place of the one before, and may say that nothing more is needed."""
    needs = {one.bus_id: one for one in complaints if one.xid == RECOVERY_NEEDED}
    others = [one for one in complaints if one.xid != RECOVERY_NEEDED]
    return [*others, *(one for one in needs.values() if one.recovery != "None")]
