"""NVIDIA's own systemd services, which hold the driver and must come back after it."""

from collections.abc import Sequence

from hook import log
from hook.engines import daemons

# In the order in which they start.
_NAMES = (
    *("nvidia-persistenced", "nvidia-fabricmanager", "nvidia-imex", "nvidia-gridd"),
    *("nvidia-topologyd", "nvidia-powerd", "nvidia-vgpud", "nvidia-vgpu-mgr"),
    *("nvidia-dcgm", "dcgm", "nvidia-dcgm-exporter", "dcgm-exporter"),
)
UNITS = tuple(f"{name}.service" for name in _NAMES)


def running() -> list[str]:
    if not daemons.has_systemd():
        return []
    states = daemons.run("systemctl", "is-active", *UNITS).stdout.split()
    return [unit for unit, state in zip(UNITS, states, strict=False) if state.startswith("activ")]


def stop(units: Sequence[str]) -> None:
    for unit in reversed(units):
        # Or whatever requires it would stop too, such as the kubelet, and stay so.
        is_stopped = _systemctl("stop", "--job-mode=ignore-dependencies", unit)
        log.report(f"{'stopped' if is_stopped else 'could not stop'} {unit}")


def start(units: Sequence[str]) -> list[str]:
    """Returns those that did not start."""
    failed = [unit for unit in units if not _systemctl("start", unit)]
    for unit in (unit for unit in units if unit not in failed):
        log.report(f"started {unit}")
    return failed


def _systemctl(*words: str) -> bool:
    return not daemons.run("systemctl", *words, seconds=daemons.RESTART_SECONDS).returncode
