"""The part of a plan that depends on the image: where the driver goes, and how it is found."""

from __future__ import annotations

from hook.image import ldcache
from hook.image.layout import COMPAT_DIR, MUSL_PATH_FILE, Layout
from hook.image.ldcache import Entry
from hook.image.search import LOADER_CONF
from hook.plan.model import Link, Mount, Plan, RootEdits, TextFile
from hook.request.model import Notice
from hook.request.requirements import parse_version

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Mapping, Sequence

    from hook.driver.gpus.inventory import Gpu
    from hook.driver.store.manifest import DriverFile
    from hook.image.compat import CudaCompat

DRIVER_DIR = "/usr/lib/gpuhook-driver"
# Where the root has no room for mount points, the container's /dev tmpfs has.
SCRATCH_DIR = "/dev/.gpuhook"
SPARE_DRIVER_DIR = f"{SCRATCH_DIR}/driver"
PROFILE = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"
_CONSUMER_BRANDS = ("geforce", "titan", "nvs")
_MUSL = Notice(
    "image",
    "this image uses musl, and NVIDIA's libraries and nvidia-smi need glibc; "
    "they will load only where the image adds glibc or a layer such as gcompat",
)


def searched_first(plan: Plan) -> dict[str, list[str]]:
    """The directories that the container searches before ours, and our names that it might find."""
    files = plan.view.files
    programs = [file.path.removeprefix("bin/") for file in files if file.path.startswith("bin/")]
    path = [*plan.program_path, "/usr/bin"]
    searched = dict.fromkeys(path[: path.index("/usr/bin")], programs)
    for directory in plan.library_path:
        libraries = dict.fromkeys(name for file in files for name in file.names)
        searched[directory] = [*searched.get(directory, ()), *libraries]
    return searched


def plan_root(plan: Plan, layout: Layout, driver_dir: str = DRIVER_DIR) -> RootEdits:
    view = plan.view
    mounts = [Mount(view.directory, driver_dir, is_directory=True, executable=True)]
    if not view.is_stored:
        mounts += [Mount(f.source, f"{driver_dir}/{f.path}", executable=True) for f in view.files]
    directories = [
        f"{driver_dir}/lib",
        *[f"{driver_dir}/lib32"] * ("compat32" in plan.capabilities),
    ]
    libraries = {
        (name, file.cache_flags): _inside(driver_dir, file, name)
        for file in view.files
        for name in file.names
    }
    borrowed = []
    wants_compat = "compute" in plan.capabilities and "cuda-compat" not in plan.without
    if wants_compat and layout.compat and can_work(layout.compat, plan.version, plan.gpus):
        directories.insert(0, COMPAT_DIR)
        for name, flags in layout.compat.libraries:
            borrowed.append(f"{COMPAT_DIR}/{name}")
            libraries[name, flags] = f"{COMPAT_DIR}/{name}"
            if name == "libcuda.so.1":
                libraries["libcuda.so", flags] = f"{COMPAT_DIR}/{name}"

    links = {link.path: link for link in _shadow_links(plan, layout, driver_dir)}
    customary, spare_links = _customary_links(plan, layout, driver_dir, libraries)
    links |= {link.path: link for link in customary}
    return RootEdits(
        (*mounts, *plan.mounts),
        tuple(links.values()),
        _text_files(plan, layout, directories),
        tuple(Entry(name, path, flags) for (name, flags), path in libraries.items()),
        [_MUSL] if layout.is_musl else [],
        tuple(one for one in layout.unlisted if (one.name, one.flags) not in libraries),
        spare_links,
        tuple(borrowed),
    )


def around(edits: RootEdits, occupants: Mapping[str, bool]) -> RootEdits:
    """A root keeps what it had: a file of its own in a link's place is covered, not replaced.

    `occupants` tells of each such place whether it is a directory, which stays in view.
    """
    links, covers = [], []
    for link in edits.links:
        is_directory = occupants.get(link.path)
        if is_directory is False and link.source:
            covers.append(Mount(link.source, link.path, executable=True))
        elif not is_directory:
            links.append(link)
    return edits.replace(links=links, mounts=(*edits.mounts, *covers))


