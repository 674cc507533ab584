"""The store: each driver version's files, kept ready to mount and safe from package upgrades.

    <store>/<version>/manifest.json
    <store>/<version>/files/{lib,lib32,bin,share,firmware,host}/
    <store>/<version>/views/<capabilities>/    the same layout, with the soname links

Without a store, the same tree lies in the run directory with empty files, and the real ones are
mounted on them. With no run directory either, the host has no tree, and each container gets one
of its own. A warm start only reads the `manifest`; `build` writes.
"""

from __future__ import annotations

from hook.driver.store import manifest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.config import Config
    from hook.driver.store.build import Search
    from hook.driver.store.manifest import DriverFiles


def find(config: Config, version: str, read_only: bool, search: Search) -> DriverFiles | None:
    """The files that match the module, or None when neither the host nor the store has them."""
    if current := manifest.read_current(config, version):
        return current
    from hook.driver.store import build

    return (build.preview if read_only else build.restock)(config, version, search)


def with_view(
    config: Config, found: DriverFiles, capabilities: Sequence[str], search: Search
) -> DriverFiles:
    """The files, once the directory for these capabilities is made or mended."""
    if not found.home or manifest.is_whole(found.view(capabilities)):
        return found
    from hook.driver.store import build

    return build.build_view(config, found.version, search, capabilities)
