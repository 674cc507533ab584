"""Filling the store. Every step can be cut short by a kill, and done again by the next start."""

import errno
import glob
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from hook import files, jsonio, log, paths
from hook.config import Config
from hook.driver.store import firmware, manifest, prune, verify
from hook.driver.store.manifest import DriverFile, DriverFiles, Stamps
from hook.errors import UnavailableError, describe
from hook.linux import selinux
from hook.record import plain

# A platform's way to find the files of a version.
Search = Callable[[Config, str], tuple[DriverFiles, Stamps]]

_DRAFT = ".incoming"
# Then a start does without the store. Filling one by copying takes a few seconds.
_LOCK_SECONDS = 10
# In the words of the loader, which has no codes for them.
_SIGNS_OF_DAMAGE = ("ELF", "ET_DYN", "file too short", "Segmentation fault", "Bus error")


def restock(
    config: Config,
    version: str,
    search: Search,
    capabilities: Sequence[str] | None = None,
    force: bool = False,
) -> DriverFiles | None:
    """Search the host again, and bring the store and its views up to date.

    With `capabilities`, also make that view. Without `force`, the work of another process that
    held the lock first is taken as it is.
    """
    stored_home, unstored_home = manifest.homes(config, version)
    if config.root not in ("", manifest.OPERATOR_ROOT) and not os.path.isdir(config.root):
        log.warning("config", f"the driver root {config.root} does not exist; correct `root`")
    found, _ = search(config, version)
    if not found.files:
        return None  # Before anything is made: a host with no driver gets no store.
    if stored_home and found.is_keepable:
        try:
            with _locked(config.store):
                _check_usable(stored_home)
                current = None if force else manifest.read_current(config, version)
                if current and current.is_stored:
                    return current
                # First, for there may be room for only one version.
                prune.prune(config, version)
                stocked = _stock(config, version, search, stored_home, capabilities)
            files.remove(f"{unstored_home}/{manifest.MANIFEST}")
            return stocked
        except OSError as error:
            if not paths.is_rootless():
                problem = f"the store cannot be used ({describe(error)})"
                log.warning("fallback", f"{problem}; the driver's files are mounted one by one")
    if paths.writable(os.path.dirname(unstored_home)):
        try:
            with _locked(os.path.dirname(unstored_home)):
                return _stock(config, version, search, unstored_home, capabilities)
        except TimeoutError as error:
            raise UnavailableError(f"{error.filename}: {error.strerror}") from None
    unstored = preview(config, version, search)
    return unstored and unstored.replace(home="", is_stored=False)


def preview(config: Config, version: str, search: Search) -> DriverFiles | None:
    """What `restock` would give, with nothing written."""
    found, _ = search(config, version)
    if not found.files:
        return None
    stored_home, unstored_home = manifest.homes(config, version)
    is_stored = bool(stored_home) and found.is_keepable
    home = stored_home if is_stored else unstored_home
    return _with_cuda(found).replace(home=home, is_stored=is_stored)


def build_view(
    config: Config, version: str, search: Search, capabilities: Sequence[str]
) -> DriverFiles:
    driver_files = manifest.read_current(config, version)
    if driver_files:
        with suppress(OSError), _locked(os.path.dirname(driver_files.home), seconds=1):
            _make_view(driver_files, capabilities)
        has_no_place = paths.is_rootless() and not paths.writable(paths.run_dir())
        if has_no_place and all(os.path.exists(file.source) for file in driver_files.files):
            return driver_files.replace(home="", is_stored=False)
    if not driver_files or not manifest.is_whole(driver_files.view(capabilities)):
        driver_files = restock(config, version, search, capabilities, force=True)
    if driver_files is None:
        raise UnavailableError(f"the files of driver {version} have just gone", "try again")
    view = driver_files.view(capabilities)
    if view.directory and not manifest.is_whole(view):
        raise UnavailableError(
            f"cannot prepare {view.directory}", "make it writable, or set XDG_RUNTIME_DIR"
        )
    return driver_files


