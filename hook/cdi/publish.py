"""Keeping our spec in /var/run/cdi, where it hides no spec that an administrator wrote."""

import os
import re
from dataclasses import replace
from typing import Any

from hook import cdi, files, log, paths
from hook.cdi import generate
from hook.config import Config, cdi_cache, cdi_choices, cdi_parse, cdi_specs
from hook.config.cdi_specs import HEADING, NARROWED, NVIDIA_CHOICES, SpecFile, is_untouched
from hook.driver.facts import Driver
from hook.errors import GpuhookError, InputError
from hook.request import builder

# Where another tool's spec waits while ours has its place.
_SET_ASIDE = f"{paths.SYSTEM_RUN_DIR}/replaced-nvidia.yaml"
_GENERATORS = ("nvidia-cdi-hook", "nvidia-ctk", "gpuhook")


def publish(driver: Driver, config: Config, config_path: str) -> tuple[str, list[str]]:
    """What became of the spec, "written", "unchanged" or "skipped", and notes."""
    whole = generate.Choices(config_path=config_path, is_published=True)
    try:
        choices = _as_nvidias_service(whole, driver)
        spec, notes = generate.generate(driver, config, choices)
    except GpuhookError:
        if os.path.exists(NVIDIA_CHOICES) and not files.read_text(cdi.SPEC_PATH).startswith(
            HEADING + NARROWED
        ):
            withdraw()  # It may have devices that the file withholds.
        raise
    body = generate.render(spec, "yaml", "").decode()
    data = cdi_specs.sealed(body, is_narrowed=choices != whole).encode()
    with _lock():
        ours = cdi_parse.parse(data, cdi.SPEC_PATH)
        others = [one for one in cdi_cache.load(cdi.SPEC_DIRECTORIES) if not one.is_published]
        for other in others:
            is_here = cdi_specs.is_at_our_place(other.path)
            if (other.kind == ours.kind or (is_here and other.kind)) and not (
                is_here and _is_replaceable(other, ours)
            ):
                return "skipped", [
                    f"the CDI spec is skipped, since {other.path} defines {other.kind}; to have "
                    "gpuhook keep one, remove that file and run `gpuhook refresh`"
                ]
        present = files.read_text(cdi.SPEC_PATH)
        if present == data.decode():
            return "unchanged", notes
        if present and not present.startswith(HEADING):
            files.write_atomic(_SET_ASIDE, os.fsencode(present))
        files.make_directories(os.path.dirname(cdi.SPEC_PATH))
        files.write_atomic(cdi.SPEC_PATH, data)
    log.event("info", "cdi", f"wrote {cdi.SPEC_PATH}")
    return "written", notes


def differences(driver: Driver, config: Config) -> list[str]:
    """The names that the published spec lacks, should not have, or has with other nodes."""
    choices = _as_nvidias_service(generate.Choices(), driver)
    spec, _ = generate.generate(driver, config.replace(load_kmods=False), choices)
    right = {device["name"]: device["containerEdits"] for device in spec["devices"]}
    present = cdi_parse.read(cdi.SPEC_PATH).devices

    def essence(edits: Any) -> object:
        return edits and ([node["path"] for node in edits["deviceNodes"]], edits["env"])

    return [
        name
        for name in {**right, **present}
        if essence(right.get(name)) != essence(present.get(name))
    ]


def make_way() -> bool:
    """Withdraw our spec if someone has written one of its kind since. Says whether it did."""
    if not is_published():
        return False
    kind = cdi_parse.read(cdi.SPEC_PATH).kind
    # The spec that ours replaced would hide theirs just the same.
    return bool(cdi_specs.rivals(cdi_cache.load(cdi.SPEC_DIRECTORIES), kind)) and withdraw(False)


def is_published() -> bool:
    return is_untouched(files.read_text(cdi.SPEC_PATH))


def withdraw(restore: bool = True) -> bool:
    """Remove our spec, and put back the one that it replaced. False if it was not there."""
    with _lock():
        if not is_published():
            return False
        if restore and (theirs := files.read_text(_SET_ASIDE)):
            files.write_atomic(cdi.SPEC_PATH, os.fsencode(theirs))
        else:
            os.unlink(cdi.SPEC_PATH)
        files.remove(_SET_ASIDE)
    return True


def _is_replaceable(theirs: SpecFile, ours: SpecFile) -> bool:
    """Whether a tool generated it, and ours gives no name that it lacks and no further GPU."""

    def gpus(spec: SpecFile, name: str) -> set[str]:
        nodes = spec.devices[name].get("deviceNodes", ())
        return {
            node["path"] for node in nodes if re.fullmatch(r".*/nvidia(-cap)?\d+", node["path"])
        }

    programs = [os.path.basename(hook["path"]) for hook in theirs.common.get("hooks", ())]
    return (
        theirs.kind == ours.kind
        and bool(programs)
        and not files.read_text(theirs.path).startswith(HEADING)  # Ours, and edited since.
        and all(program in _GENERATORS for program in programs)
        and all(
            name in theirs.devices and gpus(ours, name) <= gpus(theirs, name)
            for name in ours.devices
        )
    )


def _as_nvidias_service(choices: generate.Choices, driver: Driver) -> generate.Choices:
    if not (variables := cdi_choices.read()):
        return choices
    chosen = variables.get("DEVICE_IDS", choices.device_ids)
    # A GPU that has failed costs only itself.
    found = driver.inventory.look_up(chosen)
    sound = tuple(one for one in chosen if one not in found or not found[one][0].fault)
    switches = Config(
        cdi_feature_flags=variables.get("FEATURE_FLAGS", ()),
        cdi_disabled_hooks=variables.get("DISABLED_HOOKS", ()),
    )
    (vendor, *_), (name, *_) = (
        variables.get("VENDOR") or ["nvidia.com"],
        variables.get("CLASS") or ["gpu"],
    )
    strategies = variables.get("DEVICE_NAME_STRATEGIES") or choices.strategies
    if not {*strategies} <= {*generate.STRATEGIES}:
        raise InputError(f"{NVIDIA_CHOICES} names an unknown device name strategy", "correct it")
    return replace(
        choices,
        kind=f"{vendor}/{name}",
        strategies=strategies,
        device_ids=sound or chosen,
        without=tuple(builder.withheld(switches)),
        with_all="".join(variables.get("NO_ALL_DEVICE", ())).lower() not in ("1", "t", "true"),
    )


def _lock() -> files.Descriptor:
    files.make_directories(paths.SYSTEM_RUN_DIR)
    return files.lock(f"{paths.SYSTEM_RUN_DIR}/cdi.lock", seconds=30)
