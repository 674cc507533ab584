"""Each target takes any bytes, and raises only if the parser has done something wrong."""

import contextlib
import json
import os
import tempfile

from hook.config import Config
from hook.errors import GpuhookError, describe
from hook.image import compat, ldcache
from hook.image.elf import Elf
from hook.oci import Spec
from hook.request import builder, environment, requirements
from hook.request.model import HOOK, Untouched

ADDITIONS = [
    ldcache.Entry(name, f"/driver/{name}", 0x303)
    for name in ("libcuda.so.1", "libnvidia-ml.so.1", "libEGL_nvidia.so.0")
]
FACTS = {"cuda": "12.4", "driver": "550.163.01", "arch": "8.0", "brand": "Tesla"}
VARIABLES = (
    "NVIDIA_VISIBLE_DEVICES",
    "NVIDIA_DRIVER_CAPABILITIES",
    "NVIDIA_IMEX_CHANNELS",
    "CUDA_VERSION",
    "NVIDIA_REQUIRE_CUDA",
    "LD_LIBRARY_PATH",
    "NVIDIA_MIG_CONFIG_DEVICES",
    "GPUHOOK_ON_UNAVAILABLE",
)


def cache(data):
    try:
        before = ldcache.Cache(data)
    except ValueError:
        return
    merged = before.merged(ADDITIONS, ["/driver/"])
    assert len(merged) <= 2 * len(data) + 1024
    after = set(ldcache.Cache(merged).entries())
    assert set(ADDITIONS) <= after <= {*before.entries(), *ADDITIONS}
    replaced = [(ldcache.sort_key(entry.name.encode()), entry.flags) for entry in ADDITIONS]
    for entry in set(before.entries()) - after:
        key = ldcache.sort_key(os.fsencode(entry.name)[:255])
        assert entry.path.startswith("/driver/") or (key, entry.flags) in replaced


@contextlib.contextmanager
def opened(data):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(data)
        yield file.fileno()


def elf(data):
    with opened(data) as fd:
        for read in (Elf.soname, Elf.notes, Elf.cache_flags, compat.supported_branches):
            try:
                found = read(Elf(fd))
            except ValueError:
                continue
            assert data.startswith(b"\x7fELF")
            assert not isinstance(found, str) or os.fsencode(found) in data


def spec_of(env, **fields):
    process = {"env": [f"{name}={value}" for name, value in env.items()]}
    return Spec(json.dumps({"process": process, **fields}).encode(), "/bundle", "config.json")


def container_request(data):
    """Each line is the value of one variable."""
    env = dict(zip(VARIABLES, os.fsdecode(data).split("\n"), strict=False))
    try:
        asked = builder.build(environment.read(spec_of(env), HOOK), Config())
    except Untouched:
        return
    except GpuhookError as error:
        _check_message(error)
        return
    assert all(name in env["NVIDIA_VISIBLE_DEVICES"] for name in asked.devices)
    assert {*asked.needed} <= {*asked.capabilities} <= {*Config.supported_capabilities}
    assert all(0 <= channel < 2**20 for channel in asked.imex_channels)
    assert not asked.mig_management


def requirement(data):
    try:
        warnings = requirements.enforce([("NVIDIA_REQUIRE_X", os.fsdecode(data))], [FACTS])
    except GpuhookError as error:
        _check_message(error)
    else:
        assert not warnings


def _check_message(error):
    assert str(error).isprintable()
    assert len(describe(error)) < 2000


TARGETS = {"cache": cache, "elf": elf, "request": container_request, "requirement": requirement}
