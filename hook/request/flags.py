"""Reading a request from a command's flags."""

from collections.abc import Mapping, Sequence
from typing import Any

from hook.config.settings import CAPABILITIES
from hook.request import capabilities
from hook.request.model import FLAGS, Asked

_LEFT_OUT = {
    "no_persistenced": "persistenced",
    "no_fabricmanager": "fabricmanager",
    "no_gsp_firmware": "firmware",
    "no_devbind": "nodes",
    "no_cntlibs": "cuda-compat",
    "no_cgroups": "rules",
}


def read(flags: Mapping[str, Any]) -> Asked:
    """`flags` are those of nvidia-container-cli, as click names them, and `capabilities`."""
    named = capabilities.split(flags.get("capabilities", ""))
    optional: Sequence[str] = [name for name in CAPABILITIES if flags.get(name)]
    without = [name for flag, name in _LEFT_OUT.items() if flags.get(flag)]
    return Asked(
        FLAGS,
        named=flags["device"],
        is_privileged=True,
        capabilities=named,
        optional_capabilities=capabilities.DEFAULT
        if "capabilities" in flags and not named
        else optional,
        requirements=[("--require", condition) for condition in flags.get("require", ())],
        mig_management=[
            (kind, f"--mig-{kind}", value)
            for kind in ("config", "monitor")
            for value in flags.get(f"mig_{kind}", ())
        ],
        imex_channels=flags.get("imex_channel", ()),
        without=without + ["cuda-compat"] * (flags.get("cuda_compat_mode") == "disabled"),
    )