def mend(config: Config, found: DriverFiles, search: Search) -> tuple[DriverFiles, list[str]]:
    """Read every file, and bring in again those that are damaged. Also returns what was done."""
    found = restock(config, found.version, search, force=True) or found
    notes = []
    for file in [file for file, is_sound in verify.examine(found) if not is_sound]:
        outcome = "is left out" if verify.is_only_copy(file) else "has been copied again"
        with suppress(OSError), _locked(config.store):
            os.unlink(file.source)
            _take_out_of_views(found.home, file.path)
            notes.append(f"{file.path} was damaged in the store, and {outcome}")
            log.event("warning", "store", notes[-1])
    if notes and not (mended := restock(config, found.version, search, force=True)):
        raise UnavailableError(notes[0], f"reinstall {found.version}, or reboot")
    found = mended if notes and mended else found
    with suppress(OSError):
        if found.is_stored:
            verify.record(found)
    return found, notes


def _take_out_of_views(home: str, path: str) -> bool:
    copies = glob.glob(f"{glob.escape(home)}/views/*/{glob.escape(path)}")
    for copy in copies:
        os.unlink(copy)
    return bool(copies)


def tidy(config: Config, loaded: str) -> list[str]:
    """Drop the versions that nothing needs, unless the store is busy or read-only."""
    with suppress(OSError), _locked(config.store):
        return prune.prune(config, loaded)
    return []


@contextmanager
def _locked(directory: str, seconds: float = _LOCK_SECONDS) -> Iterator[None]:
    files.make_directories(directory)
    with files.lock(f"{directory}/{prune.LOCK}", seconds=seconds), files.Umask():
        yield


def _check_usable(home: str) -> None:
    if os.statvfs(os.path.dirname(home)).f_flag & os.ST_NOEXEC:
        raise OSError(errno.EACCES, "it is mounted noexec", os.path.dirname(home))
    if prune.is_from_newer_release(home):
        raise OSError(errno.ENOTSUP, "a newer gpuhook wrote it", home)


def _stock(
    config: Config, version: str, search: Search, home: str, capabilities: Sequence[str] | None
) -> DriverFiles | None:
    driver_files, stamps = search(config, version)
    if not driver_files.files:
        return None
    is_stored = home == manifest.homes(config, version)[0]
    _make_directories(home)
    if is_stored:
        driver_files = driver_files.replace(files=_retain(driver_files.files, home))
    for source in filter(None, map(driver_files.source_of, (manifest.NVML, "libcuda"))):
        if not manifest.can_load(source):
            raise UnavailableError(f"{source} is on a noexec mount", "mount that with exec")
    earlier = files.read_document(f"{home}/{manifest.MANIFEST}", manifest.FORMAT) or {}
    # Most searches follow the install of some other package.
    libcuda = manifest.stamp(driver_files.source_of("libcuda"))
    if earlier.get("cuda") and earlier.get("libcuda") == libcuda:
        driver_files = driver_files.replace(cuda=str(earlier["cuda"]))
    else:
        driver_files = _with_cuda(driver_files)
    driver_files = driver_files.replace(home=home, is_stored=is_stored)
    for path in {row[0] for row in earlier.get("files", ())} - {
        one.path for one in driver_files.files
    }:
        if _take_out_of_views(home, path) and is_stored and not path.startswith(manifest.MIRROR):
            log.warning(
                "store", f"{path} is damaged, and is left out; reinstall {version}, or reboot"
            )
    if not paths.is_rootless():
        firmware.provide(driver_files)
        linked = f"{firmware.UPDATES}/nvidia/{version}"
        stamps[linked] = manifest.stamp(linked)
    if driver_files.source_of("libcuda") and not driver_files.cuda:
        # NVIDIA_REQUIRE_CUDA goes unjudged meanwhile, so the next start asks again.
        stamps[home] = "never current"
    for name in files.list_directory(f"{home}/views"):
        _make_view(driver_files, [] if name == "none" else name.split("+"))
    if capabilities is not None:
        _make_view(driver_files, capabilities)
    document = {
        "format": manifest.FORMAT,
        "settings": manifest.search_settings(config),
        "stamps": stamps,
        "root": driver_files.root,
        "cuda": driver_files.cuda,
        "libcuda": libcuda,
        "stored": is_stored,
        "installed": driver_files.is_installed,
        "keepable": driver_files.is_keepable,
        "links": driver_files.links,
        "files": [list(plain(file).values()) for file in driver_files.files],
    }
    for name in files.list_directory(home):
        if name.endswith(".tmp"):
            files.remove(f"{home}/{name}")  # Of a process that was killed just here.
    files.write_atomic(f"{home}/{manifest.MANIFEST}", jsonio.dumps(document))
    return driver_files


