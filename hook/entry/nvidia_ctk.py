"""`nvidia-ctk`. Old CDI specs call its `hook` verb at every start, so that skips click."""

from __future__ import annotations


def main(args: list[str]) -> int:
    switches = 0
    while args[switches : switches + 1] in (["-d"], ["--debug"], ["--quiet"]):
        switches += 1
    if args[switches : switches + 1] == ["hook"]:
        from hook.entry import cdi_hook

        return cdi_hook.main(args[switches + 1 :])
    from hook.cli import nvidia_ctk

    return nvidia_ctk.main(args)
