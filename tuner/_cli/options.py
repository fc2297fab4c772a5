"""Options and value types that several commands share."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click

from tuner._api import values
from tuner._api.process_state import logged_to_stderr
from tuner._core.errors import InputError, unknown
from tuner._core.objectives import STEP_OBJECTIVES

F = TypeVar("F", bound=Callable[..., Any])


class Amount(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, quantity: values.Quantity) -> None:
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


DURATION = Amount(values.DURATION)
LATENCY = Amount(values.LATENCY)
SIZE = Amount(values.SIZE)

as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
sysroot = click.option(
    "--sysroot",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A recorded /sys and /proc to use instead.",
)
assignments = click.option(
    "--set", "assignments", multiple=True, metavar="NAME=VALUE[,VALUE]", help="Fix or narrow one setting."
)
storage = click.option(
    "--storage",
    metavar="URL",
    default=values.DEFAULT_STORAGE,
    envvar="TUNE_STORAGE",
    help=f"Default: $TUNE_STORAGE, or {values.DEFAULT_STORAGE}.",
)
stored_study = click.option("--study", metavar="NAME", help="Default: the latest study.")
python = click.option("--python", metavar="PATH", help="The interpreter that runs the trials.")
header = click.option(
    "--header", multiple=True, metavar="'NAME: VALUE'", help="Sent with each request. Its value is never stored."
)
in_place = click.option("--in-place", is_flag=True, help="Let your code write to the real files.")
allow_network = click.option(
    "--allow-network", is_flag=True, help="Let your code reach databases, queues, trackers and downloads."
)
wait = click.option("--wait", is_flag=True, help="If another study holds these CPUs, wait for it.")
verbose = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=_log_verbosely,
    help="Show what was left out, each launch, and what it was seen to run with.",
)

_WORK = (
    click.option("--target", type=OneOf(values.TARGETS), help="Tune training, inference or text generation."),
    click.option(
        "--workload",
        metavar="NAME",
        help="A torchvision classifier (default: resnet50), mlp, bert, dien, tensor-ops, hf:NAME or FILE.py:FUNCTION.",
    ),
    click.option(
        "--data",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        help="An image folder or CIFAR-10, for a vision model.",
    ),
    click.option("--steps", is_flag=True, help="COMMAND is an unedited PyTorch program: tune its models too."),
    click.option("--count-by", type=OneOf(values.COUNT_BY), help="What one step of it is. Default: found by watching."),
    click.option("--samples-per-step", metavar="N", help="A number, or a {name} of COMMAND. Default: the batch."),
    click.option("--serve", metavar="URL", help="COMMAND is a server, and requests go here. {port} is a free port."),
    click.option(
        "--requests",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="JSON Lines of bodies to POST. Default: GET.",
    ),
    header,
    click.option(
        "--prompts", type=click.Path(path_type=Path), metavar="FILE", help="For generation: one prompt on each line."
    ),
    click.option("--prompt-tokens", type=click.IntRange(min=1), metavar="N", help="Of made-up prompts. Default: 32."),
    click.option("--new-tokens", type=click.IntRange(min=1), metavar="N", help="To generate for each. Default: 32."),
    in_place,
    allow_network,
    click.option("--metric", metavar="REGEX", help="The objective is group 1 of the last match in COMMAND's output."),
    click.option("--maximize", is_flag=True, help="A higher metric is better."),
    click.option("--decimal-mark", type=OneOf(values.DECIMAL_MARKS), help="How to read a metric such as 1,234."),
    click.option("--objective", type=OneOf(STEP_OBJECTIVES), default="throughput", help="Default: throughput."),
    click.option("--tolerance", type=click.FloatRange(min=0), help="Allowed error against fp32. Default: 0.05."),
    click.option("--data-parallel", is_flag=True, help="Several instances of COMMAND share the work as ranks."),
    click.option("--one-at-a-time", is_flag=True, help="Never keep two copies alive at once (ports, databases)."),
    click.option("--space", type=click.Path(path_type=Path), metavar="FILE", help="A space file to use instead."),
    assignments,
    python,
    click.option("--trial-timeout", type=DURATION, help="Limit for one launch."),
    wait,
    verbose,
    as_json,
)


def work(function: F) -> F:
    """What to measure."""
    for option in reversed(_WORK):
        function = option(function)
    return function
