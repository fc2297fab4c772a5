"""Reads the bodies of `--requests`: JSON Lines."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from tuner._core.errors import InputError
from tuner._space.text import lines_of

# The bodies are held in memory, and a study seldom sends more than the first few thousand.
_MOST_BYTES = 64 << 20


@dataclass(frozen=True)
class Body:
    # None is a GET.
    content: bytes | None = None
    line: int = 0


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def read_bodies(path: str | None) -> list[Body]:
    if path is None:
        return [Body()]
    lines = lines_of(Path(path), _MOST_BYTES)
    for number, line in lines.items():
        try:
            json.loads(line, parse_constant=_refuse_constant, parse_int=str)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
            raise InputError(f"{path}: line {number} is not JSON ({cause}): {line[:80]!r}\n{_advice(lines)}") from None
    return [Body(line.encode(), number) for number, line in lines.items()]


def _advice(lines: dict[int, str]) -> str:
    with contextlib.suppress(ValueError, RecursionError):
        json.loads("\n".join(lines.values()))
        return "The file is one JSON value over several lines. Put each request's body on a line of its own."
    return "Each line must be the whole body of one request."
