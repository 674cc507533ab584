"""NVIDIA's flags and verbs that gpuhook takes and ignores, or refuses by name."""

from collections.abc import Callable

import click

from hook.errors import InputError

Command = Callable[..., None]


def refusal(what: str, instead: str) -> InputError:
    return InputError(f"{what} is not supported by gpuhook", instead)


def refused(*flags: str, instead: str) -> Callable[[Command], Command]:
    def refuse(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> None:
        if values:
            raise refusal(flags[0], instead)

    name = flags[0].strip("-").replace("-", "_").replace(".", "_")
    return click.option(
        *flags, name, multiple=True, hidden=True, expose_value=False, callback=refuse
    )


def ignored(*flags: str) -> Callable[[Command], Command]:
    return click.option(*flags, multiple=True, expose_value=False, help="Ignored.")


def refused_verb(group: click.Group, name: str, instead: str) -> None:
    @group.command(name, hidden=True, context_settings={"ignore_unknown_options": True})
    @click.argument("args", nargs=-1, expose_value=False)
    def refuse() -> None:
        raise refusal(f"{group.name} {name}", instead)
