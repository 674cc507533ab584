"""`--help` for a group of commands: arranged by task, with each summary in full."""

from collections.abc import Mapping, Sequence

import click


class Group(click.Group):
    # By heading. A command that is under none comes last.
    tasks: Mapping[str, Sequence[str]] = {}

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        names = self.list_commands(ctx)
        listed = {name for names_of_task in self.tasks.values() for name in names_of_task}
        others = [name for name in names if name not in listed]
        for heading, of_task in {**self.tasks, "Commands": others}.items():
            commands = [(name, self.get_command(ctx, name)) for name in of_task]
            rows = [
                (name, command.get_short_help_str(limit=1000))
                for name, command in commands
                if command and not command.hidden
            ]
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)
