"""From a request and the driver's facts to a plan. Nothing here reads the host or the settings."""

from __future__ import annotations

from hook.errors import UnavailableError
from hook.plan import nodes, root, shim
from hook.plan.model import ACCESS, FILES, NO_PROCFS, OWN_GPUS, Host, Mount, Plan
from hook.plan.selection import Selection, select
from hook.request import requirements
from hook.request.model import FLAGS, SHIM, Notice

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hook.driver.facts import Driver
    from hook.driver.store.manifest import View
    from hook.oci import Spec
    from hook.request.model import Request


def make_plan(request: Request, driver: Driver, host: Host, spec: Spec | None = None) -> Plan:
    """`spec` is None for a container that is known only by its process."""
    files, inventory = driver.files, driver.inventory
    selection = select(request, driver)
    warnings = [Notice("start", message) for message in selection.warnings]
    warnings += _check_requirements(request, driver, selection)
    if "compute" in request.needed and not files.source_of("libcuda"):
        raise UnavailableError(
            f"libcuda.so.{files.version} is missing under {files.root}",
            "install it, or leave compute out of NVIDIA_DRIVER_CAPABILITIES",
        )
    for gpu in selection.gpus if "compute" in request.needed else ():
        if module := driver.devices.gpus[gpu.key()].lacking_module:
            cause = f"the {module} module, which CUDA needs on {gpu.label()}, is not loaded"
            raise UnavailableError(cause, f"run `modprobe {module}`")
    if shortfall := inventory.shortfall():
        warnings.append(Notice("fallback", shortfall))
    chosen = nodes.choose(request, driver.devices, selection)
    if request.way == FLAGS:
        chosen = nodes.without_making(chosen)
    groups, of_groups = nodes.groups_for(chosen, request, spec)
    # Without root no rule can be written, and the runtime could not write any either.
    grants = "rules" not in request.without and not host.is_rootless
    plan = Plan(
        request.way,
        files.version,
        files.cuda,
        request.capabilities,
        selection.gpus,
        chosen,
        nodes.by_path_links(request, driver.devices, selection),
        groups,
        _view(request, driver, host),
        _mounts(request, driver, selection, host),
        OWN_GPUS if driver.devices.has_masks else NO_PROCFS,
        _procfs(request, selection) if driver.devices.has_masks else (),
        (),
        (FILES, ACCESS) if grants else (FILES,),
        request.without,
        request.program_path,
        request.library_path,
        [*request.notices, *warnings, *nodes.missing_features(request, driver.devices), *of_groups],
        compat_dir=driver.devices.compat_dir,
        named_manifests=request.named_manifests,
        volumes=[place for _, place in spec.mounts() if place.isprintable()] if spec else (),
    )
    return shim.with_access_in_spec(plan, host, spec) if spec and request.way == SHIM else plan


def _view(request: Request, driver: Driver, host: Host) -> View:
    """A user's command gets nothing from the run directory, which goes when that user logs out,
    while a batch job runs on. The EGL profile would lie there too."""
    view = driver.files.view(request.capabilities)
    needs_run_dir = not view.is_stored or "graphics" in request.capabilities
    if request.way == FLAGS and host.is_rootless and needs_run_dir:
        return view.replace(directory="", is_stored=False)
    return view


def _mounts(request: Request, driver: Driver, selection: Selection, host: Host) -> list[Mount]:
    mounts = [
        Mount(share.source, share.path, share.is_directory, share.writable, share.executable)
        for share in driver.devices.shares
        if share.goes_with in ("", *request.capabilities, *request.features)
        and share.name not in request.without
    ]
    if "graphics" in request.capabilities and driver.devices.has_masks:
        # Not a file in the root, which other containers may share.
        minors = [gpu.minor for gpu in selection.gpus]
        source = f"{host.run_dir}/egl-profile-{root.egl_mask(minors):x}"
        mounts.append(Mount(source, root.PROFILE, text=root.application_profile(minors)))
    return mounts


def _check_requirements(request: Request, driver: Driver, selection: Selection) -> list[Notice]:
    common = {"cuda": driver.files.cuda, "driver": driver.files.version}
    each_gpu = [{**common, "arch": gpu.architecture, "brand": gpu.brand} for gpu in selection.gpus]
    required = request.requirements
    if not driver.devices.has_branches:
        keys = ("driver", "brand")
        required = [(name, requirements.without_keys(text, keys)) for name, text in required]
    assumed = requirements.enforce(required, each_gpu or [common], request.is_lenient)
    return [Notice("fallback", message) for message in assumed]


def _procfs(request: Request, selection: Selection) -> list[str]:
    if request.mig_management:
        # Whole trees, in which instances come and go.
        entries = [f"mig/{kind}" for kind in request.mig_management]
        entries += [f"gpu{gpu.minor}" for gpu in selection.gpus if gpu.mig_mode is not None]
    else:
        entries = [
            f"gpu{gpu.minor}/mig/gi{gi}/{name}"
            for gpu, gi, ci in selection.migs
            for name in ("access", f"ci{ci}/access")
        ]
    return [
        *(f"gpus/{gpu.bus_id}" for gpu in selection.gpus),
        *(f"capabilities/{name}" for name in dict.fromkeys(entries)),
    ]
