"""Other plugins that offer this node's GPUs. The kubelet lets the last to register win."""

import os
import re
import socket

from hook import files
from hook.device_plugin.settings import VENDOR

# NVIDIA's plugin and its forks name a socket after its resource. The other name is GKE's.
_SOCKET = re.compile(r"nvidia-((?:gpu|mig-).*)\.sock|nvidiaGPU.*\.sock")


def find(directory: str) -> dict[str, str]:
    """By its socket's path, the resource that each serves.

    They are not asked: a ListAndWatch of ours would take health changes from the kubelet's.
    """
    matches = filter(None, map(_SOCKET.fullmatch, files.list_directory(directory)))
    named = {os.path.join(directory, one[0]): f"{VENDOR}/{one[1] or 'gpu'}" for one in matches}
    return {path: resource for path, resource in named.items() if _is_listening(path)}


def _is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as client:
        client.setblocking(False)
        try:
            client.connect(path)
        except OSError as error:
            # Its queue is full.
            return isinstance(error, BlockingIOError)
    return True
