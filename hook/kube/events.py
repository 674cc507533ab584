"""Events on the node, for `kubectl describe node`."""

import time

from hook import log
from hook.errors import printable
from hook.kube.api import Api, Call, Refusal

# Where the API server requires events about objects that have no namespace.
NAMESPACE = "default"
MESSAGE_LIMIT = 1024


def post(
    api: Api,
    node: str,
    reason: str,
    message: str,
    warning: bool,
    deadline: float,
    retry: bool = True,
) -> None:
    now = log.timestamp()
    event = {
        # Named here, so that a retry cannot post it twice.
        "metadata": {"name": f"{node[:200].rstrip('.-')}.{time.time_ns():x}"},
        # kubectl looks for a node's events under this UID too, which spares a right to read nodes.
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node},
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": printable(message)[:MESSAGE_LIMIT],
        "source": {"component": "gpuhook", "host": node},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        api.send(Call("create", "events", namespace=NAMESPACE, body=event), deadline, retry)
    except Refusal as refusal:
        if refusal.code != 409:
            raise
