"""The kinds of host that NVIDIA's driver runs on. Each is a module that gives the same facts."""

from __future__ import annotations

import os

from hook import files
from hook.driver.platforms import discrete
from hook.errors import InputError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Protocol

    from hook.config import Config
    from hook.driver.facts import Devices, Driver, Wanted
    from hook.driver.gpus.inventory import Inventory, Need
    from hook.driver.state import State
    from hook.driver.store.manifest import DriverFiles, Stamps

    class Platform(Protocol):
        # In JSON, and after "on" in a sentence.
        NAME: str
        TITLE: str

        def version(self, config: Config, /) -> str:
            """Of the driver that is running, or ""."""

        def observe(self, config: Config, capabilities: Sequence[str], read_only: bool, /) -> State:
            """This stocks the store when it must, unless `read_only`."""

        def search(self, config: Config, version: str, /) -> tuple[DriverFiles, Stamps]:
            """For the store."""

        def gpus(
            self, config: Config, found: DriverFiles, need: Need, read_only: bool, end: float, /
        ) -> Inventory | None:
            """None when the driver changed meanwhile. `end` is a time.monotonic() value."""

        def devices(self, config: Config, driver: Driver, wanted: Wanted, /) -> Devices: ...


def current(config: Config) -> Platform:
    """An ordinary host pays three failed look-ups for this."""
    if os.path.exists("/dev/dxg") and not discrete.version(config):
        from hook.driver.platforms import wsl

        return wsl
    if (
        config.mode == "csv"
        or os.path.exists("/etc/nv_tegra_release")
        or files.read_text("/sys/devices/soc0/family").lower().startswith("tegra")
    ):
        from hook.driver.platforms import tegra

        if config.mode == "csv" or tegra.is_in_use(config):
            return tegra
    return discrete


def observe(config: Config, capabilities: Sequence[str] = (), read_only: bool = False) -> State:
    return current(config).observe(config, capabilities, read_only)


def is_discrete(config: Config) -> bool:
    return current(config) is discrete


def require_discrete(config: Config, command: str, remedy: str = "") -> None:
    if (platform := current(config)) is not discrete:
        raise InputError(
            f"{command} has no meaning on {platform.TITLE}, where the driver comes with the system",
            remedy or "update the system for another driver",
        )
