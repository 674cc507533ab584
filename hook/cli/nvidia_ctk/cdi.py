import os
from typing import Any

import click

from hook import log
from hook.cdi import specs
from hook.cli import cdi_output, running
from hook.cli.nvidia_ctk.unsupported import ignored, refusal, refused, refused_verb
from hook.cli.output import print_line

_ONE_HOOK = "its spec has one hook, which config.toml governs"
_AT_EACH_START = "each start reads the lists; see `modes.csv` in config.toml"


@click.group("cdi")
def group() -> None:
    """Write and list CDI specs."""


@group.command("generate")
@cdi_output.generate_options
@click.option("--driver-root", metavar="DIR", help="It must be the one in config.toml.")
@click.option("--dev-root", metavar="DIR", help="It must be the one in config.toml.")
@click.option("--nvidia-cdi-hook-path", "hook_path", metavar="FILE", help="For the spec to call.")
@ignored("--nvidia-ctk-path")
@ignored("--ldconfig-path")
@ignored("--library-search-path")
@ignored("--config-search-path")
@refused("--disable-hook", "--disable-hooks", instead=_ONE_HOOK)
@refused("--enable-hook", "--enable-hooks", instead=_ONE_HOOK)
@refused("--feature-flag", "--feature-flags", instead="leave it out")
@refused("--csv.file", instead=_AT_EACH_START)
@refused("--csv.ignore-pattern", instead=_AT_EACH_START)
@refused("--csv.compat-container-root", instead=_AT_EACH_START)
def generate(
    driver_root: str | None, dev_root: str | None, hook_path: str | None, **options: Any
) -> None:
    """Write a CDI spec for this host's GPUs."""
    settings = running.settings()
    # The spec's hook finds the driver at each start, by config.toml.
    found_unasked = [settings.root] if settings.root else ["/", "/run/nvidia/driver"]
    for flag, value, known, key in (
        ("--driver-root", driver_root, found_unasked, "nvidia-container-cli.root"),
        ("--dev-root", dev_root, [settings.dev_root, "/", *found_unasked], "gpuhook.dev-root"),
    ):
        if value and os.path.abspath(value) not in known:
            advice = f"first run `nvidia-ctk config --in-place --set {key}={value}`"
            raise refusal(f"a {flag} that config.toml does not have", advice)
    cdi_output.write_spec(
        settings, **options, hook_path=os.path.abspath(hook_path) if hook_path else ""
    )


@group.command("list")
@cdi_output.spec_dir_option
def list_devices(directories: tuple[str, ...]) -> None:
    """List the CDI devices that engines can resolve."""
    listing = specs.survey(cdi_output.listed(directories))
    for problem in listing.problems:
        log.to_stderr(f"nvidia-ctk: warning: {problem}")
    log.to_stderr(f"Found {len(listing.devices)} CDI devices")
    for name in sorted(listing.devices):
        print_line(name)


refused_verb(group, "transform", "its specs name no file of the driver, so need no new root")
