"""The spec that the GPU Operator's own pods use: one device, `all`, with every node of the GPUs."""

import os

from hook import files, programs
from hook.cdi import generate
from hook.config import Config
from hook.config.cdi_specs import HEADING
from hook.driver.nodes import HostNodes, Node
from hook.request.environment import INJECT_VERB

KIND = "management.nvidia.com/gpu"
# In the environment of its hook.
VARIABLE = "GPUHOOK_CDI_MANAGEMENT"
_PREFIXES = ("/dev/nvidia", "/dev/nvidia-caps/nvidia-cap", "/dev/nvidia-caps-imex-channels/channel")
# Each of these is asked for by a kind of its own.
_LEFT_OUT = ("/dev/nvidia-fs", "/dev/nvidia-nvswitch", "/dev/nvidia-nvlink")
_OWN_MAJORS = ("nvidia-caps-imex-channels", "nvidia-caps", "nvidia-uvm")


def path_of(directory: str, kind: str) -> str:
    """NVIDIA's name, so that whichever toolkit comes next replaces the file."""
    return f"{directory}/{kind.replace('/', '-')}.yaml"


def nodes(config: Config, driver_root: str) -> list[Node]:
    host = HostNodes(config, driver_root)
    paths = [node.path for prefix in _PREFIXES for node in host.nodes_named(prefix)]
    return [
        node for path in paths if not path.startswith(_LEFT_OUT) for node in _current(host, path)
    ]


def _current(host: HostNodes, path: str) -> list[Node]:
    """A node that an earlier driver left may have a major that is now another driver's."""
    driver = next((name for name in _OWN_MAJORS if path.startswith(f"/dev/{name}")), "nvidia")
    return [node for node in host.existing(path) if node.major == host.major(driver)][:1]


def spec_of(kind: str, given: list[Node], hook_path: str) -> generate.Spec:
    def entry(node: Node) -> generate.Spec:
        elsewhere = {"hostPath": node.source} if node.source != node.path else {}
        return {"path": node.path, **elsewhere, "permissions": "rw"}

    hook = {
        "hookName": "createRuntime",
        "path": hook_path,
        "args": ["nvidia-cdi-hook", INJECT_VERB],
        "env": [f"PATH={programs.FALLBACK_PATH}", f"{VARIABLE}=1"],
    }
    spec = {
        "kind": kind,
        "devices": [{"name": "all", "containerEdits": {"deviceNodes": [*map(entry, given)]}}],
        "containerEdits": {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "deviceNodes": [],
            "hooks": [hook],
        },
    }
    return {"cdiVersion": generate.lowest_version(spec), **spec}


def publish(directory: str, kind: str, given: list[Node]) -> bool:
    """Says whether the file changed."""
    spec = spec_of(kind, given, programs.own("nvidia-cdi-hook"))
    path, data = path_of(directory, kind), generate.render(spec, "yaml", HEADING)
    if files.read_text(path) == data.decode():
        return False
    files.make_directories(directory)
    files.write_atomic(path, data)
    # A second file with this device would cancel it.
    files.remove(f"{os.path.splitext(path)[0]}.json")
    return True


def withdraw(directory: str, kind: str = KIND) -> None:
    if files.read_text(path := path_of(directory, kind)).startswith(HEADING):
        files.remove(path)
