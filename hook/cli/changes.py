"""What `install` and `uninstall` share: their flags, and telling what they did or would do."""

import difflib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence

import click

from hook.cli.options import stacked
from hook.cli.output import json_option, print_json
from hook.engines.base import Edit
from hook.engines.change import Change
from hook.engines.disk import Content, Link
from hook.engines.setup import ENGINES
from hook.engines.transaction import Restart
from hook.errors import printable

# By engine: how a container asks for a GPU before the change, and after.
Asks = Mapping[str, tuple[list[str], list[str]]]


def action(edit: Edit) -> str:
    if edit.after is None:
        return "remove"
    return "create" if edit.before is None else "edit"


def diff(edit: Edit) -> list[str]:
    old, new = ("/dev/null" if side is None else edit.path for side in (edit.before, edit.after))
    lines = difflib.unified_diff(_lines(edit.before), _lines(edit.after), old, new, lineterm="")
    return ["\t".join(map(printable, line.split("\t"))) for line in lines]


def as_data(change: Change, asks: Asks) -> dict[str, object]:
    ways = asks.get(change.engine.name, ())
    return {
        "name": change.engine.name,
        "state": _state(change),
        "files": [
            {"path": edit.path, "action": action(edit), "diff": "\n".join([*diff(edit), ""])}
            for edit in change.edits
        ],
        "notes": change.engine.notes,
        **dict(zip(("asks_before", "asks_after"), ways, strict=False)),
    }


def as_text(change: Change, asks: Asks) -> Iterator[str]:
    name = change.engine.name
    if change.state == "planned":
        for edit in change.edits:
            yield from diff(edit)
    else:
        past = {"create": "created", "edit": "edited", "remove": "removed"}
        for edit in change.edits:
            yield printable(f"{name}: {past[action(edit)]} {edit.path}")
    if _state(change) in ("reloaded", "restarted", "unchanged"):
        yield f"{name}: {_state(change)}"
    for when, ways in zip(("before", "after"), asks.get(name, ()), strict=False):
        told = f"asks for a GPU by: {'; '.join(ways)}" if ways else "cannot ask for a GPU"
        yield printable(f"{name}: {when}, a container {told}")
    for note in change.engine.notes:
        yield printable(f"{name}: note: {note}")


def _state(change: Change) -> str:
    return "unchanged" if change.state == "planned" and not change.edits else change.state


def _lines(content: Content) -> list[str]:
    if isinstance(content, Link):
        return [f"link to {content.target}"]
    data = content or b""
    text = data.decode(json.detect_encoding(data), "replace").replace("\r\n", "\n")
    return text.removesuffix("\n").split("\n") if text else []


def show(
    changes: Sequence[Change],
    as_json: bool,
    dry_run: bool,
    asks: Asks | None = None,
    **more: object,
) -> None:
    if as_json:
        print_json(
            {
                "dry_run": dry_run,
                "parts": [as_data(change, asks or {}) for change in changes],
                **more,
            }
        )
        return
    for change in changes:
        for line in as_text(change, asks or {}):
            click.echo(line)


shared_options = stacked(
    click.option("--dry-run", is_flag=True, help="Show the changes as a diff, and make none."),
    click.option("--no-restart", is_flag=True, help="Neither reload nor restart an engine."),
    click.option(
        "--force-restart", is_flag=True, help="Restart an engine even if containers stop."
    ),
    json_option,
)


def engine_option(default: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        "--engine",
        "names",
        multiple=True,
        type=click.Choice([*ENGINES]),
        help=f"An engine; may be repeated. Default: {default}.",
    )


def restart_policy(no_restart: bool, force_restart: bool) -> Restart:
    if no_restart and force_restart:
        raise click.UsageError("Give --no-restart or --force-restart, not both.")
    return "never" if no_restart else "force" if force_restart else "safe"
