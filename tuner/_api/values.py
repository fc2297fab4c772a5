"""The values that options take. The command line imports this to parse, so it imports nothing heavy."""

import re
from dataclasses import dataclass

from tuner._core.errors import InputError

DEFAULT_STORAGE = "sqlite:///studies/tune.db"
TARGETS = ("train", "infer", "generate")
DECIMAL_MARKS = ("point", "comma")
COUNT_BY = ("optimizer", "backward", "call", "forward", "run")
SAMPLERS = ("tune", "tpe", "gp", "random")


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
