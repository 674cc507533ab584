"""The part of a plan that depends on the image: where the driver goes, and how it is found."""

from __future__ import annotations

import os

from hook.architecture import NATIVE
from hook.config.settings import COMPAT_DIR
from hook.driver.kernel import is_version
from hook.image import ldcache
from hook.image.layout import MUSL_PATH_FILE, Layout
from hook.image.ldcache import Entry
from hook.image.search import LOADER_CONF
from hook.image.sites import FILE, Occupant
from hook.plan import manifests
from hook.plan.model import Link, Mount, Plan, RootEdits, TextFile
from hook.plan.places import is_litter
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
# The header of an ELF file for no machine, which the loader and ldconfig pass over in silence.
_NO_LIBRARY = "\x7fELF\2\1\1".ljust(20, "\0") + "\1".ljust(44, "\0")
_NO_PROGRAM = """#!/bin/sh
later=$(PATH=${PATH#*/usr/bin:}; command -v "${0##*/}")
[ -z "$later" ] || [ "$later" -ef "$0" ] || exec "$later" "$@"
echo "$0: this container has no GPU" >&2
exit 127
"""
_ON_A_VOLUME = Occupant(FILE)
_NVIDIAS = ("libcuda", "libnv", "libdxcore")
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
        # A Jetson also brings libraries that are not NVIDIA's, such as libvulkan.
        libraries = dict.fromkeys(
            name
            for file in files
            for name in file.names
            if not file.is_mirrored() or name.startswith(_NVIDIAS)
        )
        searched[directory] = [*searched.get(directory, ()), *libraries]
    return searched


def listed_directories(plan: Plan) -> list[str]:
    """Where the image may have its own copies of the files that loaders go by."""
    found = filter(manifests.is_manifest, plan.view.files)
    return [*dict.fromkeys(one for file in found for one in manifests.directories(file))]


def plan_root(plan: Plan, layout: Layout, driver_dir: str = DRIVER_DIR) -> RootEdits:
    view, compat = plan.view, layout.compat
    mounts = [Mount(view.directory, driver_dir, is_directory=True, executable=True)]
    if not view.is_stored:
        mounts += [Mount(f.source, f"{driver_dir}/{f.path}", executable=True) for f in view.files]
    mirrored = [os.path.dirname(one.path) for one in view.files if one.names and one.is_mirrored()]
    folders = mirrored or ["lib", *["lib32"] * ("compat32" in plan.capabilities)]
    directories = [f"{driver_dir}/{folder}" for folder in dict.fromkeys(folders)]
    libraries = {
        (name, file.cache_flags): _inside(driver_dir, file, name)
        for file in view.files
        for name in file.names
    }
    borrowed: dict[tuple[str, int], str] = {}
    wants_compat = "compute" in plan.capabilities and "cuda-compat" not in plan.without
    if wants_compat and compat and can_work(compat, plan.version, plan.gpus, plan.cuda):
        directories.insert(0, compat.directory)
        for name, flags in compat.libraries:
            borrowed[name, flags] = f"{compat.directory}/{name}"
            if name == "libcuda.so.1":
                borrowed["libcuda.so", flags] = f"{compat.directory}/{name}"
    libraries |= borrowed
    stale = [
        DRIVER_DIR,
        SCRATCH_DIR,
        plan.compat_dir or COMPAT_DIR,
        *([compat.directory] if compat else []),
    ]
    return RootEdits(
        (*mounts, *plan.mounts),
        (
            *(Link(*link) for link in view.links),
            *_shadow_links(plan, layout, driver_dir),
            *_library_links(plan, layout, driver_dir, borrowed),
            *_other_links(plan, layout, driver_dir),
        ),
        [_search_path(layout, directories, stale)],
        tuple(Entry(name, path, flags) for (name, flags), path in libraries.items()),
        [_MUSL] if layout.is_musl else [],
        tuple(one for one in layout.unlisted if (one.name, one.flags) not in libraries),
        [*_placeholders(plan, driver_dir)],
        default_directories=[layout.lib, layout.lib32],
        stale_directories=stale,
        listed=[*layout.listings],
        borrowed=(plan.compat_dir, *borrowed.values(), *compat.files)
        if compat and borrowed
        else (),
    )


def written_paths(edits: RootEdits) -> list[str]:
    return [ldcache.PATH, *(one.path for one in edits.links), *(one.path for one in edits.files)]


def main_library(plan: Plan) -> str:
    """The one that a container must be able to load, or ""."""
    names = {name for file in plan.view.files for name in file.names}
    return next((name for name in ("libcuda.so.1", "libnvidia-ml.so.1") if name in names), "")


def _inside(driver_dir: str, file: DriverFile, name: str = "") -> str:
    """A file's path in the container: under `name`, or under a name with no version in it."""
    if not file.names:
        return f"{driver_dir}/{file.path}"
    return f"{driver_dir}/{file.beside(name or file.names[-1])}"


def _library_links(
    plan: Plan, layout: Layout, driver_dir: str, borrowed: Mapping[tuple[str, int], str]
) -> Iterator[Link]:
    """As NVIDIA's installer has them: NAME.so, to NAME.so.1, to NAME.so.VERSION."""
    for file in (file for file in plan.view.files if file.names and not file.is_mirrored()):
        folder, _, full_name = file.path.partition("/")
        lib = layout.lib32 if folder == "lib32" else layout.lib
        yield Link(f"{lib}/{full_name}", f"{driver_dir}/{file.path}", file.source)
        for name in (name for name in file.names if name != full_name):
            if name == file.names[0]:
                target = borrowed.get((name, file.cache_flags), full_name)
            else:
                target = file.names[0] if name.endswith(".so") else full_name
            yield Link(f"{lib}/{name}", target, file.source)


