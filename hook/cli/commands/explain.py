from __future__ import annotations

import os

import click

from hook import oci, pipeline, places, request
from hook.apply import note
from hook.apply.image import edits_for
from hook.cli import output, plans
from hook.cli.running import settings
from hook.config import Config
from hook.errors import UnavailableError
from hook.image.root import Image
from hook.plan import Plan


@click.command("explain")
@click.argument("bundle")
@click.option("--shim", is_flag=True, help="As the runtime shim would do it, not the hook.")
@output.json_option
def command(bundle: str, shim: bool, as_json: bool) -> None:
    """Show what the container in BUNDLE would get, and change nothing."""
    places.change_nothing()
    config = settings().replace(wait_seconds=0)
    bundle = os.path.abspath(bundle)
    spec = oci.Spec.load(bundle.removesuffix("/config.json") or "/")
    spec.require("process", "root")
    note.undo(spec)
    plan, reason = _decide(spec, config, shim)
    if plan is None:
        if as_json:
            output.print_json({"plan": None, "reason": reason})
        else:
            output.print_line(f"The container would be left untouched: {reason}.")
        return
    with Image(spec.rootfs()) as image:
        edits = edits_for(plan, image)
    if as_json:
        output.print_json({"plan": plans.as_document(plan, edits), "reason": None})
    else:
        plans.print_plan(plan, edits)


def _decide(spec: oci.Spec, config: Config, shim: bool) -> tuple[Plan | None, str]:
    asked = request.from_spec(spec, config, every_capability=shim)
    if asked is None:
        installer = request.is_driver_installer(spec)
        return None, "it is the driver's own installer" if installer else "it asks for no GPU"
    try:
        return pipeline.plan_for(asked, config), ""
    except UnavailableError as error:
        if asked.on_unavailable != "cpu":
            raise
        return None, f"on-unavailable is cpu, and there is a {error}"
