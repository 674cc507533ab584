"""What an administrator is told when the offer changes."""

from collections.abc import Sequence

from hook.device_plugin.offer import Device, Offer
from hook.resident.outbox import Notice

NAMED_LIMIT = 4


def health_changes(before: Offer, now: Offer) -> list[Device]:
    """A new device counts as having been healthy."""
    was_unhealthy = {one.uuid for one in before.devices if one.problem}
    return [one for one in now.devices if bool(one.problem) != (one.uuid in was_unhealthy)]


def notices(before: Offer, now: Offer) -> list[Notice]:
    """One for each cause, however many devices it strikes."""
    earlier = {one.uuid: one.problem for one in before.devices}
    by_problem: dict[str, list[Device]] = {}
    for device in now.devices:
        if device.problem != earlier.get(device.uuid, ""):
            by_problem.setdefault(device.problem, []).append(device)
    told = [
        Notice("GPUUnhealthy", f"{_subject(devices)} unhealthy: {problem}", True)
        if problem
        else Notice("GPUHealthy", f"{_subject(devices)} healthy again", False)
        for problem, devices in by_problem.items()
    ]
    told += [Notice("GPUNotOffered", note, True) for note in now.notes if note not in before.notes]
    if (counts := _counts(now)) != _counts(before):
        told.append(Notice("GPUsOffered", f"the node has {counts or 'no GPU to offer'}", False))
    return told


def _subject(devices: Sequence[Device]) -> str:
    if len(devices) > NAMED_LIMIT:
        return f"{len(devices)} devices are"
    return f"{', '.join(one.uuid for one in devices)} {'is' if len(devices) == 1 else 'are'}"


def _counts(offer: Offer) -> str:
    return ", ".join(
        f"{sum(one.replicas or 1 for one in devices)} of {resource}"
        for resource, devices in sorted(offer.by_resource().items())
    )
