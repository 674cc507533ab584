"""Serving a start: request, plan, apply and grant, once for every way in.

The driver and the appliers are imported late: a container that asks for no GPU needs neither.
"""

from __future__ import annotations

import os

from hook import log, oci, paths, programs
from hook.errors import UnavailableError
from hook.record import Record, plain
from hook.request import builder, devices
from hook.request.model import SHIM, Notice, Untouched

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.apply.grant import Grant
    from hook.config import Config
    from hook.driver.facts import Driver
    from hook.oci import Spec
    from hook.plan.model import Host, Plan
    from hook.request.model import Asked, Request


class Container(Record):
    """A hook knows the spec and the process, the shim only the spec, and a command no spec."""

    spec: Spec | None = None
    pid: int = 0
    rootfs: str = ""
    id: str = ""
    # How the shim was told to start it.
    runtime: str = ""
    uses_systemd: bool = False

    def root(self) -> str:
        return self.spec.rootfs() if self.spec else self.rootfs


def serve(asked: Asked, container: Container, config: Config) -> Plan | None:
    """Give the container what it asks for. None when that takes nothing of the driver's."""
    spec = container.spec
    try:
        request = request_of(asked, config)
        # Before the wait for a driver, so that an unsafe root is refused at once.
        rootfs = container.root()
        if spec and request.way == SHIM:
            from hook.apply import spec_record

            spec_record.drop_gpu_hooks(spec)
        plan = decide(request, container, config) if request.needs_driver() else None
    except Untouched as untouched:
        _warn(untouched.notices)
        return None
    _warn(plan.notices if plan else request.notices)
    if spec and request.way == SHIM and request.cdi_devices:
        _add_cdi_devices(request, container, spec)
    if not plan:
        return None
    from hook.apply import grant
    from hook.driver import nodes

    plan = plan.replace(nodes=nodes.create_missing(plan.nodes, config))
    given = grant.of(plan, request, f"/proc/{container.pid or 'self'}/root{rootfs}")
    if spec and request.way == SHIM:
        return _apply_to_spec(plan, given, container, spec, rootfs)
    _apply_live(plan, given, container, rootfs)
    return plan


def request_of(asked: Asked, config: Config, read_only: bool = False) -> Request:
    """The request, with its qualified names looked up in the host's CDI specs."""
    request = builder.build(asked, config)
    if not request.cdi_names:
        return request
    from hook.config import cdi_cache
    from hook.request import cdi_names

    return cdi_names.resolve(request, cdi_cache.load(config.spec_dirs, read_only))


def finish(container: Container, spec: Spec, config: Config) -> None:
    """Do what the shim had to leave for a hook."""
    from hook.apply import access, grant
    from hook.plan.model import ACCESS, FILES, GUARD, plan_from

    steps, record = spec.items(f"{oci.SHIM_FIELD}.pending", str), spec.get(oci.SHIM_FIELD, dict)
    given = grant.decode(record) or grant.Grant()
    if GUARD in steps:
        access.guard(container.pid)
    if FILES not in steps:
        if ACCESS in steps:
            access.grant(container.pid, given, config.guard_cgroup, spec)
        return
    if "plan" in record:
        plan = plan_from(record["plan"])
    else:  # Format 1 does not require one.
        from hook.request import environment

        plan = decide(request_of(environment.read(spec, SHIM), config), container, config)
        given = given.replace(nodes=plan.nodes)
    _apply_live(plan.replace(live_steps=steps), given, container, spec.rootfs())


def decide(
    request: Request,
    container: Container,
    config: Config,
    read_only: bool = False,
    may_wake: bool = True,
) -> Plan:
    """The plan, once the driver is there and the store is ready. `read_only` sees to neither."""
    from hook.driver import platforms, ready_driver, store
    from hook.driver.gpus.inventory import Need
    from hook.plan import make_plan

    need = Need(request.devices, any(map(devices.is_mig, request.devices)), may_wake=may_wake)
    try:
        driver = ready_driver(config, request.needed, need, read_only)
        if not read_only:
            search = platforms.current(config).search
            stored = store.with_view(config, driver.files, request.capabilities, search)
            driver = driver.replace(files=stored)
        driver = with_devices(driver, request, config)
        return make_plan(request, driver, _host(container), container.spec)
    except UnavailableError as error:
        if request.on_unavailable != "cpu":
            raise
        notice = Notice("fallback", f"starting without a GPU, as on-unavailable is cpu: {error}")
        raise Untouched(f"on-unavailable is cpu, and there is a {error}", [notice]) from None


