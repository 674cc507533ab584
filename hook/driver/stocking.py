"""Filling the store. Every step can be cut short by a kill, and done again by the next start."""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from hook import files, jsonio, log, places
from hook.config import Config
from hook.driver import pruning, store
from hook.driver.discovery import Search
from hook.driver.store import DriverFile, Libraries, View
from hook.errors import UnavailableError, describe
from hook.image.confined import Root
from hook.linux import selinux
from hook.record import plain

_TEMPORARY = ".incoming"


def restock(
    config: Config, version: str, capabilities: Sequence[str] | None = None, force: bool = False
) -> Libraries | None:
    """Search the host again, and bring the store and its views up to date.

    With `capabilities`, also make that view. Without `force`, the work of another process that
    held the lock first is taken as it is.
    """
    stored_home, unstored_home = store.homes(config, version)
    if config.root not in ("", store.OPERATOR_ROOT) and not os.path.isdir(config.root):
        log.warning("config", f"the driver root {config.root} does not exist; correct `root`")
    if not _search(config, version)[0].files:
        return None  # Before anything is made: a host with no driver gets no store.
    if stored_home and not places.is_dry_run():
        try:
            with _locked(config.store):
                _check_usable(stored_home)
                current = None if force else store.read_current(config, version)
                if current and current.is_stored:
                    return current
                stocked = _stock(config, version, stored_home, capabilities)
                pruning.prune(config, version)
            files.remove(f"{unstored_home}/{store.MANIFEST}")
            return stocked
        except OSError as error:
            if not places.is_rootless():
                problem = f"the store cannot be used ({describe(error)})"
                log.warning("fallback", f"{problem}; the driver's files are mounted one by one")
    if places.writable(os.path.dirname(unstored_home)):
        with _locked(os.path.dirname(unstored_home)):
            return _stock(config, version, unstored_home, capabilities)
    libraries, _ = _search(config, version)
    would_store = bool(stored_home) and places.is_dry_run()
    home = stored_home if would_store else unstored_home
    return libraries.replace(cuda=_cuda_version(libraries), home=home, is_stored=would_store)


def build_view(config: Config, version: str, capabilities: Sequence[str]) -> View:
    libraries = store.read_current(config, version)
    if libraries and not places.is_dry_run():
        with suppress(OSError), _locked(os.path.dirname(libraries.home)):
            _make_view(libraries, capabilities)
    if not libraries or not store.is_whole(store.select(libraries, capabilities)):
        libraries = restock(config, version, capabilities, force=True)
    if libraries is None:
        raise UnavailableError(f"the files of driver {version} have just gone; try again")
    view = store.select(libraries, capabilities)
    if not places.is_dry_run() and not store.is_whole(view):
        raise UnavailableError(
            f"cannot prepare {view.directory}; make it writable, or set XDG_RUNTIME_DIR"
        )
    return view


@contextmanager
def _locked(directory: str) -> Iterator[None]:
    files.make_directories(directory)
    with files.lock(f"{directory}/{pruning.LOCK}"), files.Umask():
        yield


def _check_usable(home: str) -> None:
    if os.statvfs(os.path.dirname(home)).f_flag & os.ST_NOEXEC:
        raise OSError(errno.EACCES, "it is mounted noexec", os.path.dirname(home))
    if pruning.is_from_newer_release(home):
        raise OSError(errno.ENOTSUP, "a newer gpuhook wrote it", home)


def _search(config: Config, version: str) -> tuple[Libraries, dict[str, object]]:
    """The host's files over the retained ones. No files at all unless NVML is among them."""
    nvml = f"lib/{store.NVML}.so.{version}"
    stored_home = store.homes(config, version)[0]
    stamps: dict[str, object] = {}
    installed: dict[str, DriverFile] = {}
    found_in = ""
    for root in store.roots(config):
        stamps[root] = store.stamp(root)
        if nvml in (found := _files_under(root, config, version, stamps)):
            installed, found_in = found, root
            break
    retained = _files_under(f"{stored_home}/files", config, version, {}) if stored_home else {}
    merged = dict(retained)
    for path, file in installed.items():
        # In the middle of an upgrade, nvidia-smi may already be the next driver's.
        is_program = path.startswith("bin/") and path in retained
        if (
            not is_program
            or _is_same(file.source, retained[path].source)
            or _mentions(file.source, version)
        ):
            merged[path] = file
    previous = files.read_document(f"{stored_home}/{store.MANIFEST}", store.FORMAT) or {}
    root = found_in or str(previous.get("root") or store.roots(config)[0])
    chosen = tuple(merged[path] for path in sorted(merged)) if nvml in merged else ()
    return Libraries(version, root, "", chosen, "", False, bool(found_in)), stamps


def _files_under(
    path: str, config: Config, version: str, stamps: dict[str, object]
) -> dict[str, DriverFile]:
    try:
        root = Root(path)
    except OSError:
        return {}
    with root:
        search = Search(root, config.ldcache)
        found = {file.path: file for file in search.files(version)}
    stamps.update({**search.stamps, **stamps})
    return found