def written_paths(edits: RootEdits) -> list[str]:
    return [ldcache.PATH, *(one.path for one in edits.links), *(one.path for one in edits.files)]


def _inside(driver_dir: str, file: DriverFile, name: str = "") -> str:
    """A file's path in the container: under `name`, or under a name with no version in it."""
    if not file.names:
        return f"{driver_dir}/{file.path}"
    return f"{driver_dir}/{file.path.partition('/')[0]}/{name or file.names[-1]}"


def _customary_links(
    plan: Plan, layout: Layout, driver_dir: str, libraries: dict[tuple[str, int], str]
) -> tuple[list[Link], list[Link]]:
    """Those to make, and those with the version in their name: litter in a committed image."""
    links: list[Link] = []
    versioned: list[Link] = []
    for file in plan.view.files:
        lib = layout.lib32 if file.path.startswith("lib32/") else layout.lib
        for name in file.names:
            link = Link(f"{lib}/{name}", libraries[name, file.cache_flags], file.source)
            (versioned if name.endswith(plan.version) else links).append(link)
        for place in file.places:
            path = place.replace("{lib}", lib).replace("{xorg}", layout.xorg)
            links.append(Link(path, _inside(driver_dir, file), file.source))
    firmware = f"firmware/nvidia/{plan.version}"
    if "firmware" not in plan.without and any(f.path.startswith(firmware) for f in plan.view.files):
        links.append(Link(f"/lib/{firmware}", f"{driver_dir}/{firmware}"))
    return links, versioned


def _shadow_links(plan: Plan, layout: Layout, driver_dir: str) -> Iterator[Link]:
    """The host's files in the place of those that PATH or LD_LIBRARY_PATH would find first."""
    for shadow in layout.shadows:
        for file in plan.view.files:
            fits = shadow.flags == file.cache_flags or (
                shadow.flags is None and file.path.startswith("lib/")
            )
            if file.path == f"bin/{shadow.name}" or (shadow.name in file.names and fits):
                # Whoever puts a newer compat directory that can work on the path means it.
                is_meant = can_work(shadow.compat, plan.version, plan.gpus)
                if not ("compute" in file.capabilities and is_meant):
                    yield Link(shadow.path, _inside(driver_dir, file), file.source)
                break


def _text_files(plan: Plan, layout: Layout, directories: list[str]) -> list[TextFile]:
    if layout.is_musl:
        earlier = (f"{DRIVER_DIR}/", f"{SCRATCH_DIR}/", COMPAT_DIR)
        kept = [directory for directory in layout.musl_path if not directory.startswith(earlier)]
        files = [TextFile(MUSL_PATH_FILE, "\n".join([*directories, *kept, ""]))]
    else:
        files = [TextFile(LOADER_CONF, "\n".join([*directories, ""]))]
    if "graphics" in plan.capabilities:
        files.append(TextFile(PROFILE, application_profile(gpu.minor for gpu in plan.gpus)))
    return files


def can_work(compat: CudaCompat | None, version: str, gpus: Sequence[Gpu]) -> bool:
    """The image's libcuda wins only where it is newer than the host's, and can work."""
    if not compat:
        return False
    theirs, ours = parse_version(compat.version), parse_version(version)
    if not theirs or not ours or not any(name == "libcuda.so.1" for name, _ in compat.libraries):
        return False
    described = [f"{gpu.brand} {gpu.model}".lower() for gpu in gpus]
    if any(brand in text for text in described for brand in _CONSUMER_BRANDS):
        return False  # There it fails with CUDA error 804.
    if compat.branches is None:
        return theirs[0] > ours[0]
    return ours[0] in compat.branches and theirs > ours


def application_profile(minors: Iterable[int | None]) -> str:
    """Hides the other GPUs from EGL. The driver's parser wants the mask as a bare hex literal."""
    mask = sum(1 << minor for minor in minors if minor is not None)
    profile = f'{{"name": "_container_", "settings": ["EGLVisibleDGPUDevices", {mask:#x}]}}'
    return f'{{"profiles": [{profile}], "rules": [{{"pattern": [], "profile": "_container_"}}]}}\n'
