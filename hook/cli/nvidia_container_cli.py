"""`nvidia-container-cli`, with NVIDIA's flags and layouts."""

import os
from collections.abc import Callable
from typing import Any

import click

from hook import __version__, log, programs
from hook.cli import injection, output
from hook.cli.options import stacked
from hook.cli.running import run, settings
from hook.config import Config
from hook.driver.gpus.inventory import Gpu

_CAPABILITY_LETTERS = {
    "compute": "c",
    "utility": "u",
    "video": "v",
    "graphics": "g",
    "display": "D",
    "ngx": "n",
}
_LISTED = {"libraries": "l", "binaries": "b", "ipcs": "i", "firmwares": "f"}
_GPU_LABELS = (
    "Device Index",
    "Device Minor",
    "Model",
    "Brand",
    "GPU UUID",
    "Bus Location",
    "Architecture",
)
_DRIVER_LABELS = ("NVRM version", "CUDA version")


def _flags(letters: dict[str, str], help_text: str) -> Callable[[Any], Any]:
    spellings = {
        name: [f"--{name}", *[f"-{letter}"] * bool(letter)] for name, letter in letters.items()
    }
    return stacked(
        *(
            click.option(*spellings[name], is_flag=True, help=help_text.format(name))
            for name in letters
        )
    )


_device_options = stacked(
    click.option("-d", "--device", metavar="IDS", multiple=True, help="GPUs, or all."),
    click.option("--mig-config", metavar="IDS", multiple=True),
    click.option("--mig-monitor", metavar="IDS", multiple=True),
    click.option("--imex-channel", metavar="IDS", multiple=True),
    _flags({"no-persistenced": "", "no-fabricmanager": ""}, "Omit its socket."),
)


@click.group("nvidia-container-cli")
@click.version_option(
    __version__, "-V", "--version", message=programs.version_text("cli-version:", "lib-version:")
)
@click.option("-d", "--debug", metavar="FILE", envvar="NVC_DEBUG_FILE", help="Log to this file.")
@click.option("-k", "--load-kmods", is_flag=True, help="Load the kernel modules.")
@click.option("-n", "--no-pivot", is_flag=True, help="Has no effect.")
@click.option("-u", "--user", metavar="UID[:GID]", help="Ask NVML as this user.")
@click.option("-r", "--root", metavar="PATH", help="The driver root.")
@click.option("-l", "--ldcache", metavar="FILE", help="The driver root's ld.so.cache.")
@click.option("--no-create-imex-channels", is_flag=True, help="Refuse channels with no node.")
@click.pass_context
def cli(context: click.Context, /, **flags: Any) -> None:
    """gpuhook, as NVIDIA's command for giving GPUs to containers."""
    config = settings()
    log.Sinks.debug_file = flags["debug"] or config.hook_log
    context.obj = config.replace(
        root=os.path.abspath(flags["root"]) if flags["root"] else config.root,
        ldcache=flags["ldcache"] or config.ldcache,
        user=flags["user"] or config.user,
        load_kmods=flags["load_kmods"],
        disable_imex_channel_creation=flags["no_create_imex_channels"]
        or config.disable_imex_channel_creation,
    )


def _gpu_fields(gpu: Gpu) -> list[str]:
    domain, colon, address = gpu.bus_id.partition(":")
    bus = f"{domain:0>8}:{address}" if colon else ""
    values = (gpu.index, gpu.minor, gpu.model, gpu.brand, gpu.uuid, bus, gpu.architecture)
    return ["" if value is None else str(value) for value in values]


@cli.command()
@click.option("--csv", is_flag=True, help="Print comma-separated values.")
@click.pass_obj
def info(config: Config, csv: bool) -> None:
    """Report the driver and its GPUs."""
    driver = injection.query_driver(config, migs=False)
    versions = [driver.files.version, driver.files.cuda]
    gpus = [_gpu_fields(gpu) for gpu in driver.inventory.gpus]
    if csv:
        lines = [",".join(row) for row in (_DRIVER_LABELS, versions, (), _GPU_LABELS, *gpus)]
    else:
        lines = []
        for labels, values in ((_DRIVER_LABELS, versions), *((_GPU_LABELS, gpu) for gpu in gpus)):
            lines += [
                f"{label + ':':<15} {value}" for label, value in zip(labels, values, strict=True)
            ]
            lines.append("")
        lines.pop()
    for line in lines:
        output.print_line(line)


@cli.command("list")
@_device_options
@_flags(_LISTED, "List the {}.")
@click.option("--compat32", is_flag=True, help="With the 32-bit libraries.")
@click.pass_obj
def list_paths(config: Config, /, **flags: Any) -> None:
    """List the driver's nodes and files. With no option, all of them."""
    if not any(value for name, value in flags.items() if not name.startswith("no_")):
        flags |= {"device": ["all"], "compat32": True, **dict.fromkeys(_LISTED, True)}
    flags["devices"] = any(
        flags[name] for name in ("device", "imex_channel", "mig_config", "mig_monitor")
    )
    flags["libraries32"] = flags["libraries"] and flags["compat32"]
    for kind, paths in injection.listing({**flags, "capabilities": "all"}, config).items():
        for path in paths if flags.get(kind) else ():
            output.print_line(path)


@cli.command()
@click.argument("rootfs")
@click.option("-p", "--pid", type=click.IntRange(1), help="The container (default: our parent).")
@_device_options
@click.option("-r", "--require", metavar="EXPR", multiple=True, help="A condition to enforce.")
@click.option("-l", "--ldconfig", metavar="PATH", help="Has no effect: no ldconfig is run.")
@_flags({**_CAPABILITY_LETTERS, "compat32": ""}, "Give the {} capability.")
@click.option("--no-cgroups", is_flag=True, help="Write no device rules.")
@click.option("--no-devbind", is_flag=True, help="Make no device nodes.")
@click.option("--no-gsp-firmware", is_flag=True, help="Omit the firmware.")
@click.option("--no-cntlibs", is_flag=True, help="Never use the image's CUDA compat libraries.")
@click.option("--cuda-compat-mode", type=click.Choice(["mount", "ldconfig", "disabled"]))
@click.pass_obj
def configure(config: Config, /, rootfs: str, pid: int | None, **flags: Any) -> None:
    """Give GPUs to the container whose root is ROOTFS."""
    injection.configure(flags, pid, rootfs, config)


def main(args: list[str]) -> int:
    # --user takes a value only after "=", and without one it means the caller.
    verb_at = next((at for at, word in enumerate(args) if word in cli.commands), len(args))
    caller = f"--user={os.geteuid()}:{os.getegid()}"
    leading = [caller if word in ("-u", "--user") else word for word in args[:verb_at]]
    return run(cli, [*leading, *args[verb_at:]], usage_status=1)
