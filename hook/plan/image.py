"""The part of a plan that depends on the image: where the driver goes, and how it is found."""

from __future__ import annotations

from hook.image.layout import COMPAT_DIR, Layout
from hook.image.ldcache import Entry
from hook.plan import Link, Mount, Plan
from hook.record import Record
from hook.request.requirements import parse_version

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

DRIVER_DIR = "/usr/lib/gpuhook-driver"
# On a root that cannot be written, the container's /dev tmpfs has room for mount points.
SCRATCH_DIR = "/dev/.gpuhook"
READ_ONLY_DRIVER_DIR = f"{SCRATCH_DIR}/driver"
LOADER_CONF = "/etc/ld.so.conf.d/00-gpuhook.conf"
PROFILE = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"
_CONSUMER_BRANDS = ("geforce", "titan", "nvs")


class TextFile(Record):
    path: str
    text: str


class ImageEdits(Record):
    # The driver directory first. Without a store, then each file on its place in it.
    mounts: Sequence[Mount]
    links: Sequence[Link]
    files: Sequence[TextFile]
    # For ld.so.cache.
    libraries: Sequence[Entry]
    warnings: Sequence[str]


def plan_image(plan: Plan, layout: Layout, driver_dir: str = DRIVER_DIR) -> ImageEdits:
    view = plan.view
    mounts = [Mount(view.directory, driver_dir, is_directory=True, executable=True)]
    libraries: dict[tuple[str, int], Entry] = {}
    links = []
    for file in view.files:
        folder = file.path.partition("/")[0]
        inside = f"{driver_dir}/{file.path}"
        if not view.is_stored:
            mounts.append(Mount(file.source, inside, executable=True))
        lib = layout.lib32 if folder == "lib32" else layout.lib
        for name in file.names:
            path = f"{driver_dir}/{folder}/{name}"
            libraries[name, file.cache_flags] = Entry(name, path, file.cache_flags)
            # A link with the version in its name would be litter in a committed image.
            if not name.endswith(plan.version) or layout.is_musl:
                links.append(Link(f"{lib}/{name}", path, file.source))
        target = f"{driver_dir}/{folder}/{file.names[-1]}" if file.names else inside
        for place in file.places:
            links.append(Link(place.format(lib=lib, xorg=layout.xorg), target, file.source))
    firmware = f"firmware/nvidia/{plan.version}"
    if "firmware" not in plan.without and any(f.path.startswith(firmware) for f in view.files):
        links.append(Link(f"/lib/{firmware}", f"{driver_dir}/{firmware}"))

    directories = [
        f"{driver_dir}/lib",
        *[f"{driver_dir}/lib32"] * ("compat32" in plan.capabilities),
    ]
    if layout.compat and uses_cuda_compat(plan, layout):
        directories.insert(0, COMPAT_DIR)
        for name, flags in layout.compat.libraries:
            libraries[name, flags] = Entry(name, f"{COMPAT_DIR}/{name}", flags)
            if name == "libcuda.so.1":
                libraries["libcuda.so", flags] = Entry("libcuda.so", f"{COMPAT_DIR}/{name}", flags)
    files = [TextFile(LOADER_CONF, "".join(f"{directory}\n" for directory in directories))]
    if "graphics" in plan.capabilities:
        files.append(TextFile(PROFILE, _application_profile(plan)))
    warnings = []
    if layout.is_musl:
        warnings.append(
            "this image uses musl, and NVIDIA's libraries and nvidia-smi need glibc; "
            "they will load only where the image adds glibc or a layer such as gcompat"
        )
    return ImageEdits((*mounts, *plan.mounts), links, files, tuple(libraries.values()), warnings)


def uses_cuda_compat(plan: Plan, layout: Layout) -> bool:
    """The image's libcuda wins only where it is newer than the host's, and can work."""
    compat = layout.compat
    if not compat or "compute" not in plan.capabilities or "cuda-compat" in plan.without:
        return False
    theirs, ours = parse_version(compat.version), parse_version(plan.version)
    if not theirs or not ours or not any(name == "libcuda.so.1" for name, _ in compat.libraries):
        return False
    described = [f"{gpu.brand} {gpu.model}".lower() for gpu in plan.gpus]
    if any(brand in text for text in described for brand in _CONSUMER_BRANDS):
        return False  # There it fails with CUDA error 804.
    if compat.branches is None:
        return theirs[0] > ours[0]
    return ours[0] in compat.branches and theirs > ours


def _application_profile(plan: Plan) -> str:
    """Hides the other GPUs from EGL. The driver's parser wants the mask as a bare hex literal."""
    mask = sum(1 << gpu.minor for gpu in plan.gpus if gpu.minor is not None)
    profile = f'{{"name": "_container_", "settings": ["EGLVisibleDGPUDevices", {mask:#x}]}}'
    return f'{{"profiles": [{profile}], "rules": [{{"pattern": [], "profile": "_container_"}}]}}\n'
