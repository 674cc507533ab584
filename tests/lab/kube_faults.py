"""Servers on loopback that make the lab's API server look down, slow or unwilling."""

import base64
import contextlib
import dataclasses
import http.server
import json
import re
import ssl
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


@contextlib.contextmanager
def refusing_evictions(cluster, pod, code, failure_policy="Fail"):
    """A real admission webhook, which keeps one pod with that status code.

    Once the event that it yields is set, it leaves the requests for that pod unanswered instead.
    """
    hanging = threading.Event()

    class Webhook(_Handler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["request"]
            if hanging.is_set() and request["name"] == pod:
                with contextlib.suppress(OSError):
                    self.rfile.read()
                return
            status = {"message": "it is moving", "code": code}
            response = {"uid": request["uid"], "allowed": request["name"] != pod, "status": status}
            review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
            body = json.dumps({**review, "response": response}).encode()
            self.reply(200, body, {"Content-Type": "application/json"})

    def is_refused():
        path = f"/api/v1/namespaces/default/pods/{pod}/eviction?dryRun=All"
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        return "webhook" in str(cluster.request("POST", path, body))

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(kube.certificate(), kube.key())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
        webhook = {
            "name": "keeper.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "NoneOnDryRun",
            "failurePolicy": failure_policy,
            "clientConfig": {
                "url": f"https://127.0.0.1:{server.server_port}/",
                "caBundle": base64.b64encode(kube.certificate().read_bytes()).decode(),
            },
            "rules": [{**rule, "resources": ["pods/eviction"]}],
        }
        cluster.create("ValidatingWebhookConfiguration", "keeper", webhooks=[webhook])
        try:
            cluster.wait_for(is_refused, "the webhook to be called")
            yield hanging
        finally:
            hanging.clear()
            cluster.delete("ValidatingWebhookConfiguration", "keeper")
            cluster.wait_for(lambda: not is_refused(), "the webhook to be forgotten")
            server.shutdown()
