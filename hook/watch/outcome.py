"""What one round found and did. It is the JSON of `gpuhook watch --once`."""

from collections.abc import Sequence

from hook.record import Record

# The driver's states are hook.driver.state's, which the idle process has no need to load.
UNKNOWN = "unknown"
USABLE = ("ready", "degraded")
STATES = (*USABLE, "loading", "unloading", "absent", "mismatched", UNKNOWN)


class Outcome(Record):
    state: str = UNKNOWN
    message: str = ""
    version: str = ""
    gpus: int = 0
    faulty_gpus: int = 0
    # The ids of the containers that were repaired, and of those whose GPUs still do not work.
    repaired: Sequence[str] = ()
    unrepaired: Sequence[str] = ()
    errors: Sequence[str] = ()
