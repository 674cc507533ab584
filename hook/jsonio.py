"""JSON through the standard library's C core. `import json` drags in `re`, a third of a start."""

from __future__ import annotations

import _json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_core: Any = _json


def _refuse(value: object) -> None:
    raise ValueError(f"{value!r} is not JSON")


class _Decoding:
    strict = True
    object_hook = object_pairs_hook = None
    parse_float = float
    parse_int = int
    parse_constant = staticmethod(_refuse)


_scan = _core.make_scanner(_Decoding)


def loads(data: bytes) -> Any:
    """Parse UTF-8 JSON, with or without a BOM. Raises ValueError, naming the line."""
    text = data.removeprefix(b"\xef\xbb\xbf").decode(errors="surrogateescape")
    trimmed = text.strip(" \t\r\n")
    try:
        value, end = _scan(trimmed, 0)
        if end == len(trimmed):
            return value
    except RecursionError:
        raise ValueError("nested too deeply") from None
    except (StopIteration, ValueError, SystemError):
        pass  # The core can only word its errors once `json` is loaded.
    import json

    return json.loads(text, parse_constant=_refuse)


def dumps(value: Any) -> bytes:
    encode = _core.make_encoder(
        None, _refuse, _core.encode_basestring_ascii, None, ":", ",", False, False, False
    )
    return "".join(encode(value, 0)).encode()
