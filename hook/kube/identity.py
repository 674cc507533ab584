"""Which node and pod this process is in, and where its credentials are."""

import os
import re

from hook import files
from hook.errors import InputError, quote

# After a move into the host's mount namespace, this names the way back to the pod's files.
POD_ROOT_VARIABLE = "GPUHOOK_POD_ROOT"
SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"

_NODE_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")
# The kubelet mounts these two into every container, from the pod's own directory.
_KUBELET_MOUNT = re.compile(r"/pods/([-0-9a-f]{32,36})/\S+ /(?:etc/hosts|dev/termination-log) ")


def node_name() -> str:
    name = os.environ.get("NODE_NAME", "").strip()
    if not name:
        raise InputError(
            "NODE_NAME is not set", "set it to this node's name (in a pod, from spec.nodeName)"
        )
    if not _NODE_NAME.fullmatch(name):
        raise InputError(f"NODE_NAME is {quote(name)}, which no node can be called", "correct it")
    return name


def own_pod_uid() -> str:
    """This pod's UID, or "" outside a pod."""
    given = os.environ.get("POD_UID", "").strip()
    return given or pod_uid_in(files.read_text("/proc/self/mountinfo"))


def pod_uid_in(mountinfo: str) -> str:
    found = _KUBELET_MOUNT.search(mountinfo)
    return found[1] if found else ""


def in_pod(path: str) -> str:
    """A path of the pod's, as this process can reach it."""
    return os.environ.get(POD_ROOT_VARIABLE, "") + path
