"""Options and value types that several commands share."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click

from tuner._core.errors import unknown

F = TypeVar("F", bound=Callable[..., Any])
DEFAULT_STORAGE = "sqlite:///studies/tune.db"


class Quantity(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, name: str, units: dict[str, float], example: str) -> None:
        self.name, self._units, self._example = name, units, example

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = str(value).lower().replace(" ", "")
        parts = re.findall(r"([0-9]*\.?[0-9]+)([a-z]*)", text)
        if "".join(map("".join, parts)) == text and all(unit in self._units for _, unit in parts):
            total = sum(float(amount) * self._units[unit] for amount, unit in parts)
            if total > 0:
                return total
        raise click.BadParameter(f"{value!r} is not a {self.name} such as {self._example}.", ctx, param)


class OneOf(click.Choice):  # type: ignore[type-arg]
    def __init__(self, choices: Iterable[str]) -> None:
        super().__init__(list(choices), case_sensitive=False)

    def get_invalid_choice_message(self, value: Any, ctx: click.Context | None) -> str:
        return str(unknown("value", value, self.choices))


_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}
_BYTES = {
    f"{prefix}{suffix}": 1024.0**power for power, prefix in enumerate("kmgt", 1) for suffix in ("", "b", "i", "ib")
}
DURATION = Quantity("duration", _SECONDS | {"": 1}, "30s, 20m or 1h30m")
LATENCY = Quantity("latency", _SECONDS, "50ms or 1.5s")
SIZE = Quantity("size", _BYTES, "512M or 8G")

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
    default=DEFAULT_STORAGE,
    envvar="TUNE_STORAGE",
    help=f"Default: $TUNE_STORAGE, or {DEFAULT_STORAGE}.",
)
stored_study = click.option("--study", metavar="NAME", help="Default: the latest study.")
python = click.option("--python", metavar="PATH", help="The interpreter that runs the trials.")
wait = click.option("--wait", is_flag=True, help="If another study holds these CPUs, wait for it.")

_WORK = (
    click.option("--target", type=OneOf(["train", "infer"]), help="Tune training or inference."),
    click.option(
        "--workload",
        metavar="NAME",
        help="A torchvision classifier (default: resnet50), mlp, bert, dien, tensor-ops, hf:NAME or FILE.py:FUNCTION.",
    ),
    click.option(
        "--data", type=click.Path(exists=True, file_okay=False), help="An image folder or CIFAR-10, for a vision model."
    ),
    click.option("--steps", is_flag=True, help="Time the steps inside COMMAND, an unmodified PyTorch script."),
    click.option("--metric", metavar="REGEX", help="The objective is group 1 of the last match in COMMAND's output."),
    click.option("--maximize", is_flag=True, help="A higher metric is better."),
    click.option("--decimal-mark", type=OneOf(["point", "comma"]), help="How to read a metric such as 1,234."),
    click.option(
        "--objective", type=OneOf(["throughput", "p50", "p99"]), default="throughput", help="Default: throughput."
    ),
    click.option("--tolerance", type=click.FloatRange(min=0), help="Allowed error against fp32. Default: 0.05."),
    click.option("--data-parallel", is_flag=True, help="Several instances of COMMAND share the work as ranks."),
    click.option("--one-at-a-time", is_flag=True, help="Never keep two copies alive at once (ports, checkpoints)."),
    click.option("--space", type=click.Path(path_type=Path), metavar="FILE", help="A space file to use instead."),
    assignments,
    python,
    click.option("--trial-timeout", type=DURATION, help="Limit for one launch."),
    wait,
    as_json,
)


def work(function: F) -> F:
    """What to measure."""
    for option in reversed(_WORK):
        function = option(function)
    return function
