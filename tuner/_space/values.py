"""Setting values: how they are written as text, and how people's spellings are read."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tuner._core.errors import InputError, unknown

# None leaves the setting alone. That is not the same as writing out its default, which can change behaviour.
Value = str | int | float | bool | None
Settings = dict[str, Value]


@dataclass(frozen=True)
class Parser:
    read: Callable[[Value], Value]
    # The values that it takes, for the manual.
    takes: str

    def __call__(self, value: Value) -> Value:
        return self.read(value)

    def __str__(self) -> str:
        return self.takes


def render(value: Value) -> str:
    if value is None:
        return "default"
    return str(value).lower() if isinstance(value, bool) else str(value)


def describe(settings: Mapping[str, Value]) -> str:
    return " ".join(f"{name}={render(value)}" for name, value in settings.items())


def as_number(value: Value) -> float | None:
    return float(render(value)) if re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", render(value)) else None


def one_of(*choices: str, **aliases: str) -> Parser:
    spellings = {choice.lower(): choice for choice in choices} | aliases

    def parse(value: Value) -> Value:
        text = render(value).strip().lower().replace("-", "_")
        if text not in spellings:
            raise unknown("value", value, choices)
        return spellings[text]

    return Parser(parse, ", ".join(f"`{choice}`" for choice in choices))


def count(least: int, *words: str) -> Parser:
    def parse(value: Value) -> Value:
        text = render(value).strip().lower().removesuffix(".0")
        if text in words:
            return text
        if not re.fullmatch("[0-9]{1,12}", text) or int(text) < least:
            raise InputError(
                f"{value!r} is not a whole number of at least {least}{''.join(f', or {w}' for w in words)}."
            )
        return int(text)

    return Parser(parse, ", or ".join([f"a count from {least}", *(f"`{word}`" for word in words)]))


_yes_or_no = one_of("true", "false", yes="true", on="true", no="false", off="false", **{"1": "true", "0": "false"})
switch = Parser(lambda value: _yes_or_no(value) == "true", _yes_or_no.takes)


def changes(settings: Settings, baseline: Settings) -> str:
    changed = {name: settings.get(name) for name in settings | baseline if settings.get(name) != baseline.get(name)}
    return describe(changed) or "the baseline"
