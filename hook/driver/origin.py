"""Who installed the driver: the host, or a driver container."""

import os
import re

from hook import files
from hook.config import Config
from hook.driver.store import manifest, search

HOST, CONTAINER, UNKNOWN = "host", "container", "unknown"
_MODULE_TREES = ("/lib/modules", "/run/booted-system/kernel-modules/lib/modules")
# Debian names the module for its flavour, and Ubuntu's old packages for its branch.
_MODULE = re.compile(
    r"(?:^|/)nvidia(?:[-_](?:current|tesla|legacy|open|\d+\w*))*\.ko(?:\.\w+)?:", re.MULTILINE
)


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


def is_surely_the_hosts(config: Config, version: str) -> bool:
    """Where a driver container may have loaded it, stray libraries on the host prove nothing."""
    if version in search.installed_versions(manifest.OPERATOR_ROOT, config):
        return host_can_load(config, version)
    is_upgraded = bool(module_files()) and of(config, version) == HOST
    return is_upgraded or version in search.installed_versions("/", config)


def host_can_load(config: Config, version: str = "") -> bool:
    """Whether the host has a whole driver, of that version if one is given.

    Libraries alone are none: other packages pull them in, and a new kernel may have no module.
    """
    installed = search.installed_versions("/", config)
    if not (version in installed if version else installed):
        return False
    return bool(module_files())


def module_files() -> list[str]:
    """The nvidia modules that are built for the running kernel."""
    homes = [f"{tree}/{os.uname().release}" for tree in _MODULE_TREES]
    return [
        os.path.join(home, line.partition(":")[0])
        for home in homes
        for line in files.read_text(f"{home}/modules.dep").split("\n")
        if lists_the_module(line)
    ]


def lists_the_module(modules_dep: str) -> bool:
    return _MODULE.search(modules_dep) is not None
