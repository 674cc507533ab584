"""One resource's socket in the kubelet's directory, and its registration there."""

import os
import time

from grpclib.client import Channel, UnaryUnaryMethod
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from grpclib.server import Server

from hook.device_plugin import wire
from hook.device_plugin.service import OPTIONS, Service
from hook.errors import GpuhookError, describe

# The kubelet opens its stream a moment after it has answered a registration.
REGISTER_SECONDS = 5


class Endpoint:
    def __init__(self, resource: str, kubelet_socket: str, service: Service) -> None:
        self.service = service
        self._resource = resource
        self._kubelet_socket = kubelet_socket
        self._name = f"gpuhook-{resource.partition('/')[2]}.sock"
        self._path = os.path.join(os.path.dirname(kubelet_socket), self._name)
        self._server: Server | None = None
        self._quiet_until = 0.0

    async def keep_registered(self) -> bool:
        """Returns whether it has just registered. A kubelet that starts deletes every socket."""
        if self._server and not os.path.exists(self._path):
            self.close()
            return False
        if self._server and (self.service.is_watched() or time.monotonic() < self._quiet_until):
            return False
        try:
            if not self._server:
                server = Server([self.service])
                await server.start(path=self._path)
                self._server = server
            await self._register()
        except GRPCError as error:
            self._quiet_until = time.monotonic() + REGISTER_SECONDS
            raise GpuhookError(
                f"the kubelet refused {self._resource}: {error.message}", "see the kubelet's log"
            ) from None
        except (OSError, ProtocolError, StreamTerminatedError) as error:
            reason = describe(error) if isinstance(error, OSError) else "it hung up"
            raise GpuhookError(
                f"cannot reach the kubelet at {self._kubelet_socket} ({reason or 'no answer'})",
                "start it, or name its socket with --kubelet-socket",
            ) from None
        self._quiet_until = time.monotonic() + REGISTER_SECONDS
        return True

    def close(self) -> None:
        """When a stream ends, the kubelet drops whichever plugin has the resource by then. So it
        must have seen this before we register again."""
        if self._server:
            self._server.close()
            self._server = None

    async def _register(self) -> None:
        async with Channel(path=self._kubelet_socket) as channel:
            register = UnaryUnaryMethod(channel, wire.REGISTER, wire.Registration, wire.Empty)
            request = wire.Registration(
                version=wire.VERSION,
                endpoint=self._name,
                resource_name=self._resource,
                options=OPTIONS,
            )
            await register(request, timeout=REGISTER_SECONDS)
