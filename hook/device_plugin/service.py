"""The calls that the kubelet makes for one resource. Each is answered from memory."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from grpclib.const import Cardinality, Handler, Status
from grpclib.exceptions import GRPCError
from grpclib.server import Stream

from hook import log
from hook.device_plugin import allocation, offer, placement, wire
from hook.device_plugin.offer import Device
from hook.device_plugin.settings import Settings
from hook.errors import DeviceError

OPTIONS = {"get_preferred_allocation_available": True}


class Service:
    def __init__(self, settings: Settings, count_allocation: Callable[[str], None]) -> None:
        self._settings = settings
        self._count_allocation = count_allocation
        self._shown: tuple[Sequence[Device], Sequence[str]] = ((), ())
        self._devices: Mapping[str, Device] = {}
        # One for each open ListAndWatch, set when it has a list to send.
        self._listeners: set[asyncio.Event] = set()

    def is_watched(self) -> bool:
        return bool(self._listeners)

    def show(self, devices: Sequence[Device], extras: Sequence[str]) -> None:
        if (devices, extras) != self._shown:
            self._shown, self._devices = (devices, extras), offer.by_id(devices)
            for listener in self._listeners:
                listener.set()

    def __mapping__(self) -> dict[str, Handler]:
        once, stream = Cardinality.UNARY_UNARY, Cardinality.UNARY_STREAM
        handlers = {
            "GetDevicePluginOptions": Handler(self._options, once, wire.Empty, wire.Options),
            "ListAndWatch": Handler(self._list_and_watch, stream, wire.Empty, wire.DeviceList),
            "GetPreferredAllocation": Handler(self._prefer, once, wire.Choices, wire.IdLists),
            "Allocate": Handler(self._allocate, once, wire.IdLists, wire.Allocations),
        }
        return {f"{wire.SERVICE}/{name}": handler for name, handler in handlers.items()}

    async def _options(self, stream: Stream[Any, Any]) -> None:
        await stream.recv_message()
        await stream.send_message(wire.Options(**OPTIONS))

    async def _list_and_watch(self, stream: Stream[Any, Any]) -> None:
        await stream.recv_message()
        self._listeners.add(changed := asyncio.Event())
        try:
            while True:
                changed.clear()
                entries = [_entry(name, device) for name, device in self._devices.items()]
                await stream.send_message(wire.DeviceList(devices=entries))
                await changed.wait()
        finally:
            self._listeners.remove(changed)

    async def _prefer(self, stream: Stream[Any, Any]) -> None:
        request: Any = await stream.recv_message()
        policy = self._settings.policy
        lists = [
            {"ids": placement.prefer(self._devices, one.available, one.required, one.size, policy)}
            for one in request.containers
        ]
        await stream.send_message(wire.IdLists(containers=lists))

    async def _allocate(self, stream: Stream[Any, Any]) -> None:
        request: Any = await stream.recv_message()
        _, extras = self._shown
        try:
            responses = [
                allocation.respond(self._devices, one.ids, extras, self._settings)
                for one in request.containers
            ]
        except DeviceError as error:
            self._count_allocation("refused")
            log.report(f"refused an allocation: {error.message}")
            raise GRPCError(Status.INVALID_ARGUMENT, f"gpuhook: {error.message}") from None
        self._count_allocation("ok")
        await stream.send_message(wire.Allocations(containers=responses))


def _entry(name: str, device: Device) -> dict[str, Any]:
    entry: dict[str, Any] = {"id": name, "health": "Unhealthy" if device.problem else "Healthy"}
    if device.place.numa_node is not None:
        entry["topology"] = {"nodes": [{"id": device.place.numa_node}]}
    return entry
