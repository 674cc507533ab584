"""What the hooks in NVIDIA's own specs do. They run in the container's namespaces, before it is
confined to its root, and after the runtime has mounted the driver's files one by one."""

from __future__ import annotations

import os
import stat

from hook import files, log
from hook.apply import procfs
from hook.apply import root as root_writer
from hook.config.settings import COMPAT_DIR
from hook.driver import kernel
from hook.driver.gpus import cache
from hook.driver.gpus.inventory import Gpu
from hook.errors import InputError, quote
from hook.image import layout, ldcache
from hook.image.compat import read_compat
from hook.image.confined import Root
from hook.image.elf import Elf
from hook.image.root import Image
from hook.linux import descriptors
from hook.plan.root import DRIVER_DIR, PROFILE, application_profile, can_work

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

LOADER_CONF = "/etc/ld.so.conf.d/00-nvcr-gpuhook.conf"
COMPAT_CONF = "/etc/ld.so.conf.d/00-compat-gpuhook.conf"


def create_symlinks(image: Image, links: Sequence[str]) -> None:
    pairs = [link.split("::") for link in links]
    for link, pair in zip(links, pairs, strict=True):
        if len(pair) != 2 or not all(pair):
            raise InputError(f"--link is {quote(link)}", "write it as TARGET::LINK")
    for target, path in pairs:
        _link(image, os.path.join("/", path), target)


def update_ldcache(image: Image, folders: Sequence[str]) -> None:
    """What ldconfig would do for the libraries that were mounted into these folders."""
    folders = [os.path.join("/", folder) for folder in folders]
    chosen = image.read(COMPAT_CONF, 4096) if image.status(COMPAT_CONF) else b""
    found = layout.inspect(image, compat_dir=os.fsdecode(chosen).strip() or COMPAT_DIR)
    entries = {
        (entry.name, entry.flags): entry
        for folder in reversed(folders)
        for entry in _register(image, folder)
    }
    if found.compat and chosen:
        for name, flags in found.compat.libraries:
            entries[name, flags] = ldcache.Entry(name, f"{found.compat.directory}/{name}", flags)
    image.write(LOADER_CONF, os.fsencode("".join(f"{folder}\n" for folder in folders)))
    stale = [DRIVER_DIR, COMPAT_DIR, *([found.compat.directory] if found.compat else [])]
    merged = root_writer.merged_cache(root_writer.read_cache(image), [*entries.values()], (), stale)
    image.write(ldcache.PATH, merged)
    if found.is_musl:
        listed = dict.fromkeys([*folders, *found.musl_path])
        image.write(layout.MUSL_PATH_FILE, os.fsencode("\n".join([*listed, ""])))


def known_gpus() -> Sequence[Gpu]:
    """With no NVML call: NVIDIA's spec starts containers without one."""
    if known := cache.read(migs=False):
        return known.gpus
    from hook.driver.gpus import procfs as gpus_procfs

    return gpus_procfs.gpus()


def enable_cuda_compat(
    image: Image, directory: str, version: str, cuda: str, gpus: Sequence[Gpu], is_allowed: bool
) -> None:
    """`gpus` are the host's. Those whose nodes the container has are the ones that count."""
    minors = _minors(image)
    own = [gpu for gpu in gpus if gpu.minor in minors] or gpus
    compat = read_compat(image, directory)
    # A Jetson's spec gives only the version of CUDA.
    version = version or ("" if cuda else kernel.module_version())
    if is_allowed and compat and can_work(compat, version, own, cuda):
        image.write(COMPAT_CONF, os.fsencode(f"{compat.directory}\n"))
    elif image.status(COMPAT_CONF):
        # From a start under an older driver.
        parent, name = image.place(COMPAT_CONF)
        os.unlink(name, dir_fd=parent)


def update_application_profile(image: Image) -> None:
    image.write(PROFILE, application_profile(_minors(image)).encode())


def disable_device_node_modification(image: Image) -> None:
    trees = [f"gpus/{bus_id}" for bus_id in kernel.bus_ids()]
    masks = procfs.read_masks([*trees, "capabilities"])
    if masks.copies["params"]:
        procfs.cover(image, masks, lambda path: files.Descriptor(os.open(path, os.O_PATH)), "")


def chmod(image: Image, mode: str, paths: Sequence[str]) -> None:
    if not mode or len(mode) > 4 or mode.strip("01234567"):
        raise InputError(f"--mode is {quote(mode)}", "write it in octal, as 755")
    for path in paths:
        try:
            with image.open(os.path.join("/", path)) as fd:
                os.chmod(f"fd/{fd}", int(mode, 8), dir_fd=descriptors.own_proc())
        except OSError as error:
            if error.errno not in root_writer.IN_THE_WAY:
                raise


def _minors(image: Image) -> list[int]:
    numbers = [name.removeprefix("nvidia") for name in image.peek("/dev", 4096)]
    return [int(one) for one in numbers if one.isdecimal() and len(one) <= 3]


def _link(image: Image, path: str, target: str) -> None:
    try:
        image.symlink(path, target)
    except OSError as error:
        if error.errno not in root_writer.IN_THE_WAY:
            raise
        log.to_stderr(f"nvidia-cdi-hook: warning: could not link {path}: {error.strerror}")


def _register(image: Image, folder: str) -> list[ldcache.Entry]:
    """Make the soname links of the mounted libraries, and return their cache entries."""
    image_mount = descriptors.mount_id(image.fd)
    libraries: dict[tuple[int, int], int] = {}
    entries = []
    # Unlike `image`, this reads across mounts. It is still confined to the root.
    with Root(f"/proc/self/fd/{image.fd}") as root:
        names = [name for name in root.names(folder) if name.startswith("lib") and ".so" in name]
        for name in names:
            try:
                with root.open(f"{folder}/.") as parent:
                    if not stat.S_ISREG(os.lstat(name, dir_fd=parent).st_mode):
                        continue
                with root.open_file(f"{folder}/{name}") as fd:
                    if descriptors.mount_id(fd) == image_mount:
                        continue
                    elf = Elf(fd)
                    soname, flags = elf.soname() or name, elf.cache_flags()
                    identity = descriptors.identity(os.fstat(fd))
            except (OSError, ValueError):
                continue
            if flags and soname.startswith("lib") and "/" not in soname:
                libraries[identity] = flags
                if soname != name:
                    _link(image, f"{folder}/{soname}", name)
                entries.append(ldcache.Entry(soname, f"{folder}/{soname}", flags))
        for name in names:
            status = root.status(f"{folder}/{name}") if name.endswith(".so") else None
            if status and (flags := libraries.get(descriptors.identity(status))):
                entries.append(ldcache.Entry(name, f"{folder}/{name}", flags))
    return entries
