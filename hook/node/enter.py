"""From a privileged pod onto its node.

The way leads through PID 1, not through a hostPath volume: a pod's copy of the node's mounts would
keep a driver root busy.
"""

import os
from pathlib import Path
from typing import NoReturn

from hook import files, programs
from hook.errors import InputError
from hook.kube import identity
from hook.node.bundles import PARTS, Bundles

# The mount namespace comes last, since it changes what the paths of the others mean.
_NAMESPACES = ("cgroup", "ipc", "uts", "net", "mnt")
_NEEDS = "give the pod `hostPID: true` and the container `securityContext.privileged: true`"


def own_bundle() -> Path:
    if not programs.is_bundle():
        raise InputError("`gpuhook node` works only from the bundle", "use gpuhook's image")
    return Path(os.path.realpath("/proc/self/exe")).parents[1]


def continue_on_node(directory: str, arguments: list[str]) -> NoReturn:
    """Become `gpuhook ARGUMENTS`, run from a copy of this bundle in the node's namespaces.

    Nothing may be imported once the namespaces are entered: the bundle is then out of reach.
    """
    source = os.open(own_bundle(), os.O_RDONLY | os.O_DIRECTORY)
    environment = dict(os.environ)
    if namespaces := _open_foreign_namespaces():
        environment["POD_UID"] = identity.own_pod_uid()
        environment[identity.POD_ROOT_VARIABLE] = _keep_way_back()
        environment["PATH"] = programs.FALLBACK_PATH
        enter(namespaces)
    bundles = Bundles(directory)
    try:
        bundles.lock()
        program = bundles.add(Path(f"/proc/self/fd/{source}"), PARTS) / "bin/gpuhook"
        os.execve(program, [str(program), *arguments], environment)
    except OSError as error:
        raise InputError(
            f"cannot run gpuhook from the node's {directory} ({error.strerror})",
            "choose a directory that is writable, has room and allows programs "
            "(the chart's `directory`, or the operator's `toolkit.installDir`)",
        ) from None


def enter(namespaces: list[int]) -> None:
    # A thread that shares our root, as a request's may for a moment, rules a mount namespace out.
    os.unshare(os.CLONE_FS)
    for namespace in namespaces:
        os.setns(namespace)


def _open_foreign_namespaces() -> list[int]:
    """Those of PID 1 that this process is not in. None, when it is run on the node itself."""
    if os.getpid() == 1 or files.read_text("/proc/1/comm").strip() == "pause":
        raise InputError("this pod cannot see the node's processes", _NEEDS)
    try:
        return [
            os.open(f"/proc/1/ns/{kind}", os.O_RDONLY)
            for kind in _NAMESPACES
            if not os.path.samefile(f"/proc/1/ns/{kind}", f"/proc/self/ns/{kind}")
        ]
    except PermissionError:
        raise InputError("not allowed to enter the node's namespaces", _NEEDS) from None


def _keep_way_back() -> str:
    """A path to the pod's root that lasts as long as this process, for its rotating token."""
    # A mount namespace with no process and no descriptor is taken apart.
    os.set_inheritable(os.open("/proc/self/ns/mnt", os.O_RDONLY), True)
    root = os.open("/", os.O_PATH | os.O_DIRECTORY)
    os.set_inheritable(root, True)
    return f"/proc/{os.getpid()}/fd/{root}"
