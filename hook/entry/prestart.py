"""The OCI hook: `gpuhook prestart`, and `nvidia-container-runtime-hook`."""

from __future__ import annotations

from hook import log, programs
from hook.entry import go_flags, hooks
from hook.errors import quote
from hook.request.model import HOOK, SHIM

_USAGE = "usage: nvidia-container-runtime-hook [-config FILE] [-debug] [-version] prestart"
_IDLE_VERBS = ("poststart", "poststop")


def main(args: list[str]) -> int:
    way, config_path = HOOK, ""
    verbs = []
    for word, flag, value in go_flags.read(args, lambda name: name == "config"):
        if not flag:
            verbs.append(word)
        elif flag == "config":
            config_path = value or ""
        elif flag == "finish":
            way = SHIM
        elif flag in ("version", "help", "h"):
            version = programs.version_text("NVIDIA Container Runtime Hook version")
            print(version if flag == "version" else _USAGE)
            return 0
        elif flag != "debug":
            log.to_stderr(f"unknown flag {quote(word)}; {_USAGE}")
            return 2
    if verbs[:1] == ["prestart"]:
        return hooks.run(way, config_path)
    if verbs and verbs[0] in _IDLE_VERBS:
        return 0
    log.to_stderr(f"unknown verb {quote(verbs[0])}; {_USAGE}" if verbs else _USAGE)
    return 2
