"""From the ids that the kubelet chose to what it must put in the container."""

from collections.abc import Mapping, Sequence
from typing import Any

from hook.device_plugin.offer import Device, cdi_name
from hook.device_plugin.settings import ANNOTATIONS, CRI, ENVVAR, MOUNTS, Settings
from hook.errors import DeviceError, quote
from hook.request.devices import MOUNT_ROOT, VARIABLE


def respond(
    devices: Mapping[str, Device], ids: Sequence[str], extras: Sequence[str], settings: Settings
) -> dict[str, Any]:
    """The fields of a ContainerAllocateResponse.

    A device that has just turned unhealthy is given all the same. A refusal here would end the
    pod for good, whereas its start waits for the driver, and is tried again.
    """
    for name in ids:
        if name not in devices:
            raise DeviceError(f"this node no longer has {quote(name)}", "create the pod again")
    if not ids:
        return {}
    resource = devices[ids[0]].resource
    if settings.one_replica_each and len(ids) > 1 and devices[ids[0]].replicas:
        raise DeviceError(
            f"the container asks for {len(ids)} of the shared {resource}, and "
            "failRequestsGreaterThanOne is set",
            "ask for 1",
        )
    uuids = [*dict.fromkeys(devices[name].uuid for name in ids)]
    names = [*map(cdi_name, uuids), *extras]
    strategies = settings.list_strategies
    # The CDI spec overrides this. If an engine skips the spec, the image's own value must not hold.
    envs = {VARIABLE: ",".join(uuids)}
    response: dict[str, Any] = {"envs": envs}
    if CRI in strategies:
        response["cdi_devices"] = [{"name": name} for name in names]
    if ANNOTATIONS in strategies:
        # A container may have several resources, whose annotations the kubelet merges.
        key = f"cdi.k8s.io/gpuhook_{resource.partition('/')[2]}"
        response["annotations"] = {key: ",".join(names)}
    if MOUNTS in strategies:
        response["mounts"] = [
            {"host_path": "/dev/null", "container_path": f"{MOUNT_ROOT}/{uuid}"} for uuid in uuids
        ]
        if ENVVAR not in strategies:
            envs[VARIABLE] = MOUNT_ROOT
    if MOUNTS in strategies or ENVVAR in strategies:
        envs |= {f"NVIDIA_{feature.upper()}": "enabled" for feature in settings.features}
    return response
