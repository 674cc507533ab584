"""Checks of the driver: its state, its nodes, its rival, and NVML."""

import time
from collections.abc import Iterator, Sequence

from hook import files, paths
from hook.config import Config
from hook.doctor.findings import OK, PROBLEM, UNKNOWN, WARNING, Finding
from hook.driver import kernel, module_nodes, nodes, platforms, status
from hook.driver.gpus import cache, inventory, procfs, survey
from hook.driver.gpus.inventory import Gpu

HANG_REMEDY = "`nvidia-smi --gpu-reset` once the GPUs are idle, or else `reboot`"
_PERSISTENCE_REMEDY = "systemctl enable --now nvidia-persistenced && nvidia-smi -pm 1"
_SLOW_SECONDS = 2.0
# `survey.ask` turns to procfs when NVML is late.
_NVML_SHARE, _PROCFS_SHARE = 0.8, 0.15


def check_state(config: Config) -> Iterator[Finding]:
    seen = status.observe(config, read_only=True)
    found = status.of(seen, config)
    if not found.is_usable():
        yield Finding("driver", PROBLEM, f"{seen.name}: {seen.cause}", seen.remedy)
    elif found.retained and found.installed:
        versions = ", ".join(sorted({one for them in found.installed.values() for one in them}))
        message = f"{found.module} runs on retained libraries, since {versions} is installed"
        yield Finding("driver", WARNING, message, "`gpuhook driver reload`, when it suits")
    else:
        cuda = f", with CUDA {found.cuda}" if found.cuda else ""
        message = f"{found.module} is loaded{cuda}, and is managed by the {found.manager}"
        yield Finding("driver", OK, message)
    for fault in status.faults_of(None):
        yield Finding("gpus", PROBLEM, fault, "power the host off and on")


def check_nouveau(_: Config) -> Iterator[Finding]:
    rivals = [name for name in ("nouveau", "nova_core") if kernel.init_state(name)]
    for name in rivals:
        bound = [one for one in files.list_directory(f"/sys/bus/pci/drivers/{name}") if ":" in one]
        yield Finding(
            "nouveau",
            PROBLEM if bound or not kernel.init_state() else WARNING,
            f"{name} is loaded" + (f", and has taken {', '.join(bound)}" if bound else ""),
            f"`echo blacklist {name} >/etc/modprobe.d/no-{name}.conf`, then "
            "`update-initramfs -u` or `dracut -f`, and `reboot`",
        )
    if not rivals:
        yield Finding("nouveau", OK, "it is not loaded")


def check_nodes(config: Config) -> Iterator[Finding]:
    if not (driver_files := status.observe(config, read_only=True).files):
        return
    host = nodes.HostNodes(config, driver_files.root)
    known = cache.read(migs=False)
    minors = [gpu.minor for gpu in (known.gpus if known else procfs.gpus(2, 2))]
    control = module_nodes.control_nodes(host)
    if not control["compute"]:
        yield Finding("nodes", WARNING, "nvidia-uvm is not loaded yet", "modprobe nvidia-uvm")
    each_gpu = [module_nodes.gpu_node(host, minor) for minor in minors if minor is not None]
    expected = [*control[""], *each_gpu, *control["compute"]]
    if missing := [node for node in expected if not node.source]:
        names = " ".join(node.path for node in missing)
        making = [f"mknod -m {it.mode:o} {it.path} c {it.major} {it.minor}" for it in missing]
        is_mended = config.load_kmods and host.param("ModifyDeviceFiles", 1)
        message = f"missing, or with the wrong numbers: {names}"
        message += "; a GPU start by root makes them" if is_mended else ""
        remedy = "; ".join([f"rm -f {names}", *making])
        yield Finding("nodes", WARNING if is_mended else PROBLEM, message, remedy)
    else:
        yield Finding("nodes", OK, f"all {len(expected)} are there")


def check_nvml(config: Config, seconds: float) -> Iterator[Finding]:
    """A new answer goes on file, so that starts too learn of a GPU that was lost."""
    end = time.monotonic() + seconds
    found = None
    if driver_files := platforms.observe(config).files:
        deadline = (end - time.monotonic()) * _NVML_SHARE
        found = survey.ask(config, driver_files, deadline, seconds * _PROCFS_SHARE)
    if found is None:
        yield Finding("nvml", UNKNOWN, "it is not asked until the driver is ready")
        return
    if found.source != inventory.NVML:
        message = f"it failed ({found.reason}); containers start from procfs"
        slow = f"if it is only slow, {_PERSISTENCE_REMEDY}; otherwise "
        yield Finding("nvml", PROBLEM, message, slow * ("no answer" in found.reason) + HANG_REMEDY)
    else:
        if paths.writable(paths.run_dir()):
            survey.keep(found, config)
        is_slow = found.seconds >= _SLOW_SECONDS
        remedy = _PERSISTENCE_REMEDY if _not_persistent(found.gpus) else "see `dmesg` for Xids"
        message = f"it answered in {found.seconds:.2f} s"
        yield Finding("nvml", WARNING, message, remedy) if is_slow else Finding("nvml", OK, message)
        yield _persistence(found.gpus)
    yield from _gpus(found.gpus, found.source == inventory.NVML)


def _not_persistent(gpus: Sequence[Gpu]) -> list[str]:
    return [str(gpu.index) for gpu in gpus if gpu.persistence is False]


def _persistence(gpus: Sequence[Gpu]) -> Finding:
    if off := _not_persistent(gpus):
        message = f"persistence mode is off on GPU {', '.join(off)}, which makes NVML slow"
        return Finding("persistence", WARNING, message, _PERSISTENCE_REMEDY)
    return Finding("persistence", OK, "no GPU has it off")


def _gpus(gpus: Sequence[Gpu], from_nvml: bool) -> Iterator[Finding]:
    for gpu in gpus:
        if gpu.fault and from_nvml:
            remedy = f"`nvidia-smi --gpu-reset -i {gpu.bus_id or gpu.index}`, or else `reboot`"
            yield Finding("gpus", PROBLEM, f"{gpu.label()} {gpu.fault}", remedy)
    if not gpus:
        yield Finding("gpus", PROBLEM, "the driver has found no GPU", "lspci -k -d 10de:")
    elif not from_nvml:
        yield Finding("gpus", UNKNOWN, f"procfs lists {len(gpus)}, but cannot tell their health")
    elif not any(gpu.fault or kernel.is_off_the_bus(gpu.bus_id) for gpu in gpus):
        yield Finding("gpus", OK, f"{len(gpus)} found, with no fault")
