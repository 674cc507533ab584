"""The chart's `config` value, as the node's config.toml."""

import hashlib
import os

from hook import files
from hook.config import parse
from hook.errors import ConfigError

VARIABLE = "GPUHOOK_NODE_CONFIG"
PATH = "/etc/gpuhook/config.toml"
_HEADING = b"# From the `config` value of gpuhook's Helm chart, which replaces this file. Digest: "


def apply(text: str) -> None:
    """Write `text`, or with none remove what an earlier release wrote. A node's own file stays."""
    data = text.removeprefix("\ufeff").encode(errors="surrogateescape")
    present = files.read(PATH) if os.path.exists(PATH) else None
    is_ours = present is not None and present.startswith(_HEADING)
    if not data.strip():
        if is_ours:
            files.remove(PATH)
        return
    parse.parse(data, "the chart's `config`")
    if os.path.lexists(PATH) and not is_ours:
        raise ConfigError(
            f"the chart has a `config`, and this node has its own {PATH}", "remove one of the two"
        )
    # By digest, not by content: `gpuhook install` may have added to the file since.
    heading = _HEADING + hashlib.sha256(data).hexdigest()[:16].encode() + b"\n"
    if present is None or not present.startswith(heading):
        files.make_directories(os.path.dirname(PATH))
        files.write_atomic(PATH, heading + data, durable=True)
