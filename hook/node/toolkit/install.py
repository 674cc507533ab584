"""Taking the toolkit's place on the node. Each step leaves the node able to start pods."""

from pathlib import Path

from hook import config, log
from hook.cdi import management
from hook.cdi.refresh import refresh
from hook.engines.base import Engine
from hook.engines.change import Change
from hook.engines.view import View
from hook.errors import GpuhookError, describe
from hook.node import chart_config, setup
from hook.node.bundles import Bundles
from hook.node.toolkit import devices, engine, settings
from hook.node.toolkit.variables import Wishes
from hook.node.toolkit_layout import Layout


def install(wishes: Wishes, bundle: Path) -> list[Change]:
    layout = Layout(wishes.root)
    bundles = Bundles(layout.home)
    found = engine.find(wishes) if wishes.engine else None
    hook = engine.hook_path(found, wishes) if found and wishes.by_hook else ""
    text = _settings(wishes, layout, found)
    changes = []
    with setup.undisturbed():
        # The settings come first, so that no start is served without its hardening.
        chart_config.apply(text, chart_config.TOOLKIT)
        setup.make_current(bundles, bundle)
        layout.lay_out(text)
        in_force = config.load()
        # Before the handlers, with which the operator's pods start.
        _prepare_driver(wishes, in_force)
        if hook:
            layout.add_hook(hook)
        elif found:
            changes = engine.add_handlers(found, wishes, in_force)
        if found:
            layout.remove_hooks(found.hook_directories(View()), keep=hook)
    setup.prune(bundles)
    return changes


def _settings(wishes: Wishes, layout: Layout, found: Engine | None) -> str:
    process = found.process() if found else None
    roster = found.in_force(process) if found and process else None
    is_in_use = bool(found and found.shims_in_use())
    return settings.text(wishes, settings.runtimes(roster, layout.wrapped_runtimes(), is_in_use))


def _prepare_driver(wishes: Wishes, in_force: config.Config) -> None:
    """A driver in trouble is no reason to leave the engine without its handlers."""
    if not wishes.has_spec:
        management.withdraw(wishes.spec_directory, wishes.spec_kind)
    try:
        for note in (*in_force.warnings, *refresh(in_force).notes):
            log.report(note)
        devices.keep(wishes, in_force)
    except (GpuhookError, OSError) as error:
        log.report(f"warning: {describe(error)}")
