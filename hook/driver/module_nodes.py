"""The nodes and sockets that go with the nvidia module."""

from __future__ import annotations

import os
import stat

from hook import files
from hook.driver import kernel
from hook.driver.facts import FEATURE_NODES, Devices, GpuNodes, Share
from hook.driver.nodes import HostNodes, Node
from hook.image.confined import Root
from hook.linux import descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from hook.config import Config
    from hook.driver.facts import Driver, Wanted

_CONTROL_MINOR, _MODESET_MINOR = 255, 254
_IMEX = "nvidia-caps-imex-channels"
_SHARES = (
    # A user namespace could not pass a read-only mount on with other flags, as enroot does.
    *(
        (Share(name, "utility", f"/var/run/nvidia-{name}/socket", writable=True), stat.S_IFSOCK)
        for name in ("persistenced", "fabricmanager")
    ),
    (Share("mps", "compute", "/tmp/nvidia-mps", True, writable=True), stat.S_IFDIR),
    (Share("udev", "gds", "/run/udev", True), stat.S_IFDIR),
    (Share("cufile", "gds", "/etc/cufile.json"), stat.S_IFREG),
)


def devices(config: Config, driver: Driver, wanted: Wanted) -> Devices:
    root, uses, mig_management = driver.files.root, wanted.uses, wanted.mig_management
    host = HostNodes(config, root)
    each_gpu = {
        gpu.bus_id: GpuNodes(
            gpu_node(host, gpu.minor),
            kernel.is_off_the_bus(gpu.bus_id),
            drm_nodes(host, gpu.bus_id) if "graphics" in uses else (),
            dict(_mig_nodes(host, gpu.minor)) if wanted.migs else {},
            possible_mig_nodes(host, f"gpu{gpu.minor}") if mig_management else (),
        )
        for gpu in wanted.gpus
        if gpu.minor is not None and not gpu.fault
    }
    return Devices(
        # A driver container loads its own modules.
        control_nodes(host, may_load=root == "/" and "display" in uses),
        each_gpu,
        {kind: node for kind in mig_management for node in _guard_of(host, f"mig/{kind}")},
        {
            one: host.node(f"/dev/{_IMEX}/channel{one}", _IMEX, one, 0o666)
            for one in wanted.imex_channels
        },
        {
            feature: [node for prefix in prefixes for node in host.nodes_named(prefix)]
            for feature, prefixes in FEATURE_NODES.items()
            if feature in uses
        },
        [
            share.replace(source=source)
            for share, kind in _SHARES
            if share.goes_with in uses and (source := _find(root, share.path, kind))
        ],
    )


def control_nodes(host: HostNodes, may_load: bool = False) -> dict[str, list[Node]]:
    uvm = ("/dev/nvidia-uvm", "/dev/nvidia-uvm-tools") if host.has_driver("nvidia-uvm") else ()
    modeset = host.node("/dev/nvidia-modeset", "nvidia", _MODESET_MINOR)
    if may_load and not kernel.init_state("nvidia_modeset"):
        modeset = modeset.replace(module="nvidia-modeset")
    return {
        "": [host.node("/dev/nvidiactl", "nvidia", _CONTROL_MINOR)],
        "compute": [host.node(path, "nvidia-uvm", minor, 0o666) for minor, path in enumerate(uvm)],
        "display": [modeset],
    }


def gpu_node(host: HostNodes, minor: int) -> Node:
    return host.node(f"/dev/nvidia{minor}", "nvidia", minor)


def possible_mig_nodes(host: HostNodes, *owners: str) -> list[Node]:
    """Every instance has its minor from the start. An owner is "gpuN", "config" or "monitor"."""
    rows = [
        line.split(" ") for line in files.read_text(f"{kernel.PROC}-caps/mig-minors").split("\n")
    ]
    return [
        _cap_node(host, int(row[-1]), 0o444).replace(is_spare=True)
        for row in rows
        if row[0].partition("/")[0] in owners and row[-1].isdecimal()
    ]


def drm_nodes(host: HostNodes, bus_id: str) -> list[Node]:
    names = files.list_directory(f"{kernel.PCI_DEVICES}/{bus_id}/drm")
    paths = [f"/dev/dri/{name}" for name in names if name.startswith(("card", "renderD"))]
    return [node for path in paths for node in host.existing(path)[:1]]


def _mig_nodes(host: HostNodes, minor: int) -> Iterator[tuple[tuple[int, int], list[Node]]]:
    for gi, ci in kernel.mig_instances(minor):
        tree = f"gpu{minor}/mig/gi{gi}"
        nodes = [*_guard_of(host, f"{tree}/access"), *_guard_of(host, f"{tree}/ci{ci}/access")]
        if len(nodes) == 2:  # Or else it has just been destroyed.
            yield (gi, ci), nodes


def _guard_of(host: HostNodes, name: str) -> Iterator[Node]:
    """The node that guards an entry of the driver's `capabilities` tree, if that is there."""
    fields = kernel.parse_fields(files.read_text(f"{kernel.PROC}/capabilities/{name}"))
    minor, mode = fields.get("DeviceFileMinor", ""), fields.get("DeviceFileMode", "")
    if minor.isdecimal() and mode.isdecimal():
        yield _cap_node(host, int(minor), int(mode))


def _cap_node(host: HostNodes, minor: int, mode: int) -> Node:
    return host.node(f"/dev/nvidia-caps/nvidia-cap{minor}", "nvidia-caps", minor, mode)


def _find(driver_root: str, path: str, kind: int) -> str:
    """The real path of a socket, file or directory (`kind` is S_IF*), or ""."""
    # A driver root may have /run and no /var/run.
    for name in dict.fromkeys((path, path.removeprefix("/var"))):
        for root_path in dict.fromkeys((driver_root, "/")):
            try:
                with Root(root_path) as root, root.open(name) as fd:
                    real = descriptors.path_of(fd)
                    # Anyone may make /tmp/nvidia-mps, as a link to anything.
                    if name.startswith("/tmp/") and real != root.host_path("/tmp") + name[4:]:
                        continue
                    if stat.S_IFMT(os.fstat(fd).st_mode) == kind:
                        return real
            except OSError:
                continue
    return ""