def _mentions(path: str, version: str) -> bool:
    with suppress(OSError):
        return version.encode() in files.read(path, 64 * files.MIB)
    return False


def _stock(
    config: Config, version: str, home: str, capabilities: Sequence[str] | None
) -> Libraries | None:
    libraries, stamps = _search(config, version)
    if not libraries.files:
        return None
    is_stored = home == store.homes(config, version)[0]
    _make_directories(home)
    if is_stored:
        libraries = libraries.replace(files=_retain(libraries.files, home))
    libraries = libraries.replace(cuda=_cuda_version(libraries), home=home, is_stored=is_stored)
    if libraries.source_of("libcuda") and not libraries.cuda:
        # NVIDIA_REQUIRE_CUDA goes unjudged meanwhile, so the next start asks again.
        stamps[home] = "never current"
    for name in files.list_directory(f"{home}/views"):
        _make_view(libraries, [] if name == "none" else name.split("+"))
    if capabilities is not None:
        _make_view(libraries, capabilities)
    manifest = {
        "format": store.FORMAT,
        "settings": store.search_settings(config),
        "stamps": stamps,
        "root": libraries.root,
        "cuda": libraries.cuda,
        "stored": is_stored,
        "installed": libraries.is_installed,
        "files": [list(plain(file).values()) for file in libraries.files],
    }
    for name in files.list_directory(home):
        if name.endswith(".tmp"):
            files.remove(f"{home}/{name}")  # Of a process that was killed just here.
    files.write_atomic(f"{home}/{store.MANIFEST}", jsonio.dumps(manifest))
    return libraries


def _cuda_version(libraries: Libraries) -> str:
    if not (libcuda := libraries.source_of("libcuda")):
        return ""
    import ctypes_nvml

    try:
        return ctypes_nvml.cuda_version(libcuda)
    except ctypes_nvml.NvmlError as error:
        log.warning("fallback", f"{libcuda} did not tell its CUDA version: {error}")
        return ""


def _retain(driver_files: Sequence[DriverFile], home: str) -> list[DriverFile]:
    """Bring the files into the store. If it fills up, what was added is taken out again."""
    added = []
    kept = []
    try:
        for file in driver_files:
            target = f"{home}/files/{file.path}"
            if not os.path.lexists(target):
                added.append(target)
            if not _is_same(file.source, target):
                # An installer may write over an unversioned file in place, through a hard link.
                _bring(file.source, target, home, may_link=os.path.basename(home) in file.path)
            kept.append(file.replace(source=target, size=os.stat(target).st_size))
    except OSError:
        for path in (*added, f"{home}/{_TEMPORARY}"):
            files.remove(path)
        raise
    return kept


def _is_same(source: str, target: str) -> bool:
    if not os.path.exists(target):
        return False
    one, other = os.stat(source), os.stat(target)
    return (one.st_size, one.st_mtime_ns) == (other.st_size, other.st_mtime_ns)


def _bring(source: str, target: str, home: str, may_link: bool) -> None:
    temporary = f"{home}/{_TEMPORARY}"
    files.remove(temporary)
    _make_directories(os.path.dirname(target))
    status = os.stat(source)
    if may_link and status.st_mode & stat.S_IROTH:
        with suppress(OSError):
            os.link(source, temporary)
    if not os.path.exists(temporary):
        # Under our umask of 0, copyfile would make a file that anyone could open for writing.
        os.close(os.open(temporary, os.O_CREAT | os.O_EXCL, 0o600))
        shutil.copyfile(source, temporary)
        os.chmod(temporary, 0o755 if status.st_mode & stat.S_IXUSR else 0o644)
        os.utime(temporary, ns=(status.st_atime_ns, status.st_mtime_ns))
        selinux.share(temporary)
        with files.Descriptor(os.open(temporary, os.O_RDONLY)) as fd:
            os.fsync(fd)  # After an upgrade and a power cut, there is no other copy.
    os.rename(temporary, target)


def _make_view(libraries: Libraries, capabilities: Sequence[str]) -> None:
    """In place, since running containers have the directory mounted."""
    view = store.select(libraries, capabilities)
    temporary = f"{libraries.home}/{_TEMPORARY}"
    files.remove(temporary)
    _make_directories(view.directory)
    for file in view.files:
        path = f"{view.directory}/{file.path}"
        folder, name = os.path.split(path)
        _make_directories(folder)
        if not view.is_stored:
            os.close(os.open(path, os.O_CREAT, 0o644))
        elif not os.path.exists(path) or not os.path.samefile(file.source, path):
            os.link(file.source, temporary)
            os.rename(temporary, path)
        # The soname goes last: `store.is_whole` takes it as the sign that the rest is there.
        for alias in reversed(file.names):
            if alias != name and not os.path.exists(f"{folder}/{alias}"):
                os.symlink(name, temporary)
                selinux.share(temporary)
                os.rename(temporary, f"{folder}/{alias}")


def _make_directories(path: str) -> None:
    if not os.path.isdir(path):
        _make_directories(os.path.dirname(path))
        os.mkdir(path, 0o755)
        selinux.share(path)
