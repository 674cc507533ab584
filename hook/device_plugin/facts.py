"""What a survey found. The child prints it as JSON, and the plugin decides from it alone."""

from collections.abc import Mapping, Sequence
from typing import Any

from hook.driver.gpus.inventory import Gpu, gpu_from
from hook.record import Record


class Place(Record):
    """Where a GPU is in the machine."""

    numa_node: int | None = None
    # From its host bridge down to the port that it sits in.
    bridges: Sequence[str] = ()
    # Its active NVLinks, by the peer's PCI address, or by "switch".
    nvlinks: Mapping[str, int] = {}


class Survey(Record):
    # Why no pod could use any GPU now. `gpus` may then be empty.
    obstacle: str = ""
    gpus: Sequence[Gpu] = ()
    # Why NVML's answer is missing, if it is.
    nvml_failure: str = ""
    # By PCI address.
    places: Mapping[str, Place] = {}
    # The CDI names with which a container can start.
    cdi_names: Sequence[str] = ()
    # By device list strategy, why it would not give an unprivileged pod its GPUs on this node.
    unusable_strategies: Mapping[str, str] = {}
    errors: Sequence[str] = ()

    def is_degraded(self) -> bool:
        return bool(self.nvml_failure) or any(gpu.fault for gpu in self.gpus)


def survey_from(fields: Any) -> Survey:
    places = {bus_id: Place(**place) for bus_id, place in fields["places"].items()}
    return Survey(**{**fields, "gpus": [*map(gpu_from, fields["gpus"])], "places": places})