def with_devices(driver: Driver, request: Request, config: Config) -> Driver:
    """The driver, with the facts about the nodes that this request may draw on."""
    from hook.driver import platforms
    from hook.driver.facts import Wanted

    is_all = "all" in request.devices
    named = driver.inventory.look_up(request.devices).values()
    wanted = Wanted(
        driver.inventory.gpus if is_all else [*{gpu.key(): gpu for gpu, _ in named}.values()],
        uses=(*request.capabilities, *request.features),
        migs=is_all or any(mig for _, mig in named),
        mig_management=request.mig_management,
        imex_channels=request.imex_channels,
    )
    return driver.replace(devices=platforms.current(config).devices(config, driver, wanted))


def with_files_in_spec(plan: Plan, container: Container, spec: Spec, rootfs: str) -> Plan:
    """For the shim: look at the root, to see whether the spec can do without a hook."""
    from hook.apply.root import edits_for
    from hook.image import sites
    from hook.image.root import Image
    from hook.plan import shim

    if not shim.may_edit_root(plan, _host(container)):
        return plan
    try:
        with Image(rootfs) as image:
            edits = edits_for(plan, image)
            found = sites.survey(image, *shim.places_of(plan, edits))
    except OSError:
        return plan  # The hook has other means, and else names the fault.
    return shim.with_files_in_spec(plan, edits, spec, found)


def _host(container: Container) -> Host:
    from hook.plan.model import Host

    systemd = container.uses_systemd
    return Host(
        paths.is_rootless(),
        paths.run_dir(),
        has_launcher=programs.is_bundle(),
        has_cgroup_v1=systemd and os.path.exists("/sys/fs/cgroup/devices/devices.list"),
        uses_systemd=systemd,
        uses_crun=systemd and "crun" in os.path.basename(os.path.realpath(container.runtime)),
    )


def _add_cdi_devices(request: Request, container: Container, spec: Spec) -> None:
    from hook.apply import cdi_devices, grant, spec_record
    from hook.driver import nodes

    added, granted = cdi_devices.edits(request.cdi_devices, spec)
    if container.uses_systemd:
        nodes.link_by_number(granted)
    spec_record.add(spec, added, container.id, grant.Grant(granted))
    if "mounts" in added:
        cdi_devices.sort_mounts(spec)


def _apply_to_spec(plan: Plan, given: Grant, container: Container, spec: Spec, rootfs: str) -> Plan:
    from hook.apply import spec as spec_applier
    from hook.apply import spec_record
    from hook.plan.model import FILES

    fitted = with_files_in_spec(plan, container, spec, rootfs)
    if spec_applier.prepare(fitted, spec, rootfs):
        plan = fitted
    _warn(plan.root.notices if plan.root else ())
    left = {"plan": plain(plan.replace(notices=()))} if FILES in plan.live_steps else {}
    added = spec_applier.edits(plan, spec, rootfs)
    spec_record.add(spec, added, container.id, given, plan.live_steps, **left)
    return plan


def _apply_live(plan: Plan, given: Grant, container: Container, rootfs: str) -> None:
    from hook.apply import access, live
    from hook.plan.model import ACCESS

    spec = container.spec
    live.apply_files(plan, container.pid, rootfs, spec.get("linux.mountLabel", str) if spec else "")
    if ACCESS in plan.live_steps:
        access.grant(container.pid, given, "guard" not in plan.without, spec)


def _warn(notices: Sequence[Notice]) -> None:
    for notice in notices:
        log.warning(notice.kind, notice.message)
