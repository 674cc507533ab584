"""The node's config.toml, from the chart's `config` value or the toolkit pod's variables."""

import hashlib
import os

from hook import files
from hook.config import parse
from hook.errors import ConfigError

VARIABLE = "GPUHOOK_NODE_CONFIG"
PATH = "/etc/gpuhook/config.toml"
CHART, TOOLKIT = "the chart's `config`", f"the toolkit pod's {VARIABLE}"
_HEADINGS = {
    CHART: b"# From the `config` value of gpuhook's Helm chart, which replaces this file. Digest: ",
    TOOLKIT: b"# From the GPU Operator's toolkit pod, which replaces this file. Digest: ",
}


def apply(text: str, source: str = CHART) -> None:
    """Write `text`, or with none remove what an earlier release wrote. A node's own file stays."""
    data = text.removeprefix("\ufeff").encode(errors="surrogateescape")
    present = files.read(PATH) if os.path.exists(PATH) else None
    is_ours = present is not None and present.startswith((*_HEADINGS.values(),))
    if not data.strip():
        if is_ours:
            files.remove(PATH)
        return
    parse.parse(data, source)
    if os.path.lexists(PATH) and not is_ours:
        raise ConfigError(
            f"this node has its own {PATH}, which would take the place of the pod's settings",
            f"move its text to {source}, and remove the file",
        )
    # By digest, not by content: `gpuhook install` may have added to the file since.
    heading = _HEADINGS[source] + hashlib.sha256(data).hexdigest()[:16].encode() + b"\n"
    if present is None or not present.startswith(heading):
        files.make_directories(os.path.dirname(PATH))
        files.write_atomic(PATH, heading + data, durable=True)