def _other_links(plan: Plan, layout: Layout, driver_dir: str) -> Iterator[Link]:
    placed = set()
    for file in plan.view.files:
        lib = layout.lib32 if file.path.startswith("lib32/") else layout.lib
        paths = [one.replace("{lib}", lib).replace("{xorg}", layout.xorg) for one in file.places]
        paths += [
            link + path.removeprefix(target)
            for link, target in plan.view.links
            for path in (paths if link in layout.real_directories else ())
            if path.startswith(f"{target}/")
        ]
        if manifests.is_manifest(file):
            if manifests.identity(file) in placed:
                continue
            placed.add(manifests.identity(file))
            copies = {
                one: layout.occupants.get(one, _ON_A_VOLUME)
                for one in manifests.copies(file, layout.listings)
            }
            own = [one for one, occupant in copies.items() if not is_litter(occupant)]
            # A volume's comes first, and a file before a link, which may lead to it.
            own.sort(key=lambda one: (not _is_on(plan.volumes, one), bool(copies[one].target)))
            # A loader that is told its files searches no directory, and so finds nothing twice.
            named = manifests.among(file, plan.named_manifests)
            paths = [*dict.fromkeys([*paths, *own, *named])] if named else own[:1] or paths
            yield from (Link(one, "", os.devnull) for one in copies if one not in paths)
        target = f"{driver_dir}/{file.path}" if file.is_mirrored() else _inside(driver_dir, file)
        yield from (Link(path, target, file.source) for path in paths)
        if file.interpreter not in ("", NATIVE.loader):
            # As on NixOS. The image's own loader will do, and knows the image's cache.
            yield Link(file.interpreter, NATIVE.loader)
    firmware = f"firmware/nvidia/{plan.version}"
    if "firmware" not in plan.without and any(f.path.startswith(firmware) for f in plan.view.files):
        yield Link(f"/lib/{firmware}", f"{driver_dir}/{firmware}")


def _is_on(volumes: Sequence[str], path: str) -> bool:
    return any(f"{path}/".startswith(f"{volume}/") for volume in volumes)


def _shadow_links(plan: Plan, layout: Layout, driver_dir: str) -> Iterator[Link]:
    """The host's files in the place of those that PATH or LD_LIBRARY_PATH would find first."""
    for shadow in layout.shadows:
        for file in plan.view.files:
            fits = shadow.flags == file.cache_flags or (
                shadow.flags is None and file.kind() == "lib"
            )
            if file.path == f"bin/{shadow.name}" or (shadow.name in file.names and fits):
                computes = "compute" in file.capabilities or file.is_mirrored()
                if not (computes and _is_meant(shadow.compat, plan)):
                    yield Link(shadow.path, _inside(driver_dir, file), file.source)
                break


def _is_meant(compat: CudaCompat | None, plan: Plan) -> bool:
    """Whoever puts a newer compat directory that can work on the path means it."""
    if not compat or not plan.compat_dir:
        return False
    # Those for a Jetson have no version in their names, and the older ones have no note either.
    is_mute = "compat" in compat.directory and not (compat.cuda or is_version(compat.version))
    return (is_mute and not is_version(plan.version)) or can_work(
        compat, plan.version, plan.gpus, plan.cuda
    )


def _placeholders(plan: Plan, driver_dir: str) -> Iterator[TextFile]:
    """So that NVIDIA's toolkit can start this root later. Where libnvidia-container wants a mount
    point, it takes a link only if that leads to a file with the mode of the host's."""
    for file in plan.view.files if driver_dir == DRIVER_DIR else ():
        if file.path.startswith("bin/"):
            yield TextFile(f"{driver_dir}/{file.path}", _NO_PROGRAM, file.mode)
        elif plan.version in file.path:
            yield TextFile(f"{driver_dir}/{file.path}", _NO_LIBRARY, file.mode)
    yield from (TextFile(mount.target, "{}\n") for mount in plan.mounts if mount.text)


def _search_path(layout: Layout, directories: list[str], stale: Sequence[str]) -> TextFile:
    if not layout.is_musl:
        return TextFile(LOADER_CONF, "\n".join([*directories, ""]))
    kept = [one for one in layout.musl_path if not one.startswith(tuple(stale))]
    return TextFile(MUSL_PATH_FILE, "\n".join([*directories, *kept, ""]))


def can_work(compat: CudaCompat | None, version: str, gpus: Sequence[Gpu], cuda: str = "") -> bool:
    """The image's libcuda wins only where it is newer than the host's, and can work."""
    if not compat or not any(name == "libcuda.so.1" for name, _ in compat.libraries):
        return False
    has_branch = is_version(version)
    theirs, ours = map(
        parse_version, (compat.version, version) if has_branch else (compat.cuda, cuda)
    )
    if not theirs or not ours:
        return False
    if not has_branch:
        return theirs > ours
    described = [f"{gpu.brand} {gpu.model}".lower() for gpu in gpus]
    if any(brand in text for text in described for brand in _CONSUMER_BRANDS):
        return False  # There it fails with CUDA error 804.
    if compat.branches is None:
        return theirs[0] > ours[0]
    return ours[0] in compat.branches and theirs > ours


def egl_mask(minors: Iterable[int | None]) -> int:
    return sum(1 << minor for minor in minors if minor is not None)


def application_profile(minors: Iterable[int | None]) -> str:
    """Hides the other GPUs from EGL. The driver's parser wants the mask as a bare hex literal."""
    mask = egl_mask(minors)
    profile = f'{{"name": "_container_", "settings": ["EGLVisibleDGPUDevices", {mask:#x}]}}'
    return f'{{"profiles": [{profile}], "rules": [{{"pattern": [], "profile": "_container_"}}]}}\n'
