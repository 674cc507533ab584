"""What NVML last said of each GPU, kept across reboots for the times when it does not answer."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hook import files, jsonio, paths
from hook.config import Config
from hook.driver.gpus.inventory import Gpu

FORMAT = 1
_FACTS = {"bus_id": str, "model": str, "brand": str, "architecture": str, "mig_mode": bool}


def remember(gpus: Sequence[Gpu], config: Config) -> None:
    path = _path(config)
    known = _read(path)
    told = {
        gpu.uuid: {name: value for name in _FACTS if (value := getattr(gpu, name)) is not None}
        for gpu in gpus
        if gpu.uuid and not gpu.fault
    }
    # A GPU whose slot another has taken is gone, and one that is faulty may come back.
    taken = {facts["bus_id"] for facts in told.values()}
    kept = {uuid: facts for uuid, facts in known.items() if facts.get("bus_id") not in taken}
    if kept | told != known and paths.writable(os.path.dirname(path)):
        with suppress(OSError):
            files.write_atomic(path, jsonio.dumps({"format": FORMAT, "gpus": kept | told}))


def recall(gpus: Sequence[Gpu], config: Config) -> list[Gpu]:
    """GPUs from procfs, with what it does not tell."""
    known = _read(_path(config))
    return [_with(gpu, known.get(gpu.uuid) or _twin(gpu, known)) for gpu in gpus]


def _twin(gpu: Gpu, known: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Without a UUID it may be another card, but the same model in that slot has the same facts."""
    for facts in known.values() if not gpu.uuid else ():
        if (facts.get("bus_id"), facts.get("model")) == (gpu.bus_id, gpu.model):
            return facts
    return {}


def _with(gpu: Gpu, facts: dict[str, Any]) -> Gpu:
    return gpu.replace(
        brand=facts.get("brand", ""),
        architecture=facts.get("architecture", ""),
        mig_mode=gpu.mig_mode or facts.get("mig_mode"),
    )


def _path(config: Config) -> str:
    return f"{config.store or paths.STATE_DIR}/.gpus.json"


def _read(path: str) -> dict[str, dict[str, Any]]:
    known = (files.read_document(path, FORMAT) or {}).get("gpus")
    return {
        uuid: {name: value for name, value in facts.items() if type(value) is _FACTS.get(name)}
        for uuid, facts in (known.items() if isinstance(known, dict) else ())
        if isinstance(facts, dict)
    }
