"""The files of one version of the ordinary driver, from the host and from the store."""

from contextlib import suppress

from hook import files
from hook.config import Config
from hook.driver.store import manifest, verify
from hook.driver.store.manifest import DriverFile, DriverFiles, Stamps
from hook.driver.store.search import Search
from hook.image.confined import Root


def search(config: Config, version: str) -> tuple[DriverFiles, Stamps]:
    """The host's files over the retained ones. No files at all unless NVML is among them."""
    nvml = f"lib/{manifest.NVML}.so.{version}"
    stored_home = manifest.homes(config, version)[0]
    stamps: Stamps = {}
    installed: dict[str, DriverFile] = {}
    found_in = ""
    for root in manifest.roots(config):
        if root != "/":  # A driver container mounts it, or fills it.
            stamps[root] = manifest.stamp(root)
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
            or verify.is_same(file.source, retained[path].source)
            or _mentions(file.source, version)
        ):
            merged[path] = file
    previous = files.read_document(f"{stored_home}/{manifest.MANIFEST}", manifest.FORMAT) or {}
    root = found_in or str(previous.get("root") or manifest.roots(config)[0])
    chosen = tuple(merged[path] for path in sorted(merged)) if nvml in merged else ()
    return DriverFiles(version, root, "", chosen, "", False, bool(found_in)), stamps


def _files_under(path: str, config: Config, version: str, stamps: Stamps) -> dict[str, DriverFile]:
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
