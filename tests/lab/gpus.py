"""The simulated GPUs, and the text that the kernel module would show for them."""

import functools
import uuid
from dataclasses import dataclass, field

MAX_GPUS = 80
NVIDIA_MAJOR, MODESET_MINOR, CONTROL_MINOR = 195, 254, 255
CONFIG_CAP, MONITOR_CAP = 1, 2
# mig-minors has room for this many GPUs, GPU instances on each, and compute instances in each.
MIG_GPUS, GPU_INSTANCES, COMPUTE_INSTANCES = 32, 15, 8
BRAND_NVIDIA = 14


def make_uuid(prefix, seed):
    return f"{prefix}-{uuid.uuid5(uuid.NAMESPACE_OID, seed)}"


def cap_minor(gpu_minor, gpu_instance, compute_instance=-1):
    """The minor of a GPU instance's capability, or of a compute instance's within it."""
    slot = gpu_minor * GPU_INSTANCES + gpu_instance
    return MONITOR_CAP + 2 + slot * (COMPUTE_INSTANCES + 1) + compute_instance


@dataclass
class Mig:
    index: int
    uuid: str
    gpu_instance: int
    compute_instance: int
    # The minors in /dev/nvidia-caps of the GPU instance and of the compute instance.
    caps: tuple
    profile: str = "1g.10gb"


@dataclass
class Gpu:
    index: int
    minor: int
    uuid: str
    bus_id: str
    name: str = "NVIDIA A100-SXM4-80GB"
    brand: int = BRAND_NVIDIA
    capability: tuple = (8, 0)
    persistent: bool = True
    lost: bool = False
    mig_capable: bool = True
    mig_enabled: bool = False
    migs: list = field(default_factory=list)
    # If false, procfs shows question marks, as it does before the GPU is first initialised.
    uuid_in_procfs: bool = True
    # How many links lead to each peer, by its PCI address or "switch".
    nvlinks: dict = field(default_factory=dict)
    # What NVML says that it needs: 1 is a reset, and 2 a reboot.
    recovery_action: int = 0
    ecc_errors: int = 0

    @property
    def node(self):
        return f"/dev/nvidia{self.minor}"


def make_gpus(count, **traits):
    if not 0 <= count <= MAX_GPUS:
        raise ValueError(f"a host has 0 to {MAX_GPUS} GPUs, not {count}")
    return [
        Gpu(
            index=index,
            minor=(index + 3) % max(count, 8),
            uuid=make_uuid("GPU", f"gpu {index}"),
            bus_id=f"0000:{7 + 3 * index:02x}:00.0",
            **traits,
        )
        for index in range(count)
    ]


PARAMS = """\
ResmanDebugLevel: 4294967295
RmLogonRC: 1
ModifyDeviceFiles: 1
DeviceFileUID: 0
DeviceFileGID: 0
DeviceFileMode: 438
InitializeSystemMemoryAllocations: 1
UsePageAttributeTable: 4294967295
EnableMSI: 1
PreserveVideoMemoryAllocations: 0
DynamicPowerManagement: 3
EnableGpuFirmware: 18
EnableGpuFirmwareLogs: 2
RegistryDwords: ""
GpuBlacklist: ""
TemporaryFilePath: ""
ExcludedGpus: ""
"""


def proc_files(gpus, version):
    """Each file under /proc/driver, by its relative path."""
    files = {
        "nvidia/version": (
            f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}"
            "  Tue Apr  8 12:41:17 UTC 2025\n"
            "GCC version:  gcc version 12.2.0 (Debian 12.2.0-14) \n"
        ),
        "nvidia/params": PARAMS,
        "nvidia/registry": 'Binary: ""\n',
        "nvidia/capabilities/mig/config": _capability(CONFIG_CAP, 0o400),
        "nvidia/capabilities/mig/monitor": _capability(MONITOR_CAP),
        "nvidia-caps/mig-minors": _mig_minors(),
    }
    for gpu in gpus:
        files[f"nvidia/gpus/{gpu.bus_id}/information"] = _information(gpu, version)
        files[f"nvidia/gpus/{gpu.bus_id}/registry"] = 'Binary: ""\n'
        for mig in gpu.migs:
            instance = f"nvidia/capabilities/gpu{gpu.minor}/mig/gi{mig.gpu_instance}"
            files[f"{instance}/access"] = _capability(mig.caps[0])
            files[f"{instance}/ci{mig.compute_instance}/access"] = _capability(mig.caps[1])
    return files


def _information(gpu, version):
    shown_uuid = gpu.uuid if gpu.uuid_in_procfs else "GPU-????????-????-????-????-????????????"
    return (
        f"Model: \t\t {gpu.name}\n"
        f"IRQ:   \t\t {100 + gpu.index}\n"
        f"GPU UUID: \t {shown_uuid}\n"
        "Video BIOS: \t 92.00.45.00.05\n"
        "Bus Type: \t PCIe\n"
        "DMA Size: \t 47 bits\n"
        "DMA Mask: \t 0x7fffffffffff\n"
        f"Bus Location: \t {gpu.bus_id}\n"
        f"Device Minor: \t {gpu.minor}\n"
        f"GPU Firmware: \t {version}\n"
        "GPU Excluded:\t No\n"
    )


def _capability(minor, mode=0o444):
    return f"DeviceFileMinor: {minor}\nDeviceFileMode: {mode}\nDeviceFileModify: 1\n"


@functools.cache
def _mig_minors():
    names = ["config", "monitor"]
    accesses = ["access", *(f"ci{number}/access" for number in range(COMPUTE_INSTANCES))]
    for gpu in range(MIG_GPUS):
        for instance in range(GPU_INSTANCES):
            names += [f"gpu{gpu}/gi{instance}/{access}" for access in accesses]
    return "".join([f"{name} {minor}\n" for minor, name in enumerate(names, CONFIG_CAP)])
