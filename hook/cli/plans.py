"""Showing a plan. The JSON's keys are spelled out here, since they are a promise."""

from typing import Any

from hook.apply import access
from hook.apply import spec as spec_applier
from hook.cli import output
from hook.oci import Spec
from hook.plan.model import PARAMS, Plan
from hook.request.model import SHIM


def as_document(plan: Plan, spec: Spec | None = None) -> dict[str, Any]:
    """With `spec`, the plan has its `root`."""
    edits = plan.root
    document: dict[str, Any] = {
        "way": plan.way,
        "driver": {"version": plan.version, "cuda": plan.cuda},
        "capabilities": plan.capabilities,
        "gpus": plan.gpus,
        "nodes": [
            {key: getattr(node, key) for key in ("path", "major", "minor", "mode", "uid", "gid")}
            for node in plan.nodes
        ],
        "rules": [str(access.rule_for(node)) for node in plan.nodes],
        "groups": plan.groups,
        "procfs_mode": plan.procfs_mode,
        "procfs": plan.procfs,
        "warnings": [one.message for one in (*plan.notices, *(edits.notices if edits else ()))],
    }
    if edits and spec:
        added = spec_applier.edits(plan, spec, spec.rootfs()) if plan.way == SHIM else {}
        mounts = spec_applier.mounts_of(plan) or edits.mounts
        links = (*plan.node_links, *edits.links)
        document |= {
            "mounts": [
                {"source": mount.source, "target": mount.target, "writable": mount.writable}
                for mount in mounts
            ],
            "links": [{"path": link.path, "target": link.target} for link in links],
            "libraries": [{"name": one.name, "path": one.path} for one in edits.libraries],
            "files": [{"path": file.path, "text": file.text} for file in edits.files],
            "hooks": [
                {"stage": stage, "args": hook["args"]}
                for stage in ("createRuntime", "createContainer")
                for hook in added.get(f"hooks.{stage}", ())
            ],
        }
    return document


def print_devices(plan: Plan) -> None:
    gpus = {
        f"/dev/nvidia{gpu.minor}": f"{gpu.index} {gpu.uuid}"
        for gpu in plan.gpus
        if gpu.minor is not None
    }
    rows = [
        (
            node.path,
            access.rule_for(node),
            f"{node.mode:04o} {node.uid}:{node.gid}",
            gpus.get(node.path),
        )
        for node in plan.nodes
    ]
    output.print_table(("Node", "Rule", "Mode", "GPU"), rows)
    for gpu in (gpu for gpu in plan.gpus if gpu.minor is None):
        output.print_line(f"These serve {gpu.label()} {gpu.uuid}".rstrip())


def print_plan(plan: Plan, spec: Spec) -> None:
    shown = as_document(plan, spec)
    capabilities = ", ".join(plan.capabilities)
    output.print_fields(
        {
            "Way in": plan.way,
            "Driver": plan.version,
            "CUDA": plan.cuda,
            "Capabilities": capabilities,
        }
    )
    output.print_line()
    print_devices(plan)
    output.print_line()
    output.print_table(
        ("Step", "In the container", "From"),
        [
            *(("group", gid, None) for gid in plan.groups),
            *(("mount", mount["target"], mount["source"]) for mount in shown["mounts"]),
            *(("link", link["path"], link["target"]) for link in shown["links"]),
            *(("write", file["path"], None) for file in shown["files"]),
            *(("ld.so.cache", entry["name"], entry["path"]) for entry in shown["libraries"]),
            *(("show", f"/proc/driver/nvidia/{name}", None) for name in plan.procfs),
            *[("cover", "/proc/driver/nvidia/params", None)] * (plan.procfs_mode == PARAMS),
            *(("hook", hook["stage"], " ".join(hook["args"])) for hook in shown["hooks"]),
        ],
    )
    for warning in shown["warnings"]:
        output.print_line(f"warning: {warning}")
