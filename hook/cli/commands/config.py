import json

import click

from hook.cli import output
from hook.cli.running import settings
from hook.config.schema import KEYS
from hook.record import plain


@click.command("config")
@output.json_option
def command(as_json: bool) -> None:
    """Show each setting in force, and the file that it came from."""
    config = settings(read_only=True)
    rows = [
        (key, plain(getattr(config, name)), *config.origins.get(name, (None, None)))
        for key, name in ((key, entry.setting) for key, entry in KEYS.items())
        if name
    ]
    if as_json:
        listed = [dict(zip(("key", "value", "file", "line"), row, strict=True)) for row in rows]
        output.print_json(
            {"file": config.path or None, "settings": listed, "warnings": config.warnings}
        )
        return
    output.print_table(
        ("Key", "Value", "From"),
        [
            (key, json.dumps(value), f"{path}:{line}" if path else "default")
            for key, value, path, line in rows
        ],
    )
