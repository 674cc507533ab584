"""Dropping driver versions from the store once nothing can need them."""

import os
import shutil

from hook import files, jsonio, log
from hook.config import Config
from hook.driver.store import manifest, search
from hook.linux import processes

LOCK = ".lock"


def prune(config: Config, loaded: str) -> list[str]:
    """Keep what is loaded, installed or mounted. The caller holds the store's `LOCK`."""
    unneeded = {*filter(manifest.is_home, files.list_directory(config.store))} - {loaded}
    for root in manifest.roots(config) if unneeded else ():
        unneeded -= {*search.installed_versions(root, config)}
    dropped = []
    for version in sorted(unneeded - _mounted(unneeded)):
        home = f"{config.store}/{version}"
        if _is_ours(home) and not is_from_newer_release(home):
            files.remove(f"{home}/{manifest.MANIFEST}")
            shutil.rmtree(home, ignore_errors=True)
            log.event("info", "store", f"dropped driver {version} from the store")
            dropped.append(version)
    return dropped


def is_from_newer_release(home: str) -> bool:
    try:
        return bool(
            jsonio.loads(files.read(f"{home}/{manifest.MANIFEST}"))["format"] > manifest.FORMAT
        )
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _is_ours(home: str) -> bool:
    """`store` may have been set to a directory that holds other things too."""
    names = {name for name in files.list_directory(home) if not name.startswith(".")}
    return names <= {manifest.MANIFEST, "files", "views"}


def _mounted(versions: set[str]) -> set[str]:
    mounted = set()
    namespaces = set()
    for pid in processes.pids() if versions else ():
        try:
            namespace = os.readlink(f"/proc/{pid}/ns/mnt")
        except OSError:
            continue
        if namespace not in namespaces and (table := files.read_text(f"/proc/{pid}/mountinfo")):
            namespaces.add(namespace)
            mounted |= {version for version in versions if f"/{version}/views/" in table}
    return mounted
