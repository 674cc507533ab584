"""The variables that the operator gives its driver manager, read as Go reads them."""

import math
import re
from collections.abc import Mapping

from hook.driver import kernel
from hook.errors import InputError, quote
from hook.record import Record
from hook.upgrade import decision
from hook.upgrade.decision import Options

# With no limit, GPUHOOK_FORCE would never act.
FORCE_AFTER_SECONDS = 300.0
_REMEDY = "correct it in the operator's driver.manager.env"
_TRUE, _FALSE = ("1", "t", "true", "y", "yes", "on"), ("", "0", "f", "false", "n", "no", "off")
_UNITS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3}
_UNITS |= {"s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_TERM = re.compile(f"({_NUMBER})({'|'.join(_UNITS)})")
_LONGEST_DURATION = 100
_LABEL = re.compile(r"([a-z0-9][-a-z0-9.]{0,252}/)?[A-Za-z0-9][-\w.]{0,62}", re.ASCII)


class Variables(Record):
    options: Options
    # Which pods may be evicted, or "" for any.
    selector: str = ""
    # A node label of the user's, which is paused with the operands'.
    custom_label: str = ""
    uses_host_mofed: bool = False


def read(environment: Mapping[str, str]) -> Variables:
    def text(name: str, default: str = "") -> str:
        return environment.get(name, default).strip()

    def refuse(name: str, kind: str) -> InputError:
        return InputError(f"{name} is {quote(text(name))}, which is not {kind}", _REMEDY)

    def flag(name: str, default: str = "") -> bool:
        if (word := text(name, default).lower()) not in _TRUE + _FALSE:
            raise refuse(name, "true or false")
        return word in _TRUE

    version, label = text("DRIVER_VERSION"), text("NODE_LABEL_FOR_GPU_POD_EVICTION")
    if version and not (kernel.is_version(version) or decision.is_branch(version)):
        raise refuse("DRIVER_VERSION", "a version such as 550.54.15, or a branch such as 550")
    if label and not _LABEL.fullmatch(label):
        raise refuse("NODE_LABEL_FOR_GPU_POD_EVICTION", "the key of a label")
    if (seconds := parse_duration(text("DRAIN_TIMEOUT_SECONDS") or "0")) is None:
        raise refuse("DRAIN_TIMEOUT_SECONDS", "a duration such as 90s, 1h30m, or 0s for no limit")
    force = flag("GPUHOOK_FORCE")
    evicts, drains = flag("ENABLE_GPU_POD_EVICTION", "true"), flag("ENABLE_AUTO_DRAIN", "true")
    options = Options(
        version,
        seconds or (FORCE_AFTER_SECONDS if force else math.inf),
        evict=evicts or drains,
        force=force,
        # Not stripped: the driver container compares it as it is.
        digest=environment.get("DRIVER_CONFIG_DIGEST", ""),
        evict_unmanaged=flag("DRAIN_USE_FORCE"),
        delete_emptydir_data=flag("DRAIN_DELETE_EMPTYDIR_DATA"),
        under_operator=True,
        reinstall=flag("FORCE_REINSTALL"),
        needs_mofed=flag("GPU_DIRECT_RDMA_ENABLED"),
    )
    # In NVIDIA's manager the selector narrows a drain, and never the eviction of GPU pods.
    selector = "" if evicts else text("DRAIN_POD_SELECTOR_LABEL")
    return Variables(options, selector, label, flag("USE_HOST_MOFED"))


def parse_duration(text: str) -> float | None:
    """In seconds. A bare number is seconds too, as the variable's name promises."""
    text = text.removeprefix("+")
    if not 0 < len(text) <= _LONGEST_DURATION:
        return None
    if re.fullmatch(_NUMBER, text):
        return float(text)
    terms = _TERM.findall(text)
    if "".join(number + unit for number, unit in terms) != text:
        return None
    return sum(float(number) * _UNITS[unit] for number, unit in terms)
