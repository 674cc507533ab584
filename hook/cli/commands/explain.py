import os

import click

from hook import oci, paths, programs, start
from hook.apply import spec_record
from hook.apply.root import edits_for
from hook.cli import output, plans
from hook.cli.running import settings
from hook.config import Config
from hook.containers import discovery
from hook.errors import InputError, quote
from hook.image.root import Image
from hook.plan.model import Plan
from hook.request import cdi, environment
from hook.request.model import HOOK, SHIM, Request, Untouched


@click.command("explain")
@click.argument("bundle", metavar="BUNDLE|CONTAINER")
@click.option(
    "--shim", is_flag=True, help="As the runtime shim would do it. Default: if it started BUNDLE."
)
@click.option(
    "--systemd-cgroup",
    is_flag=True,
    help="As the shim would with that flag. Default: if the spec names a systemd scope.",
)
@output.json_option
def command(bundle: str, shim: bool, systemd_cgroup: bool, as_json: bool) -> None:
    """Show what a bundle or a running container would get at a start."""
    config = settings(read_only=True)
    spec = _spec(bundle)
    spec.require("process", "root")
    shim = shim or systemd_cgroup or oci.SHIM_FIELD in spec.document
    spec_record.undo(spec)
    plan, reason, from_specs = None, None, []
    try:
        request = _request(spec, config, shim)
        from_specs = [{"name": one.name, "spec": one.spec} for one in request.cdi_devices]
        if request.needs_driver():
            plan = _plan(request, spec, config, systemd_cgroup)
        else:
            reason = "all of its devices are added as their CDI specs say"
    except Untouched as untouched:
        reason, from_specs = untouched.reason, []
    if as_json:
        document = {"plan": plan and plans.as_document(plan, spec), "reason": reason}
        output.print_json({**document, "cdi_devices": from_specs})
        return
    if plan:
        plans.print_plan(plan, spec)
    elif not from_specs:
        output.print_line(f"The container would be left untouched: {reason}.")
    for device in from_specs:
        output.print_line(f"{device['name']} would be added as {device['spec']} says.")


def _spec(word: str) -> oci.Spec:
    """A bundle on disk comes before a container of that name."""
    path = os.path.abspath(word).removesuffix("/config.json") or "/"
    is_path = word.startswith(("/", ".")) or word.endswith("config.json") or paths.is_rootless()
    if is_path or os.path.exists(f"{path}/config.json"):
        return oci.Spec.load(path)
    try:
        container = discovery.find(word)
    except InputError as error:
        if os.path.exists(path):
            return oci.Spec.load(path)
        raise InputError(f"{error.cause}, and is no bundle", error.remedy) from None
    if not container.spec:
        raise InputError(f"the spec of {quote(word)} cannot be found", "give its bundle")
    return container.spec


def _request(spec: oci.Spec, config: Config, shim: bool) -> Request:
    if environment.has_cdi_hook(spec):
        asked = cdi.read(spec, paths.is_rootless())
    else:
        asked = environment.read(spec, SHIM if shim else HOOK)
    # The settings' warnings have been shown.
    return start.request_of(asked, config.replace(warnings=()), read_only=True)


def _plan(request: Request, spec: oci.Spec, config: Config, systemd: bool) -> Plan:
    rootfs, container = spec.rootfs(), start.Container(spec)
    if request.way == SHIM and (systemd or spec.get("linux.cgroupsPath", str).count(":") == 2):
        container = container.replace(
            runtime=programs.find_runtime(config.runtimes), uses_systemd=True
        )
    plan = start.decide(request, container, config, read_only=True)
    if plan.way == SHIM:
        plan = start.with_files_in_spec(plan, container, spec, rootfs)
    with Image(rootfs) as image:
        return plan.replace(root=plan.root or edits_for(plan, image))
