import os
from typing import Any

import click

from hook import log
from hook.cli import changes, running
from hook.cli.nvidia_ctk.unsupported import ignored, refusal
from hook.engines import hooks_d, own, podman, setup
from hook.engines.base import Engine, Options
from hook.engines.containerd import Containerd
from hook.engines.crio import Crio
from hook.engines.docker import Docker
from hook.errors import InputError, quote
from hook.node import tarball

_SHIM, _HOOK = "nvidia-container-runtime", "nvidia-container-runtime-hook"


@click.group("runtime")
def group() -> None:
    """Set a container engine up."""


@group.command("configure")
@click.option("--runtime", default="docker", help="docker (the default), containerd or crio.")
@click.option("--config", default="", metavar="FILE", help="The engine's configuration.")
@click.option("--drop-in-config", "drop_in", default="", metavar="FILE", help="CRI-O's drop-in.")
@click.option("--executable-path", "program", default="", metavar="FILE", help="Of containerd.")
@ignored("--config-source")
@click.option("--dry-run", is_flag=True, help="Show the changes as a diff, and make none.")
@click.option("--nvidia-runtime-name", "name", default="nvidia", help="Default: nvidia.")
@click.option(
    "--nvidia-runtime-path",
    "--runtime-path",
    "shim",
    default=_SHIM,
    metavar="FILE",
    help="Default: gpuhook's shim.",
)
@click.option(
    "--nvidia-set-as-default",
    "--set-as-default",
    "set_as_default",
    is_flag=True,
    help="Make it the default runtime.",
)
@click.option(
    "--cdi.enabled", "--cdi.enable", "--enable-cdi", "enable_cdi", is_flag=True, help="Turn CDI on."
)
@click.option("--config-mode", "mode", default="", help="config-file (the default) or oci-hook.")
@click.option("--oci-hook-path", "hook_file", default="", metavar="FILE", help="The hooks.d file.")
@click.option(
    "--nvidia-runtime-hook-path",
    "hook",
    default=_HOOK,
    metavar="FILE",
    help="Default: gpuhook's hook.",
)
def configure(
    runtime: str,
    config: str,
    drop_in: str,
    program: str,
    dry_run: bool,
    name: str,
    shim: str,
    mode: str,
    hook_file: str,
    hook: str,
    **choices: Any,
) -> None:
    """Add a runtime to an engine's configuration.

    Restarts nothing. `gpuhook uninstall` undoes it.
    """
    if not name or name == "runc" or not name.isprintable():
        raise InputError(f"{quote(name)} cannot be the runtime's name", "choose another")
    config, drop_in = (path and os.path.abspath(path) for path in (config, drop_in))
    engine: Engine
    if mode in ("oci-hook", "hook"):
        path = os.path.abspath(hook_file or f"{hooks_d.DEFAULT_DIRECTORY}/{hooks_d.FILE_NAME}")
        engine = podman.HooksFile(path, own.program(hook) if hook == _HOOK else hook)
    elif mode not in ("", "config", "config-file"):
        raise refusal(f"--config-mode={mode}", "use config-file or oci-hook")
    elif runtime == "docker":
        engine = Docker(config)
    elif runtime == "containerd":
        engine = Containerd(config, program)
        if drop_in:
            log.to_stderr("nvidia-ctk: warning: --drop-in-config is ignored for containerd")
    elif runtime in ("crio", "cri-o"):
        is_drop_in = os.path.dirname(config).endswith(".d")
        paths = ("", config) if is_drop_in and not drop_in else (config, drop_in)
        engine = Crio(*paths, takes_hooks=False)
    else:
        raise refusal(
            f"--runtime={runtime}", "use docker, containerd or crio, or `gpuhook install`"
        )
    settings = running.settings(read_only=dry_run)
    options = Options(
        own.program(own.SHIM) if shim == _SHIM else shim,
        runtime_name=name,
        hook=isinstance(engine, podman.HooksFile),
        by_nvidias_name=shim == _SHIM,
        is_given=shim != _SHIM,
        settings=settings,
        **choices,
    )
    if not dry_run:
        tarball.ensure_a_copy()
    with setup.locked_record(dry_run) as record:
        planned = setup.plan([engine], options, record)
        if not dry_run:
            setup.carry_out(planned, record, "never")
    changes.show(planned, as_json=False, dry_run=dry_run)
