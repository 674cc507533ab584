import os

import click

from hook import oci, paths, programs, start
from hook.apply import spec_record
from hook.apply.root import edits_for
from hook.cli import output, plans
from hook.cli.running import settings
from hook.config import Config
from hook.image.root import Image
from hook.plan.model import Plan
from hook.request import builder, cdi, environment
from hook.request.model import HOOK, SHIM, Untouched


@click.command("explain")
@click.argument("bundle")
@click.option("--shim", is_flag=True, help="As the runtime shim would do it, not the hook.")
@click.option(
    "--systemd-cgroup",
    is_flag=True,
    help="As the shim would with that flag. Default: if the spec names a systemd scope.",
)
@output.json_option
def command(bundle: str, shim: bool, systemd_cgroup: bool, as_json: bool) -> None:
    """Show what the container in BUNDLE would get, and change nothing."""
    config = settings(read_only=True)
    spec = oci.Spec.load(os.path.abspath(bundle).removesuffix("/config.json") or "/")
    spec.require("process", "root")
    spec_record.undo(spec)
    try:
        plan = _plan(spec, config, shim, systemd_cgroup)
    except Untouched as untouched:
        if as_json:
            output.print_json({"plan": None, "reason": untouched.reason})
        else:
            output.print_line(f"The container would be left untouched: {untouched.reason}.")
        return
    if as_json:
        output.print_json({"plan": plans.as_document(plan, spec), "reason": None})
    else:
        plans.print_plan(plan, spec)


def _plan(spec: oci.Spec, config: Config, shim: bool, systemd: bool) -> Plan:
    if environment.has_cdi_hook(spec):
        asked = cdi.read(spec, paths.is_rootless())
    else:
        asked = environment.read(spec, SHIM if shim else HOOK)
    # The settings' warnings have been shown.
    request = builder.build(asked, config.replace(warnings=()))
    rootfs, container = spec.rootfs(), start.Container(spec)
    if shim and (systemd or spec.get("linux.cgroupsPath", str).count(":") == 2):
        container = container.replace(
            runtime=programs.find_runtime(config.runtimes), uses_systemd=True
        )
    plan = start.decide(request, container, config, read_only=True)
    if plan.way == SHIM:
        plan = start.with_files_in_spec(plan, container, spec, rootfs)
    with Image(rootfs) as image:
        return plan.replace(root=plan.root or edits_for(plan, image))
