"""Who installed the loaded driver: the host, or a driver container."""

from hook import files
from hook.config import Config
from hook.driver.store import manifest, search

HOST, CONTAINER, UNKNOWN = "host", "container", "unknown"


def of(config: Config, version: str) -> str:
    """Whoever has the libraries of that version, or had them when the store took them in."""
    for root in dict.fromkeys(("/", *manifest.roots(config))):
        if version in search.installed_versions(root, config):
            return HOST if root == "/" else CONTAINER
    for home in filter(None, manifest.homes(config, version)):
        document = files.read_document(f"{home}/{manifest.MANIFEST}", manifest.FORMAT) or {}
        if document.get("root"):
            return HOST if document["root"] == "/" else CONTAINER
    # The host's packages were upgraded under its module, before the store had seen them.
    return HOST if search.installed_versions("/", config) else UNKNOWN
