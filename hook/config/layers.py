"""One set of settings from all the host's files: a restriction holds wherever it was written."""

from collections.abc import Mapping
from typing import Any

from hook.config.parse import parse
from hook.config.schema import KEYS
from hook.config.settings import Config
from hook.record import plain


def merge(contents: Mapping[str, bytes], in_force: str, nvidias: str) -> dict[str, Any]:
    """`nvidias` is the file that NVIDIA's toolkit would go by. It and `in_force` may be ""."""
    settings = parse(contents.get(in_force, b""), in_force)
    origins, own = settings["origins"], {*settings["origins"]}
    for path in sorted(contents.keys() - {in_force}, key=lambda path: (path != nvidias, path)):
        other = parse(contents[path], path, is_in_force=False)
        for key in KEYS.values():
            name = key.setting
            if name not in other or name in own:
                continue
            so_far = plain(settings.get(name, getattr(Config, name)))
            if key.steers and path == nvidias:
                settings[name], origins[name] = other[name], other["origins"][name]
            elif key.stricter and (tighter := key.stricter(so_far, other[name])) != so_far:
                settings[name], origins[name] = tighter, other["origins"][name]
    if not settings.get("accept_envvar_unprivileged", True):
        # Users write pod annotations. A prefix counts only if whoever hardened the host named it.
        hardening = origins["accept_envvar_unprivileged"]
        if origins.get("annotation_prefixes", [None])[0] not in (in_force, hardening[0]):
            settings["annotation_prefixes"], origins["annotation_prefixes"] = [], hardening
    return settings
