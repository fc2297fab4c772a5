"""Options and value types that several commands share."""

import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import click

from tuner._api.options import DEFAULT_STORAGE, StudyOptions
from tuner._api.process_state import logged_to_stderr
from tuner._core.errors import InputError, unknown
from tuner._measure.option import Option, Options, Quantity

F = TypeVar("F", bound=Callable[..., Any])


class Amount(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, quantity: Quantity) -> None:
        self.name, self._quantity = quantity.name, quantity

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return self._quantity.parse(value)
        except InputError as error:
            raise click.BadParameter(str(error), ctx, param) from None


def _log_verbosely(context: click.Context, option: click.Parameter, verbose: bool) -> None:
    if verbose:
        context.with_resource(logged_to_stderr())


class OneOf(click.Choice):  # type: ignore[type-arg]
    def __init__(self, choices: Iterable[str]) -> None:
        super().__init__(list(choices), case_sensitive=False)

    def get_invalid_choice_message(self, value: Any, ctx: click.Context | None) -> str:
        return str(unknown("value", value, self.choices))


def _type_of(kind: Any, declared: Option) -> Any:
    kinds = get_args(kind) or (kind,)
    if declared.choices:
        return OneOf(declared.choices)
    if declared.quantity:
        return Amount(declared.quantity)
    if Path in kinds:
        return click.Path(exists=declared.is_folder, file_okay=not declared.is_folder, path_type=Path)
    if declared.least is not None:
        return (click.IntRange if int in kinds else click.FloatRange)(min=declared.least)
    return int if int in kinds else None


def _as_click_option(name: str, kind: Any, declared: Option) -> Callable[[F], F]:
    flag = declared.flag or f"--{name.replace('_', '-')}"
    if kind is bool:
        return click.option(flag, name, is_flag=True, help=declared.help)
    return click.option(
        flag,
        name,
        type=_type_of(kind, declared),
        default=declared.default,
        multiple=get_origin(kind) is tuple,
        metavar=declared.metavar,
        envvar=declared.variable,
        help=declared.help,
    )


_DECLARED: dict[str, Any] = {each[0]: _as_click_option(*each) for each in StudyOptions.declared()}


def named(*names: str) -> Callable[[F], F]:
    """Adds those of a study's options to a command."""

    def decorate(function: F) -> F:
        for name in reversed(names):
            function = _DECLARED[name](function)
        return function

    return decorate


def of(model: type[Options]) -> Callable[[F], F]:
    return named(*(name for name, _, _ in model.declared()))


class GroupedCommand(click.Command):
    """Shows the options in the groups of their models."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {each.name: row for each in self.get_params(ctx) if (row := each.get_help_record(ctx))}
        groups = {
            group.title: [rows.pop(name) for name, _, _ in group.declared() if name in rows]
            for group in StudyOptions.groups()
        }
        for title, own in (groups | {"Other options": list(rows.values())}).items():
            if own:
                with formatter.section(title):
                    formatter.write_dl(own)


def storage_flag(given: str, shown: str) -> str:
    """What another command needs to find the same studies. `shown` is the URL without its password."""
    return "" if given == DEFAULT_STORAGE else f" --storage {shlex.quote(shown)}"


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
sysroot = click.option(
    "--sysroot",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A recorded /sys and /proc to use instead.",
)
stored_study = click.option("--study", metavar="NAME", help="Default: the latest study.")
verbose = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=_log_verbosely,
    help="Show what was left out, each launch, and what it was seen to run with.",
)
