"""Putting gpuhook on the node and taking it off. This runs on the node, from the node's copy."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from hook import files, log, paths, programs
from hook.config import Config
from hook.engines import disk, install_record, links_and_units, own
from hook.errors import GpuhookError
from hook.node import chart_config, tarball, usage
from hook.node.bundles import Bundles
from hook.node.toolkit_layout import Layout

LOCK = f"{paths.SYSTEM_RUN_DIR}/node.lock"
# What the CDI specs of NVIDIA's device plugin call, unless it is told otherwise.
PLUGINS_CTK = "/usr/bin/nvidia-ctk"
REMOVAL_AT_BOOT = "/etc/tmpfiles.d/gpuhook-removed.conf"


class NodeError(GpuhookError):
    stage = "node"


def take_turn(wait: bool = True) -> None:
    """One of gpuhook's pods at a time. The turn lasts through an exec, until the process ends."""
    files.make_directories(paths.SYSTEM_RUN_DIR)
    try:
        lock = files.lock(LOCK, wait=False)
    except BlockingIOError:
        if not wait:
            raise NodeError(
                "a pod of gpuhook's chart looks after this node already",
                "uninstall the chart, or keep it off the nodes that have the operator's toolkit",
            ) from None
        log.report("waiting for the other gpuhook pod on this node to end")
        lock = files.lock(LOCK)
    os.set_inheritable(lock, True)


def install(bundles: Bundles, bundle: Path, options: Sequence[str]) -> None:
    with undisturbed():
        chart_config.apply(os.environ.pop(chart_config.VARIABLE, ""))
        make_current(bundles, bundle)
        _run(bundle, "install", *options)
        _link_for_plugin(bundles)
    prune(bundles)


def make_current(bundles: Bundles, bundle: Path) -> None:
    files.remove(REMOVAL_AT_BOOT)
    with bundles.lock():
        changed = bundles.switch_to(bundle)
    log.report(f"{bundles.current} is {'now' if changed else 'already'} {bundle.name}")


def prune(bundles: Bundles) -> None:
    with bundles.lock():
        for name in bundles.prune(itertools.chain(usage.programs(), usage.container_records())):
            log.report(f"removed the unused bundle {name}")


def uninstall(bundles: Bundles, bundle: Path, ready_file: str) -> None:
    with undisturbed():
        # One set elsewhere may share its directory with other things, and is its owner's to remove.
        store = Config().store
        _run(bundle, "uninstall")
        if ready_file:
            files.remove(ready_file)
        chart_config.apply("")
        for link in _leading_to(bundles, [PLUGINS_CTK]):
            files.remove(link)
        toolkit = Layout.beside(bundles)
        # Once NVIDIA's toolkit has taken its place back, these are none.
        toolkit_links = _leading_to(bundles, toolkit.programs())
        if toolkit_links:
            toolkit.withdraw()
        if reason := _why_still_needed(bundles):
            # Not the toolkit's links: by the next boot, those may be NVIDIA's programs.
            _remove_at_boot([*map(str, bundles.paths()), store, *_links_in_use(bundles)])
            log.report(f"{reason}, so it stays until the next boot")
            return
        for link in toolkit_links:
            files.remove(link)
        shutil.rmtree(store, ignore_errors=True)
        with bundles.lock():
            bundles.remove()
        files.remove(REMOVAL_AT_BOOT)
        log.report(f"removed gpuhook from {bundles.directory}")


def _link_for_plugin(bundles: Bundles) -> None:
    """NVIDIA's own program, if it is there, serves those specs as well."""
    target = f"{bundles.current}/compat/nvidia-ctk"
    if os.path.exists(PLUGINS_CTK):
        return
    if disk.is_writable(os.path.dirname(PLUGINS_CTK)):
        disk.write(PLUGINS_CTK, disk.Link(target), is_link=True)
    else:
        log.report(
            f"{PLUGINS_CTK} cannot be made here; if NVIDIA's device plugin has a CDI strategy, "
            f"give it NVIDIA_CDI_HOOK_PATH={target}"
        )


def _leading_to(bundles: Bundles, links: Sequence[str]) -> list[str]:
    return [
        link
        for link in filter(os.path.islink, links)
        if bundles.is_called_by(os.readlink(link)) or bundles.is_called_by(os.path.realpath(link))
    ]


def _links_in_use(bundles: Bundles) -> list[str]:
    """What `uninstall` has left, because containers or an engine still call the shim by it."""
    links = [f"{links_and_units.LINK_DIRECTORY}/{name}" for name in programs.SHIM_NAMES]
    ours = _leading_to(bundles, links)
    return [*ours, *filter(os.path.exists, [own.RUNTIMES_DIRECTORY])]


def _calls(record: str, bundles: Bundles) -> bool:
    """Directly, or by a link to the shim, wherever that is."""
    shims = filter(programs.has_shim_name, filter(os.path.isabs, record.split("\n")))
    return any(map(bundles.is_called_by, [record, *map(os.path.realpath, shims)]))


def _why_still_needed(bundles: Bundles) -> str:
    if _links_in_use(bundles) or any(_calls(one, bundles) for one in usage.container_records()):
        return f"running containers still need {bundles.directory} in order to stop"
    if waiting := install_record.InstallRecord(install_record.SYSTEM_DIRECTORY).parts:
        return f"{' and '.join(waiting)} may call {bundles.directory} until restarted"
    return ""


def _remove_at_boot(paths: Sequence[str]) -> None:
    lines = [f'R! "{path}"\n' for path in (*paths, REMOVAL_AT_BOOT)]
    files.make_directories(os.path.dirname(REMOVAL_AT_BOOT))
    files.write_atomic(REMOVAL_AT_BOOT, "".join(lines).encode(), durable=True)


def _run(bundle: Path, *arguments: str) -> None:
    # In a session of its own, a signal for the pod's process group does not reach it.
    command = [str(bundle / "bin/gpuhook"), *arguments]
    environment = {**os.environ, tarball.SETTLED_VARIABLE: "1"}
    if subprocess.run(
        command, stdin=subprocess.DEVNULL, env=environment, start_new_session=True, check=False
    ).returncode:
        raise NodeError(f"`gpuhook {arguments[0]}` failed", "mend what it names above")


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """SIGTERM takes effect after the block: an engine must not be left half restarted."""
    received: list[int] = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
    if received:
        signal.raise_signal(signal.SIGTERM)
