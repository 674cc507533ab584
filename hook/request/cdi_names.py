"""Looking a request's qualified names up in the host's CDI specs."""

from __future__ import annotations

import os

from hook.config import cdi_specs
from hook.config.settings import CDI_KIND
from hook.errors import DeviceError, quote
from hook.request import devices
from hook.request.model import CdiDevice

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hook.config.cdi_specs import SpecFile
    from hook.request.model import Request

_NAMES_SHOWN = 8


def resolve(request: Request, specs: Sequence[SpecFile]) -> Request:
    """Where no spec has our kind, its names mean the host's GPUs. A spec is never widened."""
    defined = cdi_specs.definitions(specs)
    names, found = [*request.devices], []
    for name in request.cdi_names:
        kind, _, short = name.partition("=")
        of_kind = [spec for spec in specs if spec.kind == kind]
        if kind == CDI_KIND and not of_kind:
            _require_no_narrower_spec_to_come(name)
            names.append(short)
        elif len(defined.get(name, ())) != 1:
            raise _unresolvable(name, of_kind, defined.get(name, ()))
        elif not request.takes_cdi_edits:
            raise DeviceError(
                f"{name} is a device of {defined[name][0].path}, which neither the hook nor "
                "legacy mode applies",
                f"ask the engine for it, as with --device {name}",
            )
        else:
            (spec,) = defined[name]
            found.append(CdiDevice(name, spec.path, spec.common, spec.devices[short]))
    for device in found:
        _check_applicable(device, is_beside_ours=bool(names))
    return request.replace(devices=devices.normalise(names) or (), cdi_names=(), cdi_devices=found)


def _require_no_narrower_spec_to_come(name: str) -> None:
    if not os.path.lexists(cdi_specs.NVIDIA_CHOICES):
        return
    from hook.config import cdi_choices

    if {*cdi_choices.read().get("DEVICE_IDS", ())} - {"all"}:
        raise DeviceError(
            f"{quote(name)[1:-1]}: unresolvable CDI device, since the spec that "
            f"{cdi_specs.NVIDIA_CHOICES} describes has not been written",
            "run `gpuhook refresh`",
        )


def _unresolvable(name: str, of_kind: Sequence[SpecFile], twice: Sequence[SpecFile]) -> DeviceError:
    cause = f"{quote(name)[1:-1]}: unresolvable CDI device"
    if twice:
        return DeviceError(
            f"{cause}, since {twice[0].path} and {twice[1].path} both have it", "remove one"
        )
    for spec in (spec for spec in of_kind if spec.problem):
        return DeviceError(
            f"{cause}, since {spec.path} is ignored: {spec.problem}", "mend or remove it"
        )
    if not of_kind:
        return DeviceError(f"{cause}, since no spec has that kind", "see `gpuhook cdi list`")
    names = [*of_kind[-1].devices]
    more = ", ..." * (len(names) > _NAMES_SHOWN)
    return DeviceError(cause, f"{of_kind[-1].path} has {', '.join(names[:_NAMES_SHOWN])}{more}")


def _check_applicable(device: CdiDevice, is_beside_ours: bool) -> None:
    for edits in (device.common, device.edits):
        for field in (field for field in ("intelRdt", "netDevices") if edits.get(field)):
            raise DeviceError(
                f"{device.name} has {field}, which the shim does not apply",
                f"ask the engine for it, as with --device {device.name}",
            )
        if is_beside_ours and any(
            node["path"] == "/dev/nvidiactl" for node in edits.get("deviceNodes", ())
        ):
            raise DeviceError(
                f"{device.name} brings the driver from {device.spec}, so it cannot go with GPUs "
                "that are named otherwise",
                "give every GPU by a name of that kind",
            )
