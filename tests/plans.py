"""A host as data, and one wish in the words of each way in."""

import json

import pytest

from hook.config import Config, layers
from hook.driver.facts import Devices, Driver, GpuNodes, Share
from hook.driver.gpus.inventory import Gpu, Inventory, Mig
from hook.driver.nodes import Node
from hook.driver.store.manifest import DriverFile, DriverFiles
from hook.image.compat import CudaCompat
from hook.image.layout import Layout
from hook.oci import Spec
from hook.plan import make_plan
from hook.plan.model import Host
from hook.request import builder, cdi, cdi_names, environment, flags
from hook.request.model import CDI, FLAGS, HOOK, SHIM

VERSION, X86_64 = "535.1.2", 0x303
LIB = "/usr/lib/x86_64-linux-gnu"
DEBIAN = Layout(LIB, "/usr/lib/i386-linux-gnu", "/usr/lib/xorg/modules")
WITH_COMPAT = DEBIAN.replace(
    compat=CudaCompat("/usr/local/cuda/compat", "550.3.4", None, [("libcuda.so.1", X86_64)])
)
DENY_ALL, ALLOW_ALL = {"allow": False, "access": "rwm"}, {"allow": True, "access": "rwm"}
ONLY_PRIVILEGED = "accept-nvidia-visible-devices-envvar-when-unprivileged = false"
BY_MOUNT = "accept-nvidia-visible-devices-as-volume-mounts = true"
every_way = pytest.mark.parametrize("way", [HOOK, SHIM, CDI, FLAGS])
by_variable = pytest.mark.parametrize("way", [HOOK, SHIM])


def node(name, major, minor, **traits):
    return Node(f"/dev/{name}", major, minor, source=f"/dev/{name}", **traits)


def library(stem, capability):
    path = f"lib/{stem}.so.{VERSION}"
    return DriverFile(path, f"/store/{path}", "", 1, [capability], (), [f"{stem}.so.1"], X86_64)


def make_driver(gpu=None, gpu_node=None, lost=(), libcuda=True, **inventory):
    """Four GPUs, whose minors are not their indices. GPU 3 has two MIG devices."""
    migs = [Mig(index, f"MIG-{index}", 7 + index, 0) for index in range(2)]
    gpus = [
        Gpu(
            index, index + 4, f"GPU-{index}", f"0000:0{index}:00.0", "A100", "Nvidia", "8.0"
        ).replace(**{"mig_mode": True, "migs": migs} if index == 3 else gpu or {})
        for index in range(4)
    ]
    caps = {
        (gi, 0): [node(f"nvidia-caps/nvidia-cap{gi}{kind}", 237, 10 * gi + kind) for kind in (0, 1)]
        for gi in (7, 8)
    }
    each_gpu = {
        one.bus_id: GpuNodes(
            node(f"nvidia{one.minor}", 195, one.minor, **gpu_node or {}),
            one.index in lost,
            [node(f"dri/card{one.index}", 226, one.index)],
            caps if one.migs else {},
            [node("nvidia-caps/nvidia-cap99", 237, 99, is_spare=True)],
        )
        for one in gpus
    }
    devices = Devices(
        {
            "": [node("nvidiactl", 195, 255)],
            "compute": [node("nvidia-uvm", 510, 0)],
            "display": [node("nvidia-modeset", 195, 254, module="nvidia-modeset")],
        },
        each_gpu,
        {"config": node("nvidia-caps/nvidia-cap1", 237, 1)},
        {5: Node("/dev/nvidia-caps-imex-channels/channel5", 234, 5)},
        {"mofed": [node("infiniband/rdma_cm", 10, 58)]},
        [Share("persistenced", "utility", "/var/run/p/socket", source="/run/p/socket")],
    )
    files = [library("libnvidia-ml", "utility"), *[library("libcuda", "compute")] * libcuda]
    found = DriverFiles(VERSION, "/", "12.2", files, "/store", True, True)
    return Driver(found, Inventory(gpus, **inventory), devices)


DRIVER = make_driver()


def make_spec(
    env=(),
    mounts=(),
    uid=0,
    privileged=False,
    rules=(DENY_ALL,),
    hooks=(),
    annotations=None,
    **linux,
):
    process = {
        "env": [f"{name}={value}" for name, value in dict(env).items()],
        "user": {"uid": uid, "gid": uid},
        "capabilities": {"bounding": ["CAP_SYS_ADMIN"] * privileged},
    }
    document = {
        "process": process,
        "mounts": [{"destination": "/proc", "type": "proc"}, *mounts],
        "annotations": annotations,
        "hooks": {"createRuntime": hooks},
        "linux": {"resources": {"devices": rules}, **linux},
    }
    return Spec(json.dumps(document).encode(), "/bundle", "/bundle/config.json")


def cdi_spec(indices, env=(), **options):
    """As an engine leaves it, having taken these GPUs from our CDI spec."""
    minors = {int(index) + 4: f"GPU-{index}" for index in indices}
    devices = [{"path": f"/dev/nvidia{minor}", "major": 195, "minor": minor} for minor in minors]
    identities = {f"GPUHOOK_CDI_NVIDIA{minor}": uuid for minor, uuid in minors.items()}
    env = {"NVIDIA_VISIBLE_DEVICES": "void", **identities, **dict(env)}
    hooks = [{"args": ["nvidia-cdi-hook", "inject"]}]
    return make_spec(env, hooks=hooks, **{"devices": devices, **options})


def ask(way, gpus="1", capabilities="", require="", imex="", env=(), **options):
    """The same wish, in the words of one way in. Returns what its reader finds, and the spec."""
    if way == FLAGS:
        lists = {"require": require, "imex_channel": imex}
        given = {name: [value] for name, value in lists.items() if value}
        return flags.read(
            {"device": [gpus], "capabilities": capabilities, **given, **options}
        ), None
    said = {"DRIVER_CAPABILITIES": capabilities, "REQUIRE_X": require, "IMEX_CHANNELS": imex}
    env = {**{f"NVIDIA_{name}": value for name, value in said.items() if value}, **dict(env)}
    if way == CDI:
        spec = cdi_spec(gpus.split(","), env, **options)
        return cdi.read(spec, is_rootless=False), spec
    spec = make_spec({"NVIDIA_VISIBLE_DEVICES": gpus, **env}, **options)
    return environment.read(spec, way), spec


def request_of(asked, setting="", specs=()):
    config = Config("c", **layers.merge({"c": setting.encode()}, "c", ""))
    return cdi_names.resolve(builder.build(asked, config), specs)


def plan(way, setting="", driver=DRIVER, host=None, **wish):
    asked, spec = ask(way, **wish)
    return make_plan(request_of(asked, setting), driver, host or Host(), spec)


def names(made):
    return {one.path.rpartition("/")[2] for one in made.nodes}


def gpus_of(made):
    minors = [int(name[6:]) for name in sorted(names(made)) if name[6:].isdigit()]
    assert minors == sorted(gpu.minor for gpu in made.gpus)
    return [minor - 4 for minor in minors]


def warnings(made):
    return " ".join(notice.message for notice in made.notices)


def mount_of(device):
    return {"source": "/dev/null", "destination": f"/var/run/nvidia-container-devices/{device}"}
