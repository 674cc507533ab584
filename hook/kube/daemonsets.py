"""What `helm uninstall` needs to know of the chart's DaemonSets."""

import time

from hook import log
from hook.kube.api import Api, Call, Json, KubeError, Refusal
from hook.kube.pods import is_ready

POLL_SECONDS = 1.0
LINES_PER_NODE = 3


def find(api: Api, namespace: str, name: str, deadline: float) -> Json | None:
    """None if it is gone or going."""
    try:
        found = api.send(Call("get", "daemonsets", name, namespace, group="apis/apps/v1"), deadline)
    except Refusal as refusal:
        if refusal.code == 404:
            return None
        raise
    return None if "deletionTimestamp" in found["metadata"] else found


def wait_until_ready(api: Api, namespace: str, name: str, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    shown = ""
    while True:
        daemonset = find(api, namespace, name, deadline)
        if daemonset is None:
            raise KubeError(f"there is no DaemonSet {namespace}/{name}", "check its name")
        status = daemonset["status"]
        ready, wanted = status["numberReady"], status["desiredNumberScheduled"]
        if status.get("observedGeneration") == daemonset["metadata"]["generation"]:
            progress = f"{ready} of {wanted} nodes are done"
            if progress != shown:
                log.report(shown := progress)
            if ready >= wanted:
                return
        if time.monotonic() >= deadline:
            unready = _unready_nodes(api, daemonset, deadline)
            # Helm deletes the pods next, and their logs with them.
            for node, last_words in unready:
                for line in last_words.splitlines()[-LINES_PER_NODE:]:
                    log.report(f"{node}: {line}")
            nodes = ", ".join(node for node, _ in unready) or "some nodes"
            raise KubeError(
                f"gpuhook is still on {nodes} after {timeout:g} s",
                "mend any cause that is named above, and run `gpuhook node uninstall` there",
            )
        time.sleep(POLL_SECONDS)


def _unready_nodes(api: Api, daemonset: Json, deadline: float) -> list[tuple[str, str]]:
    """Each with what its pod said when it last failed."""
    labels = daemonset["spec"]["selector"]["matchLabels"]
    query = {"labelSelector": ",".join(f"{key}={value}" for key, value in labels.items())}
    call = Call("list", "pods", namespace=daemonset["metadata"]["namespace"], query=query)
    return sorted(
        (
            pod["spec"].get("nodeName") or f"the node of pod {pod['metadata']['name']}",
            _last_words(pod),
        )
        for pod in api.send(call, deadline)["items"]
        if not is_ready(pod)
    )


def _last_words(pod: Json) -> str:
    for container in pod["status"].get("initContainerStatuses", []):
        now, last = container.get("state", {}), container.get("lastState", {})
        for state in (now.get("terminated"), last.get("terminated"), now.get("waiting")):
            if state and state.get("message"):
                return str(state["message"])
    return ""
