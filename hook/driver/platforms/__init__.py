"""The kinds of host that NVIDIA's driver runs on. `discrete` is the one that gpuhook serves."""

import os

_SIGNS = {"WSL2": ("/dev/dxg",), "Tegra": ("/etc/nv_tegra_release", "/dev/nvhost-ctrl")}


def unsupported() -> str:
    """The name of this host's platform, if it is one of the others."""
    return next((name for name, signs in _SIGNS.items() if any(map(os.path.exists, signs))), "")
