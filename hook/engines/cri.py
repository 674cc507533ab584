"""Asking containerd's CRI plugin what it runs with: one gRPC call, over plain HTTP/2."""

import json
from collections.abc import Iterator
from typing import Any

from hook.engines import daemons
from hook.engines.daemons import Process

# containerd 1.5 has only the second.
_APIS = ("runtime.v1", "runtime.v1alpha2")
_FRAME_HEADER = 5
# A frame of two bytes, not compressed: StatusRequest{verbose: true}.
_REQUEST = b"\0\0\0\0\2\x08\x01"
_INFO, _KEY, _VALUE = 2, 1, 2


def config(process: Process, address: str) -> dict[str, Any] | None:
    """None if the plugin does not answer."""
    import httpx2

    headers = {"content-type": "application/grpc", "te": "trailers"}
    try:
        with process.socket(address) as path:
            transport = httpx2.HTTPTransport(uds=path, http1=False, http2=True, verify=False)
            with httpx2.Client(transport=transport, timeout=daemons.ANSWER_SECONDS) as client:
                for api in _APIS:
                    url = f"http://localhost/{api}.RuntimeService/Status"
                    # A refusal has no body.
                    if body := client.post(url, content=_REQUEST, headers=headers).content:
                        return config_in(body[_FRAME_HEADER:])
    except (OSError, ValueError, httpx2.HTTPError):
        pass
    return None


def config_in(status: bytes) -> dict[str, Any] | None:
    """From a StatusResponse, whose `info` maps "config" to JSON. Raises ValueError."""
    for number, value in _fields(status):
        if number == _INFO and (pair := dict(_fields(value))).get(_KEY) == b"config":
            found = json.loads(pair.get(_VALUE, b""))
            return found if isinstance(found, dict) else None
    return None


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The strings and nested messages of a protobuf message, by field number."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        if tag & 7 not in (0, 2):
            raise ValueError("a field of an unexpected type")
        value, position = _varint(message, position)
        if tag & 7 == 2:
            yield tag >> 3, message[position : position + value]
            position += value


def _varint(message: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("a number that does not end")
