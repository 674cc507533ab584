"""The HTTP side: /metrics and /healthz."""

import http.server
import ipaddress
import socket
import socketserver
import threading
from collections.abc import Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from hook.errors import InputError, quote

CLIENT_SECONDS = 10
CLIENT_LIMIT = 16


def parse_address(text: str) -> tuple[str, int]:
    """With no host, loopback: to serve others, one has to say so."""
    host, _, port = text.strip().rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    try:
        address = ipaddress.ip_address(
            host[1:-1] if bracketed else "127.0.0.1" if host in ("", "localhost") else host
        )
        is_port = port.isascii() and port.isdigit() and 0 < int(port) < 65536
        if is_port and bracketed == (address.version == 6):
            return str(address), int(port)
    except ValueError:
        pass
    raise InputError(
        f"cannot listen on {quote(text)}",
        "give an IP address and a port, such as 127.0.0.1:9412 or [::]:9412",
    )


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(
        self, address: tuple[str, int], metrics: Callable[[], bytes], is_ready: Callable[[], bool]
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self.metrics, self.is_ready = metrics, is_ready
        self._places = threading.Semaphore(CLIENT_LIMIT)
        try:
            super().__init__(address, _Handler)
        except OSError as error:
            raise InputError(
                f"cannot listen on port {address[1]} of {address[0]} ({error.strerror})",
                "stop what listens there, or choose another address with --listen",
            ) from None

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=(3600,), daemon=True).start()

    def process_request(self, request: Any, client_address: Any) -> None:
        # Further clients wait in the kernel's queue, and cost no thread.
        self._places.acquire()
        super().process_request(request, client_address)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._places.release()


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Server
    timeout = CLIENT_SECONDS

    def handle(self) -> None:
        try:
            super().handle()
        except OSError:
            pass  # The client left.

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self._answer(200, self.server.metrics(), CONTENT_TYPE_PLAIN_0_0_4)
        elif path != "/healthz":
            self._answer(404, b"try /metrics or /healthz\n")
        elif self.server.is_ready():
            self._answer(200, b"ok\n")
        else:
            self._answer(503, b"the first round has not ended\n")

    def _answer(self, status: int, body: bytes, kind: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass
