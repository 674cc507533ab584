"""The driver's named state."""

from __future__ import annotations

from hook.errors import UnavailableError
from hook.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hook.driver.store.manifest import DriverFiles

READY = "ready"
LOADING = "loading"
UNLOADING = "unloading"
ABSENT = "absent"
MISMATCHED = "mismatched"
# Ready, but with a faulty GPU or without NVML. Only the inventory can tell.
DEGRADED = "degraded"


class State(Record):
    name: str
    cause: str
    remedy: str = ""
    # Of the loaded module.
    version: str = ""
    files: DriverFiles | None = None
    # Whether waiting may help.
    is_transient: bool = False
    # The module that we may load to help.
    loadable: str = ""

    @property
    def message(self) -> str:
        return UnavailableError(self.cause, self.remedy).message
