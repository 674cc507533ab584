"""What NVIDIA's libnvidia-container demands of a root before it mounts the driver's files there."""

import os

from tests.lab.ways import LIB


def refusals(rootfs, installation):
    """The places at which it would fail with "file creation failed"."""
    refused = []
    for source in installation.files:
        if "firmware" in source.parts:
            place = rootfs / f"usr/lib/firmware/nvidia/{installation.version}/{source.name}"
        elif source.name.endswith(f".so.{installation.version}"):
            place = rootfs / LIB.lstrip("/") / source.name
        elif source.name in ("nvidia-smi", "nvidia-debugdump", "nvidia-cuda-mps-control"):
            place = rootfs / "usr/bin" / source.name
        else:
            continue
        # It looks from the host, and spares itself the making if the mode is already right.
        if not (place.exists() and place.stat().st_mode == source.stat().st_mode):
            try:
                place.parent.mkdir(parents=True, exist_ok=True)
                os.close(os.open(place, os.O_CREAT | os.O_NOFOLLOW))
            except OSError:
                refused.append(source.name)
    return refused
