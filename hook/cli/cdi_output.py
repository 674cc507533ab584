"""What `gpuhook cdi` and `nvidia-ctk cdi` share."""

import os
import sys
from collections.abc import Sequence

import click

from hook import cdi, config, log, paths
from hook.cdi import generate, publish
from hook.cli.options import stacked
from hook.config import Config
from hook.driver import platforms, ready_driver
from hook.driver.gpus.inventory import Need
from hook.engines import disk
from hook.errors import InputError, quote

# The modes that name a platform, which must be this host's.
_PLATFORMS = {"csv": "tegra", "wsl": "wsl"}
MODES = ("auto", "nvml", *_PLATFORMS, *generate.EXTRA_CLASSES)


def named_config() -> str:
    """The config.toml that was named to this command, which a hook would not find by itself."""
    named = click.get_current_context().meta.get("config") or os.environ.get(config.PATH_VARIABLE)
    return os.path.abspath(named) if named else ""


def listed(values: Sequence[str]) -> list[str]:
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


generate_options = stacked(
    click.option("--output", "-o", metavar="FILE", help="Write here, not to standard output."),
    click.option(
        "--format",
        "syntax",
        type=click.Choice(["yaml", "json"], case_sensitive=False),
        help="Default: by the name of --output, or else yaml.",
    ),
    click.option(
        "--device-name-strategy",
        "strategies",
        metavar="WAY",
        multiple=True,
        help="index (0, 0:1), type-index (gpu0, mig0:1) or uuid. Default: index and uuid.",
    ),
    click.option(
        "--device-id", "device_ids", metavar="ID", multiple=True, help="Describe only these."
    ),
    click.option("--no-all-device", is_flag=True, help="Leave the device named all out."),
    click.option("--vendor", default="nvidia.com", show_default=True, help="Of the kind."),
    click.option("--class", "class_name", help="Of the kind. Default: gpu, or by the mode."),
    click.option(
        "--mode",
        "--discovery-mode",
        default="auto",
        help=f"auto, nvml, csv or wsl for GPUs, or one of {', '.join(generate.EXTRA_CLASSES)}.",
    ),
)


def write_spec(
    settings: Config,
    output: str | None,
    syntax: str | None,
    strategies: Sequence[str],
    device_ids: Sequence[str],
    no_all_device: bool,
    vendor: str,
    class_name: str | None,
    mode: str,
    hook_path: str = "",
) -> None:
    mode = mode.lower()
    if mode not in MODES:
        raise InputError(f"--mode={mode} is not supported", f"choose from {', '.join(MODES)}")
    if mode in _PLATFORMS and _PLATFORMS[mode] != (platform := platforms.current(settings)).NAME:
        raise InputError(f"--mode={mode} has no meaning on {platform.TITLE}", "leave it out")
    for way in listed(strategies):
        if way not in generate.STRATEGIES:
            known = ", ".join(generate.STRATEGIES)
            raise InputError(f"{quote(way)} is not a device name strategy", f"choose from {known}")
    choices = generate.Choices(
        f"{vendor}/{class_name or generate.EXTRA_CLASSES.get(mode, 'gpu')}",
        listed(strategies) or generate.Choices.strategies,
        listed(device_ids) or generate.Choices.device_ids,
        not no_all_device,
        hook_path,
        named_config(),
    )
    driver = ready_driver(settings, settings.supported_capabilities, Need(["all"], is_fresh=True))
    if mode in generate.EXTRA_CLASSES:
        spec = generate.generate_extra(mode, driver, settings, choices)
    else:
        spec, warnings = generate.generate(driver, settings, choices)
        for warning in warnings:
            log.report(f"warning: {warning}")
    if not output or output in ("-", "/dev/stdout"):
        sys.stdout.buffer.write(generate.render(spec, syntax or "yaml"))
        return
    suffix = os.path.splitext(output)[1].removeprefix(".")
    syntax = syntax or ("json" if suffix == "json" else "yaml")
    # An engine reads no file with another ending.
    path = output if suffix in ("json", "yaml") else f"{output}.{syntax}"
    disk.write(os.path.abspath(path), generate.render(spec, syntax), is_link=False)
    log.to_stderr(f"Wrote {path}: {len(spec['devices'])} devices, CDI {spec['cdiVersion']}")
    if not paths.is_rootless() and publish.make_way():
        log.to_stderr(f"Removed {cdi.SPEC_PATH}, which would have hidden it")


spec_dir_option = click.option(
    "--spec-dir",
    "directories",
    metavar="DIR",
    multiple=True,
    default=cdi.SPEC_DIRECTORIES,
    show_default=True,
    help="Where specs are; may be repeated.",
)
