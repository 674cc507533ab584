"""Showing a plan. The JSON's keys are spelled out here, since they are a promise."""

from __future__ import annotations

from hook.apply import access
from hook.cli import output
from hook.plan import Plan
from hook.plan.image import ImageEdits


def as_document(plan: Plan, edits: ImageEdits | None = None) -> dict[str, object]:
    document: dict[str, object] = {
        "driver": {"version": plan.version, "cuda": plan.cuda},
        "capabilities": plan.capabilities,
        "gpus": plan.gpus,
        "nodes": [
            {key: getattr(node, key) for key in ("path", "major", "minor", "mode", "uid", "gid")}
            for node in plan.nodes
        ],
        "rules": [str(access.rule_for(node)) for node in plan.nodes],
        "procfs": plan.procfs,
        "warnings": [*plan.warnings, *(edits.warnings if edits else ())],
    }
    if edits:
        links = (*plan.node_links, *edits.links)
        document |= {
            "mounts": [
                {"source": mount.source, "target": mount.target, "writable": mount.writable}
                for mount in edits.mounts
            ],
            "links": [{"path": link.path, "target": link.target} for link in links],
            "libraries": [{"name": one.name, "path": one.path} for one in edits.libraries],
            "files": [{"path": file.path, "text": file.text} for file in edits.files],
        }
    return document


def print_devices(plan: Plan) -> None:
    gpus = {f"/dev/nvidia{gpu.minor}": f"{gpu.index} {gpu.uuid}" for gpu in plan.gpus}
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


def print_plan(plan: Plan, edits: ImageEdits) -> None:
    capabilities = ", ".join(plan.capabilities)
    output.print_fields({"Driver": plan.version, "CUDA": plan.cuda, "Capabilities": capabilities})
    output.print_line()
    print_devices(plan)
    output.print_line()
    output.print_table(
        ("Step", "In the container", "From"),
        [
            *(("mount", mount.target, mount.source) for mount in edits.mounts),
            *(("link", link.path, link.target) for link in (*plan.node_links, *edits.links)),
            *(("write", file.path, None) for file in edits.files),
            *(("ld.so.cache", entry.name, entry.path) for entry in edits.libraries),
            *(("show", f"/proc/driver/nvidia/{name}", None) for name in plan.procfs),
        ],
    )
    for warning in (*plan.warnings, *edits.warnings):
        output.print_line(f"warning: {warning}")
