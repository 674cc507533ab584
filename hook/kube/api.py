"""Requests to the API server: retried while that can help, and never past a deadline.

lightkube supplies the credentials and the connection. Its typed calls are not used, since they
take neither a time limit nor a deletion's preconditions.
"""

import queue
import random
import re
import ssl
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import httpx2
from lightkube import ConfigError as KubeConfigError

from hook.errors import GpuhookError
from hook.kube import credentials

Json = dict[str, Any]

REQUEST_SECONDS = 10.0
# An admission webhook may sit on a write for 10 s by default and 30 s at most, and still admit it.
USUAL_WRITE_SECONDS, LONGEST_WRITE_SECONDS = 12.0, 35.0
SHORTEST_REQUEST_SECONDS = 2.0
FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 8.0
MESSAGE_LIMIT = 400
_METHODS = {"get": "GET", "list": "GET", "create": "POST", "patch": "PATCH", "delete": "DELETE"}
# As the API server words what its admission control does. A webhook chooses its own status code.
_ADMISSION = re.compile(r'(admission|failed calling) webhook "|ValidatingAdmissionPolicy \'')


class KubeError(GpuhookError):
    stage = "kubernetes"


class Unanswered(KubeError):
    """The server was down, slow or overloaded for as long as there was time to ask."""


class Refusal(KubeError):
    """An answer that a retry would not change."""

    # Whether an earlier attempt failed in a way that leaves its effect unknown.
    retried = False

    def __init__(self, cause: str, remedy: str, code: int, status: Json) -> None:
        super().__init__(cause, remedy)
        self.code = code
        self.said = _said(status)
        self.is_by_admission = bool(_ADMISSION.search(self.said))
        causes = (status.get("details") or {}).get("causes") or []
        self.causes = {cause.get("reason"): cause.get("message", "") for cause in causes}


class Call(NamedTuple):
    """One request, in RBAC's terms, so that a denial can name the missing rule."""

    verb: str
    resource: str
    name: str = ""
    namespace: str = ""
    body: Json | None = None
    query: Mapping[str, str] | None = None
    group: str = "api/v1"

    def path(self) -> str:
        plural, _, subresource = self.resource.partition("/")
        scope = f"namespaces/{self.namespace}" if self.namespace else ""
        return "/".join(filter(None, (self.group, scope, plural, self.name, subresource)))

    def __str__(self) -> str:
        subject = "/".join(filter(None, (self.namespace, self.name))) if self.name else ""
        return f"{self.verb} {self.resource} {subject}".rstrip()


class _Transient(Exception):
    def __init__(self, reason: str, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class Api:
    def __init__(self, report: Callable[[str], None]) -> None:
        self._client = credentials.connect()
        self._report = report
        self.server = str(self._client.base_url.copy_with(userinfo=b"")).rstrip("/")

    def send(self, call: Call, deadline: float, retry: bool = True) -> Json:
        """`deadline` is on the monotonic clock. Even a late call gets one short attempt."""
        pause = FIRST_PAUSE_SECONDS
        reported = ""
        while True:
            try:
                return self._attempt(call, attempt_seconds(call, deadline - time.monotonic()))
            except Refusal as refusal:
                refusal.retried = bool(reported)
                raise
            except _Transient as fault:
                reason = f"cannot {call}: the API server at {self.server} {fault}"
                wait = max(fault.retry_after, pause * random.uniform(0.5, 1))
            if not retry or time.monotonic() + wait >= deadline:
                raise Unanswered(reason, "check the API server, and run this again")
            if reason != reported:
                self._report(f"{reason}; retrying")
                reported = reason
            time.sleep(wait)
            pause = min(pause * 2, LONGEST_PAUSE_SECONDS)

    def _attempt(self, call: Call, seconds: float) -> Json:
        try:
            response = self._exchange(call, seconds)
        except (queue.Empty, httpx2.TimeoutException):
            raise _Transient(f"gave no answer in {seconds:.0f} s") from None
        # The text of these may quote the token.
        except (httpx2.LocalProtocolError, LookupError, TypeError, ValueError):
            raise KubeError(
                "the kubeconfig, its token file or its exec plugin gives no token that can be sent",
                "mend the credentials",
            ) from None
        except httpx2.HTTPError as error:
            if _is_bad_certificate(error):
                raise KubeError(
                    f"cannot trust the API server at {self.server} ({error})",
                    "check the certificate authority in the credentials",
                ) from None
            raise _Transient(f"cannot be reached ({error or type(error).__name__})") from None
        except (KubeConfigError, OSError) as error:
            raise KubeError(f"cannot get a token ({error})", "mend the credentials") from None
        return _interpret(call, response)

    def _exchange(self, call: Call, seconds: float) -> httpx2.Response:
        """In a thread: httpx limits each read, which a trickle or a slow resolver never trips."""
        outcome: queue.SimpleQueue[httpx2.Response | Exception] = queue.SimpleQueue()
        content = "application/merge-patch+json" if call.verb == "patch" else "application/json"

        def request() -> None:
            try:
                outcome.put(
                    self._client.request(
                        _METHODS[call.verb],
                        call.path(),
                        params=call.query,
                        json=call.body,
                        headers={"Accept": "application/json", "Content-Type": content},
                        timeout=seconds,
                    )
                )
            except Exception as error:
                outcome.put(error)

        threading.Thread(target=request, daemon=True).start()
        result = outcome.get(timeout=seconds)
        if isinstance(result, Exception):
            raise result
        return result


def attempt_seconds(call: Call, left: float) -> float:
    longest = REQUEST_SECONDS
    if call.verb not in ("get", "list"):
        # A write that is lost must leave time for another.
        longest = min(max(left / 2, USUAL_WRITE_SECONDS), LONGEST_WRITE_SECONDS)
    return min(max(left, SHORTEST_REQUEST_SECONDS), longest)


def _interpret(call: Call, response: httpx2.Response) -> Json:
    code = response.status_code
    try:
        document = response.json()
    except ValueError:
        document = None
    if not isinstance(document, dict) or "kind" not in document:
        if response.is_success:
            raise _Transient("sent an answer that is not Kubernetes'")
        document = {"message": response.reason_phrase}
    if response.is_success:
        return document
    said = _said(document)
    is_by_admission = _ADMISSION.search(said)
    # Budgets and webhooks speak through 429 and 500 too, and are the caller's to wait for.
    is_about_the_pod = call.resource == "pods/eviction" and (
        is_by_admission or "disruptionbudget" in said.lower().replace(" ", "")
    )
    if (code in (408, 429) or code >= 500) and not is_about_the_pod:
        raise _Transient(f"answered {code} ({said})", retry_after(response.headers))
    remedy = ""
    if is_by_admission:
        cause = f"cannot {call}: {said}"
        remedy = "have that webhook or policy let this account through"
    elif code == 403:
        cause = f"not allowed to {call} (403: {said})"
        remedy = f'grant the verb "{call.verb}" on the resource "{call.resource}" to this account'
    elif code == 401:
        cause, remedy = f"cannot {call}: the API server rejects the credentials (401)", "renew them"
    else:
        cause = f"cannot {call}: the API server answered {code} ({said})"
    raise Refusal(cause, remedy, code, document)


def retry_after(headers: Mapping[str, str]) -> float:
    """Kubernetes sends whole seconds. Anything else leaves the pause to the backoff."""
    text = headers.get("retry-after", "").strip()
    return float(text) if text.isascii() and text.isdigit() and len(text) < 10 else 0


def _said(status: Json) -> str:
    return str(status.get("message", "")).strip()[:MESSAGE_LIMIT]


def _is_bad_certificate(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None
