"""From plans to a CDI spec: one plan with no GPU, and one for each device."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from hook import cdi, programs, start
from hook.config import PATH_VARIABLE, Config
from hook.config.cdi_specs import PUBLISHED_VARIABLE, WITHOUT_VARIABLE
from hook.driver import nodes
from hook.driver.facts import Driver
from hook.driver.gpus.inventory import Gpu, UnsettledError
from hook.driver.nodes import Node
from hook.errors import DeviceError, InputError, UnavailableError, quote
from hook.plan import make_plan
from hook.plan.model import Host, Plan
from hook.plan.selection import select
from hook.request import builder, devices, flags
from hook.request.cdi import identity_variable
from hook.request.environment import FEATURES, INJECT_VERB
from hook.request.model import Request

STRATEGIES = ("index", "type-index", "uuid")
# The other modes, each with the class of its spec.
EXTRA_CLASSES = {**{feature: feature for feature in FEATURES}, "imex": "imex-channel"}
_KIND = re.compile(r"[A-Za-z]([\w.-]*[A-Za-z0-9])?/[A-Za-z]([\w.-]*[A-Za-z0-9])?", re.ASCII)
Spec = dict[str, Any]


@dataclass(frozen=True)
class Choices:
    kind: str = cdi.KIND
    strategies: Sequence[str] = ("index", "uuid")
    device_ids: Sequence[str] = ("all",)
    with_all: bool = True
    # nvidia-cdi-hook, where the spec is for a host that has it elsewhere.
    hook_path: str = ""
    # A config.toml that the hook would not find by itself.
    config_path: str = ""
    # Whether it is the spec that `gpuhook refresh` keeps.
    is_published: bool = False
    # As in a request.
    without: Sequence[str] = ()


@dataclass(frozen=True)
class _Device:
    identity: str
    names: dict[str, str]  # By strategy.


def generate(driver: Driver, config: Config, choices: Choices) -> tuple[Spec, list[str]]:
    """The spec, and warnings. Nodes that the host lacks are made, since engines look at them."""
    _check_kind(choices.kind)
    if doubt := driver.inventory.doubt():
        raise UnsettledError(
            f"no true CDI spec can be written yet: {doubt}, and NVML failed "
            f"({driver.inventory.reason})",
            "try again, and see `gpuhook doctor`",
        )
    request = _request(config, choices.device_ids, "all")
    # Every node, since a GPU in MIG mode stands for its instances.
    driver = start.with_devices(driver, request.replace(devices=["all"]), config)

    def plan(*names: str) -> Plan:
        made = make_plan(request.replace(devices=names), driver, Host())
        return made.replace(nodes=nodes.create_missing(made.nodes, config))

    common = plan()
    shared = {node.path for node in common.nodes}
    chosen = select(request, driver)
    warnings = [*(notice.message for notice in common.notices), *chosen.warnings]
    if "compute" in request.capabilities and driver.devices.control.get("compute") == []:
        warnings.append("the nvidia-uvm module is not loaded, so the spec does not list its nodes")

    entries = []
    every_node: dict[str, Node] = {}
    # Where one node serves several GPUs, its variable has them all.
    every_identity: dict[str, list[str]] = {}
    for gpu in chosen.gpus:
        for device in _devices_of(gpu, chosen.migs):
            own = [node for node in plan(device.identity).nodes if node.path not in shared]
            # A MIG device is told by its compute instance's node.
            caps = [node for node in own if "/nvidia-caps/" in node.path]
            variable = identity_variable((caps or own[:1])[-1].path)
            names = filter(None, (device.names[way] for way in dict.fromkeys(choices.strategies)))
            entries += [_entry(name, own, [f"{variable}={device.identity}"]) for name in names]
            every_node |= {node.path: node for node in own}
            every_identity.setdefault(variable, []).append(device.identity)
    if not every_node:
        error = DeviceError if driver.inventory.gpus else UnavailableError
        raise error("there is no GPU or MIG device to describe", "see `gpuhook info`")
    if choices.with_all:
        env = [f"{variable}={','.join(them)}" for variable, them in every_identity.items()]
        entries.append(_entry("all", [*every_node.values()], env))
    if not entries:
        raise DeviceError("no device has a name of that kind", "choose another strategy")
    spec = {
        "kind": choices.kind,
        "devices": entries,
        "containerEdits": {
            # Or the prestart hook and the shim would add what the image's own variable asks for.
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "deviceNodes": [*map(_node, common.nodes)],
            "hooks": [_hook(choices)],
        },
    }
    return {"cdiVersion": lowest_version(spec), **spec}, warnings


def generate_extra(mode: str, driver: Driver, config: Config, choices: Choices) -> Spec:
    """A spec of one of `EXTRA_CLASSES`, to be asked for beside a GPU. It needs no hook."""
    _check_kind(choices.kind)

    def edits(name: str, request: Request) -> Spec:
        plan = make_plan(request, start.with_devices(driver, request, config), Host())
        own = [node for node in plan.nodes if node.path != "/dev/nvidiactl"]
        if not own:
            raise DeviceError(f"this host has no node for {mode}", "load its module, or make one")
        entry = _entry(name, nodes.create_missing(own, config), ())
        options = ["ro", "nosuid", "nodev", "bind"]
        entry["containerEdits"]["mounts"] = [
            {"hostPath": mount.source, "containerPath": mount.target, "options": options}
            for mount in plan.mounts
        ]
        return entry

    nothing = _request(config, (), "").replace(capabilities=())
    if mode != "imex":
        entries = [edits("all", nothing.replace(features=[mode]))]
    else:
        host = nodes.HostNodes(config, driver.files.root)
        present = host.nodes_named("/dev/nvidia-caps-imex-channels/channel")
        named = devices.parse_channels([one.removeprefix("channel") for one in choices.device_ids])
        channels = named or [node.minor for node in present]
        entries = [edits(str(one), nothing.replace(imex_channels=[one])) for one in channels]
        if choices.with_all or not channels:
            entries.append(edits("all", nothing.replace(imex_channels=channels)))
    spec = {"kind": choices.kind, "devices": entries, "containerEdits": {"deviceNodes": []}}
    return {"cdiVersion": lowest_version(spec), **spec}


def _request(config: Config, device_ids: Sequence[str], capabilities: str) -> Request:
    """A spec describes the host, so no library has to be there."""
    asked = flags.read({"device": device_ids, "capabilities": capabilities})
    return builder.build(asked, config).replace(needed=(), notices=())


def _check_kind(kind: str) -> None:
    if not _KIND.fullmatch(kind):
        raise InputError(f"{quote(kind)} is not a CDI kind", f"write one like {cdi.KIND}")


def lowest_version(spec: Spec) -> str:
    """An engine drops a whole spec whose version is too new for it, or too old for its fields."""
    edits = [spec["containerEdits"], *(device["containerEdits"] for device in spec["devices"])]
    if "." in spec["kind"].partition("/")[2]:
        return "0.6.0"
    has_host_path = any("hostPath" in node for edit in edits for node in edit["deviceNodes"])
    starts_with_digit = any(device["name"][0].isdigit() for device in spec["devices"])
    return "0.5.0" if has_host_path or starts_with_digit else "0.3.0"


def render(spec: Spec, syntax: str, heading: str = "# From `gpuhook cdi generate`.\n") -> bytes:
    if syntax == "json":
        return json.dumps(spec, indent=2).encode() + b"\n"
    return (heading + yaml.safe_dump(spec, sort_keys=False, width=1000)).encode()


def _devices_of(gpu: Gpu, migs: Sequence[tuple[Gpu, int, int]]) -> Iterator[_Device]:
    """A GPU in MIG mode appears only as its instances."""
    index = "" if gpu.index is None else str(gpu.index)
    if not gpu.mig_mode:
        names = {"index": index, "type-index": index and f"gpu{index}", "uuid": gpu.uuid}
        yield _Device(gpu.name(), names)
        return
    named = [mig for mig in gpu.migs if (gpu, mig.gpu_instance, mig.compute_instance) in migs]
    for mig in named or gpu.migs:
        number = f"{index}:{mig.index}"
        yield _Device(mig.uuid, {"index": number, "type-index": f"mig{number}", "uuid": mig.uuid})


def _entry(name: str, own: Sequence[Node], env: Sequence[str]) -> Spec:
    return {"name": name, "containerEdits": {"env": [*env], "deviceNodes": [*map(_node, own)]}}


def _node(node: Node) -> Spec:
    """The engine reads the numbers off the host's node: nvidia-uvm's change from load to load."""
    entry: Spec = {"path": node.path, "gid": node.gid} if node.gid else {"path": node.path}
    if not node.source:
        entry |= {"type": "c", "major": node.major, "minor": node.minor}
    elif node.source != node.path:
        entry["hostPath"] = node.source
    return {**entry, "permissions": "rw"}


def _hook(choices: Choices) -> Spec:
    # Only the bundle has a program of that name, which starts sooner than the command line does.
    if choices.hook_path or programs.is_bundle():
        path = choices.hook_path or programs.own("nvidia-cdi-hook")
        args = ["nvidia-cdi-hook", INJECT_VERB]
    else:
        path, args = programs.own(), ["gpuhook", "cdi", INJECT_VERB]
    # With no env of its own, a hook could inherit one that is not the host's.
    env = [f"PATH={programs.FALLBACK_PATH}"]
    if choices.is_published:
        env.append(f"{PUBLISHED_VARIABLE}=1")
    if choices.without:
        env.append(f"{WITHOUT_VARIABLE}={','.join(choices.without)}")
    if choices.config_path:
        env.append(f"{PATH_VARIABLE}={choices.config_path}")
    return {"hookName": "createRuntime", "path": path, "args": args, "env": env}
