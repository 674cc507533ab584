"""As much of D-Bus as talking to systemd takes. A library's import alone would cost a start."""

from __future__ import annotations

import _socket
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

_CALL, _RETURN, _ERROR = 1, 2, 3
_PATH, _INTERFACE, _MEMBER, _ERROR_NAME, _REPLY_SERIAL, _DESTINATION, _SIGNATURE = (
    1,
    2,
    3,
    4,
    5,
    6,
    8,
)
_HEADER = "yyyyuua(yv)"
_FIXED_HEADER_SIZE = 16
_INTEGER_SIZES = {"y": 1, "b": 4, "u": 4, "t": 8}
_ALIGNMENT = {**_INTEGER_SIZES, "s": 4, "o": 4, "a": 4, "g": 1, "v": 1, "(": 8}


class RemoteError(Exception):
    """The peer answered with an error. `args` are its name and its message."""


def _split(signature: str) -> list[str]:
    """A signature's complete types: "sa(ss)" has "s" and "a(ss)"."""
    types = []
    start = depth = 0
    for end, char in enumerate(signature, 1):
        depth += (char == "(") - (char == ")")
        if depth == 0 and char != "a":
            types.append(signature[start:end])
            start = end
    return types


def pack(signature: str, values: Sequence[Any], out: bytearray | None = None) -> bytearray:
    """A variant is given as (signature, value)."""
    out = bytearray() if out is None else out
    for kind, value in zip(_split(signature), values, strict=True):
        out += bytes(-len(out) % _ALIGNMENT[kind[0]])
        if kind in _INTEGER_SIZES:
            out += int(value).to_bytes(_INTEGER_SIZES[kind], "little")
        elif kind in ("s", "o", "g"):
            text = value.encode()
            out += len(text).to_bytes(_ALIGNMENT[kind], "little") + text + b"\0"
        elif kind == "v":
            pack("g" + value[0], value, out)
        elif kind[0] == "(":
            pack(kind[1:-1], value, out)
        else:
            length_at = len(out)
            out += bytes(4 + -(length_at + 4) % _ALIGNMENT[kind[1]])
            start = len(out)
            pack(kind[1:] * len(value), value, out)
            out[length_at : length_at + 4] = (len(out) - start).to_bytes(4, "little")
    return out


class Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0

    def unpack(self, signature: str) -> list[Any]:
        """A variant comes back as its bare value."""
        return [self._value(kind) for kind in _split(signature)]

    def _take(self, size: int) -> bytes:
        self._position += size
        if self._position > len(self._data):
            raise ValueError("truncated D-Bus message")
        return self._data[self._position - size : self._position]

    def _align(self, kind: str) -> None:
        self._take(-self._position % _ALIGNMENT[kind[0]])

    def _value(self, kind: str) -> Any:
        self._align(kind)
        if kind == "v":
            return self._value(self._value("g"))
        if kind[0] == "(":
            return tuple(self.unpack(kind[1:-1]))
        number = int.from_bytes(self._take(_ALIGNMENT[kind[0]]), "little")
        if kind in _INTEGER_SIZES:
            return number
        if kind[0] != "a":
            return self._take(number + 1)[:-1].decode()
        self._align(kind[1:])
        end = self._position + number
        items = []
        while self._position < end:
            items.append(self._value(kind[1:]))
        return items


class Connection:
    """A direct connection to a peer, with no bus in between."""

    def __init__(self, address: str, destination: str, timeout: float) -> None:
        self._destination = destination
        self._serial = 0
        self._received = b""
        self._socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        try:
            self._socket.settimeout(timeout)
            self._socket.connect(address)
            self._authenticate()
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self._socket.close()

    def call(
        self, path: str, interface: str, member: str, signature: str, *arguments: Any
    ) -> list[Any]:
        self._serial += 1
        body = pack(signature, arguments)
        fields = [
            (_PATH, ("o", path)),
            (_INTERFACE, ("s", interface)),
            (_MEMBER, ("s", member)),
            (_DESTINATION, ("s", self._destination)),
            (_SIGNATURE, ("g", signature)),
        ]
        header = pack(_HEADER, (ord("l"), _CALL, 0, 1, len(body), self._serial, fields))
        self._send(bytes(header + bytes(-len(header) % 8) + body))
        while True:
            kind, header_bytes, body_bytes = self._next_message()
            if kind not in (_RETURN, _ERROR):
                continue  # systemd sends its signals to every direct connection.
            reply = dict(Reader(header_bytes).unpack(_HEADER)[-1])
            if reply.get(_REPLY_SERIAL) == self._serial:
                values = Reader(body_bytes).unpack(reply.get(_SIGNATURE, ""))
                if kind == _ERROR:
                    raise RemoteError(reply[_ERROR_NAME], *values[:1])
                return values

    def _authenticate(self) -> None:
        user = str(os.geteuid()).encode().hex()
        # BEGIN goes with AUTH, and the first call only after the answer: systemd can overlook
        # a call that it reads together with BEGIN.
        self._send(f"\0AUTH EXTERNAL {user}\r\nBEGIN\r\n".encode())
        while b"\r\n" not in self._received:
            self._receive(len(self._received) + 1)
        answer, _, self._received = self._received.partition(b"\r\n")
        if not answer.startswith(b"OK "):
            raise PermissionError(f"D-Bus authentication failed: {answer!r}")

    def _send(self, data: bytes) -> None:
        self._socket.sendall(data, _socket.MSG_NOSIGNAL)

    def _receive(self, size: int) -> None:
        while len(self._received) < size:
            chunk = self._socket.recv(1 << 16)
            if not chunk:
                raise ConnectionResetError("the D-Bus peer hung up")
            self._received += chunk

    def _next_message(self) -> tuple[int, bytes, bytes]:
        self._receive(_FIXED_HEADER_SIZE)
        _, kind, _, _, body_size, _, fields_size = Reader(self._received).unpack("yyyyuuu")
        body_start = _FIXED_HEADER_SIZE + fields_size + -fields_size % 8
        end = body_start + body_size
        self._receive(end)
        message, self._received = self._received[:end], self._received[end:]
        return kind, message[:body_start], message[body_start:]
