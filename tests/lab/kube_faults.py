"""A proxy on loopback that makes the lab's API server look down, slow or unwilling."""

import contextlib
import dataclasses
import http.server
import json
import re
import threading
import time
from collections.abc import Callable

from tests.lab import kube


@dataclasses.dataclass
class Fault:
    pattern: str
    act: Callable
    times: float


class FaultyApi:
    """`seen` lists each request as (time, "METHOD /path"). Patterns are searched for in that."""

    def __init__(self):
        self.faults, self.seen = [], []
        self.released = threading.Event()
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self._server.handle_error = lambda *_: None  # A client that gave up.
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.released.set()
        self.go_down()

    def go_down(self):
        self._server.shutdown()
        self._server.server_close()

    def add(self, pattern, act, times=float("inf")):
        """`act(request)` answers in place of the server, by the request's methods below."""
        self.faults.append(Fault(pattern, act, times))

    def requests(self, pattern):
        return [moment for moment, line in self.seen if re.search(pattern, line)]


class _Handler(http.server.BaseHTTPRequestHandler):
    def handle_any(self):
        proxy, line = self.server.proxy, f"{self.command} {self.path}"
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.seen.append((time.monotonic(), line))
        for fault in proxy.faults:
            if fault.times > 0 and re.search(fault.pattern, line):
                fault.times -= 1
                fault.act(self)
                return
        self.relay()

    do_GET = do_POST = do_PATCH = do_DELETE = handle_any

    def log_message(self, *_):
        pass

    def forward(self):
        """Pass the request on, and keep the answer from the client."""
        with contextlib.closing(kube.connect()) as connection:
            headers = {**self.headers, "Accept-Encoding": "identity"}
            connection.request(self.command, self.path, self.body, headers)
            response = connection.getresponse()
            return response.status, response.read()

    def relay(self):
        self.reply(*self.forward())

    def reply(self, code, body, headers=()):
        self.send_response(code)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def refuse(self, code, headers=()):
        status = {"kind": "Status", "status": "Failure", "code": code, "message": "not now"}
        self.reply(code, json.dumps(status).encode(), headers)

    def drop(self):
        self.close_connection = True

    def hang(self):
        self.server.proxy.released.wait()

    def trickle(self):
        self.reply(200, b"", {"Content-Length": 100000})
        while not self.server.proxy.released.wait(0.1):
            self.wfile.write(b" ")