def _with_cuda(driver_files: DriverFiles) -> DriverFiles:
    """With the version that libcuda tells, or without a libcuda that is too damaged to load."""
    if not (libcuda := driver_files.source_of("libcuda")):
        return driver_files
    import ctypes_nvml

    try:
        return driver_files.replace(cuda=ctypes_nvml.cuda_version(libcuda))
    except ctypes_nvml.NvmlError as error:
        log.warning("fallback", f"{libcuda} did not tell its CUDA version: {error}")
        if not any(word in str(error) for word in _SIGNS_OF_DAMAGE):
            return driver_files
    return driver_files.replace(files=[one for one in driver_files.files if one.source != libcuda])


def _retain(driver_files: Sequence[DriverFile], home: str) -> list[DriverFile]:
    """Bring the files into the store. If it fills up, what was added is taken out again."""
    added = []
    kept = []
    try:
        for file in driver_files:
            target = f"{home}/files/{file.path}"
            if not os.path.lexists(target):
                added.append(target)
            if not verify.is_same(file.source, target):
                files.remove(f"{home}/{verify.CHECKSUMS}")
                # An installer may write over an unversioned file in place, through a hard link.
                _bring(
                    file, target, home, file.is_mirrored() or os.path.basename(home) in file.path
                )
            kept.append(file.replace(source=target, size=os.stat(target).st_size))
    except OSError:
        for path in added:
            files.remove(path)
        raise
    return kept


def _bring(file: DriverFile, target: str, home: str, may_link: bool) -> None:
    _make_directories(os.path.dirname(target))
    source, status = file.source, os.stat(file.source)
    mode = 0o755 if status.st_mode & stat.S_IXUSR else 0o644
    if file.is_mirrored():
        mode &= file.mode  # A list can name any file of the host's, also a private one.
    # A link would keep a setuid program within reach after its package has gone.
    is_plain = file.mode & stat.S_IROTH and not status.st_mode & (stat.S_ISUID | stat.S_ISGID)
    with _replacing(target, home) as draft:
        if may_link and is_plain:
            with suppress(OSError):
                os.link(source, draft)
                return
        # Under our umask of 0, copyfile would make a file that anyone could open for writing.
        with files.create(draft, 0o600) as fd:
            shutil.copyfile(source, draft)
            if not mode & stat.S_IROTH and not paths.is_rootless():
                os.chown(draft, -1, status.st_gid)
            os.chmod(draft, mode)
            os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
            selinux.share(draft)
            os.fsync(fd)  # After an upgrade and a power cut, there is no other copy.


def _replacing(path: str, home: str) -> files.Replacement:
    return files.Replacement(path, draft=f"{home}/{_DRAFT}")


def _make_view(driver_files: DriverFiles, capabilities: Sequence[str]) -> None:
    """In place, since running containers have the directory mounted."""
    view = driver_files.view(capabilities)
    files.remove(f"{driver_files.home}/{_DRAFT}")
    _make_directories(view.directory)
    for file in view.files:
        path = f"{view.directory}/{file.path}"
        folder, name = os.path.split(path)
        _make_directories(folder)
        if not view.is_stored:
            os.close(os.open(path, os.O_CREAT, 0o644))
        elif not os.path.exists(path) or not os.path.samefile(file.source, path):
            with _replacing(path, driver_files.home) as draft:
                os.link(file.source, draft)
        # The soname goes last: `manifest.is_whole` takes it as the sign that the rest is there.
        for alias in reversed(file.names):
            if alias != name and os.path.realpath(f"{folder}/{alias}") != os.path.realpath(path):
                with _replacing(f"{folder}/{alias}", driver_files.home) as draft:
                    os.symlink(name, draft)
                    selinux.share(draft)


def _make_directories(path: str) -> None:
    if not os.path.isdir(path):
        _make_directories(os.path.dirname(path))
        os.mkdir(path, 0o755)
        selinux.share(path)
