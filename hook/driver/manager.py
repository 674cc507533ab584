"""Who installed the loaded driver: the host, or a driver container."""

from __future__ import annotations

from hook import files
from hook.config import Config
from hook.driver import discovery, store

HOST, CONTAINER, UNKNOWN = "host", "container", "unknown"


def of(config: Config, version: str) -> str:
    """Whoever has the libraries of that version, or had them when the store took them in."""
    for root in dict.fromkeys(("/", *store.roots(config))):
        if version in discovery.installed_versions(root, config):
            return HOST if root == "/" else CONTAINER
    for home in filter(None, store.homes(config, version)):
        manifest = files.read_document(f"{home}/{store.MANIFEST}", store.FORMAT) or {}
        if manifest.get("root"):
            return HOST if manifest["root"] == "/" else CONTAINER
    # The host's packages were upgraded under its module, before the store had seen them.
    return HOST if discovery.installed_versions("/", config) else UNKNOWN
