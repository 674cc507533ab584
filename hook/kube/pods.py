"""The pods of one node, and the two ways to remove one."""

from typing import NamedTuple

from hook.kube.api import Api, Call, Json, KubeError, Refusal
from hook.kube.cordon import OPERAND_PREFIX

FORBIDDEN_BY_BUDGET = "a disruption budget forbids its eviction"
_MIRROR = "kubernetes.io/config.mirror"
_GONE = (404, 409)  # 409: the name now belongs to another pod.


class Pod(NamedTuple):
    namespace: str
    name: str
    # As the node's cgroups have it. For a static pod this is not the API object's.
    uid: str
    static: bool
    daemon: bool
    terminating: bool
    finished: bool
    ready: bool
    grace_seconds: int
    # The GPU Operator's node labels that keep this pod here.
    operand_labels: frozenset[str]
    # Every key of its node selector.
    selects_on: frozenset[str]
    has_controller: bool
    has_emptydir: bool
    has_claims: bool

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Consent(NamedTuple):
    """Which pods may be evicted, beyond those that `kubectl drain` evicts by default."""

    unmanaged: bool = False
    emptydir_data: bool = False
    # If given, a label selector that each must match.
    selector: str = ""


def on_node(
    api: Api, node: str, deadline: float, stale_ok: bool = False, selector: str = ""
) -> dict[str, Pod]:
    """With `stale_ok` the server answers from its cache, and need not read every pod in etcd."""
    query = {"fieldSelector": f"spec.nodeName={node}"}
    if selector:
        query["labelSelector"] = selector
    call = Call("list", "pods", query={**query, "resourceVersion": "0"} if stale_ok else query)
    pods = map(_pod, api.send(call, deadline).get("items") or [])
    return {pod.uid: pod for pod in pods}


def is_ready(pod: Json) -> bool:
    conditions = pod.get("status", {}).get("conditions", [])
    return any((one["type"], one["status"]) == ("Ready", "True") for one in conditions)


def _pod(item: Json) -> Pod:
    metadata = item["metadata"]
    mirrored = metadata.get("annotations", {}).get(_MIRROR)
    selector = item["spec"].get("nodeSelector", {})
    owners = metadata.get("ownerReferences", [])
    return Pod(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=mirrored or metadata["uid"],
        static=mirrored is not None,
        daemon=any(owner["kind"] == "DaemonSet" for owner in owners),
        terminating="deletionTimestamp" in metadata,
        finished=item.get("status", {}).get("phase") in ("Succeeded", "Failed"),
        ready=is_ready(item),
        grace_seconds=metadata.get("deletionGracePeriodSeconds", 0),
        operand_labels=frozenset(
            key for key in selector if key.startswith(OPERAND_PREFIX) and selector[key] == "true"
        ),
        selects_on=frozenset(selector),
        has_controller=any(owner.get("controller") for owner in owners),
        has_emptydir=any("emptyDir" in volume for volume in item["spec"].get("volumes", [])),
        has_claims=bool(item["spec"].get("resourceClaims")),
    )


def require_no_loss(holders: list[Pod], consent: Consent) -> None:
    """Names every pod whose eviction would lose something. One that is going loses no more."""
    staying = [pod for pod in holders if not (pod.terminating or pod.finished)]
    unmanaged = [pod for pod in staying if not (pod.has_controller or consent.unmanaged)]
    with_data = [pod for pod in staying if pod.has_emptydir and not consent.emptydir_data]
    reasons = [f"pod {pod} has no controller to bring it back" for pod in unmanaged]
    reasons += [f"pod {pod} would lose its emptyDir data" for pod in with_data]
    flags = ["--evict-unmanaged (DRAIN_USE_FORCE=true)"] * bool(unmanaged)
    flags += ["--delete-emptydir-data (DRAIN_DELETE_EMPTYDIR_DATA=true)"] * bool(with_data)
    if reasons:
        raise KubeError(
            f"the driver is held by pods that are kept: {', '.join(reasons)}",
            f"delete them yourself, or give {' and '.join(flags)}",
        )


def evict(api: Api, pod: Pod, deadline: float, dry_run: bool = False) -> str:
    """Returns "" once the pod is on its way, or else what stands in the way for now."""
    body = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    }
    query = {"dryRun": "All"} if dry_run else None
    try:
        api.send(Call("create", "pods/eviction", pod.name, pod.namespace, body, query), deadline)
    except Refusal as refusal:
        if refusal.is_by_admission:
            # Some, like KubeVirt's, refuse the request and move the pod away by themselves.
            return "" if dry_run else f"its eviction was not admitted ({refusal.said})"
        if refusal.code in (429, 500):
            detail = refusal.causes.get("DisruptionBudget") or refusal.said
            return f"{FORBIDDEN_BY_BUDGET} ({detail})"
        if "NamespaceTerminating" in refusal.causes:
            return "its namespace is being deleted"
        if refusal.code == 409:
            return "it changed while it was being evicted"
        if refusal.code != 404:
            raise
    return ""


def delete_now(api: Api, pod: Pod, deadline: float) -> None:
    """With no grace period, and whatever its budget says."""
    body = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid}}
    try:
        api.send(Call("delete", "pods", pod.name, pod.namespace, body), deadline)
    except Refusal as refusal:
        if refusal.code not in _GONE:
            raise
