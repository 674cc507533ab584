"""From a survey to the resources and devices that the node offers, with NVIDIA's names."""

import re
from collections.abc import Iterator, Mapping, Sequence

from hook.config.settings import CDI_KIND
from hook.device_plugin.facts import Place, Survey
from hook.device_plugin.settings import GPU_RESOURCE, VENDOR, Settings
from hook.driver.gpus.inventory import Gpu
from hook.record import Record

REPLICA_MARK = "::"


class Device(Record):
    """A whole GPU, or a MIG device."""

    uuid: str
    resource: str
    # Of the GPU, or of the one that it is a part of.
    bus_id: str = ""
    place: Place = Place()
    # How many containers may share it, or 0 if it is not shared.
    replicas: int = 0
    # Why it is unhealthy.
    problem: str = ""

    def ids(self) -> list[str]:
        """What the kubelet knows it by."""
        return [f"{self.uuid}{REPLICA_MARK}{n}" for n in range(self.replicas)] or [self.uuid]


class Offer(Record):
    devices: Sequence[Device] = ()
    # What an administrator should know of GPUs that are left out.
    notes: Sequence[str] = ()
    # The CDI names that go with every allocation.
    extras: Sequence[str] = ()

    def by_resource(self) -> dict[str, list[Device]]:
        grouped: dict[str, list[Device]] = {}
        for device in self.devices:
            grouped.setdefault(device.resource, []).append(device)
        return grouped


def cdi_name(uuid: str) -> str:
    return f"{CDI_KIND}={uuid}"


def by_id(devices: Sequence[Device]) -> Mapping[str, Device]:
    return {name: device for device in devices for name in device.ids()}


def decide(survey: Survey, settings: Settings, before: Offer) -> Offer:
    """A device that can no longer be seen stays, unhealthy, so that the node's capacity holds."""
    if survey.obstacle:
        unhealthy = [one.replace(problem=survey.obstacle) for one in before.devices]
        # With no device to call unhealthy, nothing else would say why none is offered.
        notes = before.notes if unhealthy else [f"no GPU is offered: {survey.obstacle}"]
        return Offer(unhealthy, notes, before.extras)
    common = strategy_problem(survey, settings) or _single_problem(survey, settings)
    devices: list[Device] = []
    left_out = []
    for gpu in survey.gpus:
        earlier = [one for one in before.devices if one.bus_id and one.bus_id == gpu.bus_id]
        found = [*_devices_of(gpu, survey, settings)]
        is_unclear = bool(gpu.fault or (survey.nvml_failure and not found))
        if earlier and is_unclear:
            devices += [one.replace(problem=_absence(gpu, survey)) for one in earlier]
        elif found:
            devices += [
                one.replace(problem=_problem(one, gpu, common, survey, settings)) for one in found
            ]
        else:
            left_out.append(f"{_absence(gpu, survey)}, so it is not offered")
    listed = {name for gpu in survey.gpus for name in (gpu.bus_id, gpu.uuid)}
    listed |= {one.uuid for one in devices}
    devices += [
        one.replace(problem=f"the driver no longer lists the GPU at {one.bus_id}")
        for one in before.devices
        if one.bus_id not in listed and one.uuid not in listed
    ]
    extras = {name: f"{VENDOR}/{name}=all" for name in settings.features if settings.uses_cdi()}
    left_out += [
        f"pods do not get {extra}, which no CDI spec defines; "
        f"run `gpuhook cdi generate --mode {name} --output /etc/cdi/nvidia-{name}.yaml`"
        for name, extra in extras.items()
        if extra not in survey.cdi_names
    ]
    return Offer(
        devices, left_out, [extra for extra in extras.values() if extra in survey.cdi_names]
    )


def _devices_of(gpu: Gpu, survey: Survey, settings: Settings) -> Iterator[Device]:
    if not gpu.mig_mode or settings.mig_strategy == "none":
        named = {gpu.uuid: GPU_RESOURCE}
    elif settings.mig_strategy == "single":
        named = {mig.uuid: GPU_RESOURCE for mig in gpu.migs}
    else:
        named = {mig.uuid: _mig_resource(mig.profile) for mig in gpu.migs if mig.profile}
    for uuid, resource in named.items():
        if uuid:
            replicas = settings.replicas.get(resource, 0)
            suffix = ".shared" if replicas and settings.rename_shared else ""
            place = survey.places.get(gpu.bus_id, Place())
            yield Device(uuid, resource + suffix, gpu.bus_id, place, replicas)


def _mig_resource(profile: str) -> str:
    return f"{VENDOR}/mig-{re.sub(r'[^A-Za-z0-9.-]', '.', profile)}"


def _absence(gpu: Gpu, survey: Survey) -> str:
    if gpu.fault:
        return f"{gpu.label()} {gpu.fault}"
    if survey.nvml_failure:
        missing = "MIG devices" if gpu.mig_mode else "UUID"
        return f"only NVML can tell the {missing} of {gpu.label()}, and it failed"
    if gpu.migs:
        return f"NVML does not tell the MIG profiles of {gpu.label()}"
    return f"{gpu.label()} {'is in MIG mode with no instance' if gpu.mig_mode else 'has no UUID'}"


def _problem(device: Device, gpu: Gpu, common: str, survey: Survey, settings: Settings) -> str:
    if gpu.fault:
        return _absence(gpu, survey)
    if common or not settings.uses_cdi():
        return common
    if gpu.mig_mode and settings.mig_strategy == "none":
        return f"{gpu.label()} is in MIG mode; choose the MIG strategy single or mixed"
    if cdi_name(device.uuid) not in survey.cdi_names:
        return "no usable CDI spec has its UUID; see `gpuhook cdi list`"
    return ""


def strategy_problem(survey: Survey, settings: Settings) -> str:
    """One strategy that works is enough."""
    reasons = [survey.unusable_strategies.get(name, "") for name in settings.list_strategies]
    return reasons[0] if all(reasons) else ""


def _single_problem(survey: Survey, settings: Settings) -> str:
    """Under `single`, a pod must get the same thing whichever device it is given."""
    kinds = {
        kind
        for gpu in survey.gpus
        if not gpu.fault
        for kind in ([mig.profile for mig in gpu.migs] if gpu.mig_mode else ["whole GPUs"])
        if kind
    }
    if settings.mig_strategy != "single" or len(kinds) < 2:
        return ""
    return (
        f"the MIG strategy single needs devices of one kind, and this node has "
        f"{' and '.join(sorted(kinds))}; partition every GPU alike, or choose mixed"
    )
