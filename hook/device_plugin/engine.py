"""Whether the node's engine acts on CDI names. One that does not starts the pod with no GPU."""

from collections.abc import Mapping, Sequence

from hook import files, paths
from hook.engines import containerd, cri, daemons, distribution, setup
from hook.engines.daemons import Process

# The containerd processes that were last found to have CDI. Asking takes a large import.
_MEMO = "engines-with-cdi"


def cdi_problem() -> str:
    """Empty unless it is known not to. CRI-O needs no setting for it."""
    running = distribution.containerds()
    identities = " ".join(process.identity for process in running)
    if files.read_text(f"{paths.run_dir()}/{_MEMO}") == identities or any(
        daemons.processes("crio")
    ):
        return ""
    answers = [*filter(None, (cri.config(process, _address(process)) for process in running))]
    problem = judge(answers)
    if answers and not problem:
        paths.remember(_MEMO, identities.encode())
    return problem


def judge(configs: Sequence[Mapping[str, object]]) -> str:
    """From the settings that each containerd's CRI plugin runs with."""
    capable = [config for config in configs if "cdiSpecDirs" in config]
    if not configs or any(config.get("enableCDI") is not False for config in capable):
        return ""
    other_way = "choose the device list strategy envvar or volume-mounts"
    if capable:
        return f"CDI is off in containerd; set enable_cdi = true and restart it, or {other_way}"
    return f"this containerd has no CDI; upgrade it to 1.7 or later, or {other_way}"


def _address(process: Process) -> str:
    owner = setup.ENGINES.get(distribution.owner_of(process))
    default = getattr(owner, "default_socket", "") or containerd.DEFAULT_SOCKET
    return process.path_flag("--address", "-a", default=default)
