"""What a running container was granted, from sources that it cannot write."""

import os
import stat

import cgroups
from hook import files, oci, start
from hook.apply import access, grant, spec_record
from hook.apply.grant import Grant
from hook.config import Config
from hook.config.settings import CAPABILITIES
from hook.containers.discovery import Container
from hook.containers.facts import driver_of, is_gpu
from hook.driver import ready_driver
from hook.driver.gpus.inventory import Need
from hook.driver.nodes import Node
from hook.driver.store import manifest
from hook.errors import ContainerError
from hook.image.confined import Root
from hook.oci import Spec
from hook.request import builder, environment, flags
from hook.request.cdi import GPU_NODES
from hook.request.devices import is_mig
from hook.request.model import HOOK, Asked, Untouched

_LOWEST_DYNAMIC_MAJOR = 234


def granted(container: Container, config: Config, read_only: bool) -> Grant | None:
    """None for a container with no GPU. Raises GpuhookError when there is no telling."""
    given = recorded(container, config)
    if not given and container.spec:
        nodes = _from_hook(container, container.spec, config, read_only)
        given = Grant(nodes) if nodes else None
    known = given or Grant()
    taken, revoked = {node.path for node in known.nodes}, grant.numbers(known.revoked)
    listed = [
        node
        for node in _from_device_list(container)
        if node.path not in taken and (node.major, node.minor) not in revoked
    ]
    return known.replace(nodes=[*known.nodes, *listed]) if listed else given


def recorded(container: Container, config: Config) -> Grant | None:
    """The cgroup's record, or until there is one, the shim's."""
    record = container.spec.document.get(oci.SHIM_FIELD) if container.spec else None
    is_its_own = isinstance(record, dict) and record.get("id") == container.id
    by_shim = grant.decode(record) if is_its_own and not config.no_cgroups else None
    return grant.read(container.cgroup.path) or by_shim


def _from_device_list(container: Container) -> list[Node]:
    """CDI, NVIDIA's runtime and the device plugin put the nodes and their rules in the spec."""
    if oci.allows_everything(container.rules):
        return []  # It lists every device of the host, and has asked for none.
    nodes = [
        Node(path, device.get("major", 0), device.get("minor", 0), source=path)
        for device in container.devices
        if device.get("type") == "c"
        and (path := str(device.get("path"))).startswith((*GPU_NODES, "/dev/dri/"))
        and _can_be_nvidias(path, device.get("major", 0))
    ]
    if not any(node.path.startswith(GPU_NODES) for node in nodes):
        return []
    policy = [access.parse_rule(rule) for rule in container.rules]
    allowed = {*cgroups.permitted(policy, [*map(access.rule_for, nodes)])}
    return [node for node in nodes if access.rule_for(node) in allowed]


def _from_hook(container: Container, spec: Spec, config: Config, read_only: bool) -> list[Node]:
    """NVIDIA's hook keeps no record, but it mounts the host's nodes, which a container cannot.

    The grant is what is mounted so, as far as the spec asks for it.
    """
    asked = _asked_of_hook(spec)
    mounted = _mounted_nodes(container, spec) if asked and not config.no_cgroups else {}
    if not asked or not mounted:
        return []
    try:
        request = builder.build(
            asked.replace(requirements=None, on_unavailable="fail"), config.replace(mode="legacy")
        )
    except Untouched:
        return []
    passive = config.replace(wait_seconds=0, load_kmods=False)
    need = Need(request.devices, any(map(is_mig, request.devices)), may_wake=False)
    inventory = ready_driver(passive, (), need, read_only).inventory
    named = inventory.look_up(request.devices)
    # No plan has a faulty GPU, and the container still does.
    meant = inventory.gpus if "all" in request.devices else [gpu for gpu, _ in named.values()]
    sound = [name for name in request.devices if name not in named or not named[name][0].fault]
    request = request.replace(devices=sound, needed=())
    plan = start.decide(request, start.Container(), passive, read_only, may_wake=False)
    asked_for = {*(node.path for node in plan.nodes), *(f"/dev/nvidia{gpu.minor}" for gpu in meant)}
    asked_for |= {path for path in mounted if "compute" in request.capabilities and "-uvm" in path}
    hosts = {os.stat(root).st_dev for root in _dev_directories(config) if os.path.isdir(root)}
    # By the numbers that they were mounted with, which may no longer be the driver's.
    nodes = [
        Node(path, os.major(status.st_rdev), os.minor(status.st_rdev), source=path)
        for path, status in sorted(mounted.items())
        if status.st_dev in hosts and _can_be_nvidias(path, os.major(status.st_rdev))
    ]
    for node in (
        one for one in nodes if is_gpu(one) and f"/dev/nvidia{one.minor}" not in asked_for
    ):
        raise ContainerError(f"its {node.path} is no longer a GPU that it asked for", "restart it")
    return [node for node in nodes if node.path in asked_for]


def _can_be_nvidias(path: str, major: int) -> bool:
    """A user may give /dev/null in the place of a node that a program insists on."""
    return major >= _LOWEST_DYNAMIC_MAJOR or not driver_of(Node(path, major, 0))


def _dev_directories(config: Config) -> list[str]:
    return [f"{root}/dev" for root in ("", config.dev_root, *manifest.roots(config))]


def _mounted_nodes(container: Container, spec: Spec) -> dict[str, os.stat_result]:
    table = files.read_text(f"/proc/{container.pid}/mountinfo")
    points = {line.split(" ")[4] for line in table.split("\n") if " /dev/nvidia" in line}
    points -= {destination for _, destination in spec.mounts()}
    with Root(f"/proc/{container.pid}/root") as root:
        found = {point: root.status(point) for point in points}
    return {
        path: status for path, status in found.items() if status and stat.S_ISCHR(status.st_mode)
    }


def _asked_of_hook(spec: Spec) -> Asked | None:
    for hook in (*spec.items("hooks.prestart", dict), *spec.items("hooks.createRuntime", dict)):
        if spec_record.is_gpu_hook(hook):
            return environment.read(spec, HOOK)
        # `ctr run --gpus` and nerdctl call the CLI through containerd.
        args = [str(word) for word in hook.get("args") or ()]
        calls_cli = any(os.path.basename(word) == "nvidia-container-cli" for word in args)
        if calls_cli and "configure" in args and "--no-cgroups" not in args:
            lists = [word.partition("=")[2] for word in args if word.startswith("--device=")]
            return flags.read(
                {"device": lists, **{name: f"--{name}" in args for name in CAPABILITIES}}
            )
    return None
