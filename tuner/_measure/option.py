"""How an option is declared, once, for the command line, its help and the Python API."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from tuner._core.errors import InputError


@dataclass(frozen=True)
class Quantity:
    """A positive amount with units, read into seconds or bytes."""

    name: str
    units: dict[str, float]
    example: str

    def parse(self, value: object) -> float:
        text = str(value).lower().replace(" ", "")
        parts = re.findall(r"([0-9]*\.?[0-9]+)([a-z]*)", text)
        # Among several numbers, one without a unit could mean anything.
        has_units = all(unit in self.units and (unit or len(parts) == 1) for _, unit in parts)
        if "".join(map("".join, parts)) == text and has_units:
            total = sum(float(amount) * self.units[unit] for amount, unit in parts)
            if total > 0:
                return total
        raise InputError(f"{value!r} is not a {self.name} such as {self.example}.")


_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}
_BYTES = {
    f"{prefix}{suffix}": 1024.0**power for power, prefix in enumerate("kmgt", 1) for suffix in ("", "b", "i", "ib")
}
DURATION = Quantity("duration", _SECONDS | {"": 1}, "30s, 20m or 1h30m")
LATENCY = Quantity("latency", _SECONDS, "50ms or 1.5s")
SIZE = Quantity("size", _BYTES, "512M or 8G")


@dataclass(frozen=True)
class Option:
    help: str
    metavar: str | None = None
    default: Any = None
    choices: tuple[str, ...] = ()
    quantity: Quantity | None = None
    least: int | None = None
    is_folder: bool = False
    # Where that is not the field's name.
    flag: str | None = None
    variable: str | None = None


def option(help: str, metavar: str | None = None, **more: Any) -> Any:
    """A field of a model of options. Its value stays out of the model's `repr`, since it may be a secret."""
    declared = Option(help, metavar, **more)
    return field(default=declared.default, repr=False, metadata={"option": declared})


@dataclass(frozen=True)
class Options:
    """A model with a `title` is a group in --help. `elsewhere` says why other work refuses its options."""

    title: ClassVar[str] = ""
    elsewhere: ClassVar[str] = ""

    def __init_subclass__(cls, title: str = "", elsewhere: str = "") -> None:
        cls.title, cls.elsewhere = title, elsewhere

    @classmethod
    def groups(cls) -> list[type["Options"]]:
        return [each for each in cls.__mro__ if issubclass(each, Options) and each.title]

    @classmethod
    def declared(cls) -> Iterator[tuple[str, Any, Option]]:
        """Each option's name, type and declaration."""
        return ((each.name, each.type, each.metadata["option"]) for each in fields(cls) if each.metadata)

    def refuse(self, names: tuple[str, ...], reason: str) -> None:
        for name in names:
            if getattr(self, name):
                raise InputError(f"--{name.replace('_', '-')} {reason}.")

    def refuse_all_but(self, taken: tuple[type["Options"], ...]) -> None:
        for group in self.groups():
            if group.elsewhere and group not in taken:
                self.refuse(tuple(name for name, _, _ in group.declared()), group.elsewhere)
