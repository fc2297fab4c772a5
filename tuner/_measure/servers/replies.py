"""Holds a server's replies against the baseline's, field by field."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tuner._measure.servers.client import COMPARED, Reply

# The values of one reply by their path, such as "scores[]".
_Fields = dict[str, list[Any]]
# Two runs of the same code differ only in the order of their sums.
_SAME = 1e-4
# One reply may be this far off in any case, since servers round what they print.
_ROUNDED = 0.01
# A constant is off by all of how the baseline's replies differ from each other.
_MOST_OF_SPREAD = 0.5


class WrongReply(Exception):
    pass


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, f"{path or 'the body'}[]")
    else:
        yield path or "the body", value


def _fields(content: bytes) -> _Fields:
    fields: _Fields = {}
    try:
        for path, value in _leaves(json.loads(content), ""):
            fields.setdefault(path, []).append(value)
    except (ValueError, RecursionError):
        return {"the body": [content]}
    return fields


def _distance(got: list[Any] | None, want: list[Any] | None) -> float:
    """Between fractions it is their L2 distance. Text, labels and counts are equal or infinitely far apart."""
    if got == want:
        return 0.0
    if got is None or want is None or len(got) != len(want) or not _are_fractions([*got, *want]):
        return math.inf
    apart = [a - b for a, b in zip(got, want, strict=True) if a != b and not (math.isnan(a) and math.isnan(b))]
    return math.hypot(*apart) if all(map(math.isfinite, apart)) else math.inf


def _are_fractions(values: list[Any]) -> bool:
    types = set(map(type, values))
    return float in types and types <= {float, int}


def _size(values: list[Any] | None) -> float:
    return math.hypot(*filter(math.isfinite, values)) if values and _are_fractions(values) else 0.0


class ExpectedReplies:
    def __init__(self) -> None:
        self._expected: dict[int, _Fields] = {}
        # Fields in which the baseline differs from itself, such as ids and times.
        self.varying: set[str] = set()

    def learn(self, replies: Iterable[Reply]) -> None:
        for body, got in _distinct(replies):
            want = self._expected.setdefault(body, got)
            for path in got.keys() | want.keys():
                if _distance(got.get(path), want.get(path)) > _SAME * _size(want.get(path)):
                    self.varying.add(path)

    def error_of(self, replies: Iterable[Reply], tolerance: float) -> float | None:
        """The worst field's relative error. None if no field can be compared. Raises `WrongReply`."""
        distances: dict[str, list[float]] = {}
        for body, got in _distinct(replies):
            want = self._expected.get(body, got)
            for path in sorted((got.keys() | want.keys()) - self.varying):
                distance = _distance(got.get(path), want.get(path))
                if distance == math.inf:
                    shown = [repr(fields.get(path, "nothing"))[:60] for fields in (got, want)]
                    raise WrongReply(f"a reply had {shown[0]} in {path}, where the baseline's had {shown[1]}")
                distances.setdefault(path, []).append(distance)
        return max((self._field_error(path, own, tolerance) for path, own in distances.items()), default=None)

    def _field_error(self, path: str, distances: list[float], tolerance: float) -> float:
        if not any(distances):
            return 0.0
        rows = [fields[path] for fields in self._expected.values() if path in fields]
        typical = math.hypot(*map(_size, rows)) / math.sqrt(len(rows)) or 1e-30
        apart = math.hypot(*distances) / math.sqrt(len(distances))
        if apart / typical > tolerance or max(distances) / typical > max(tolerance, _ROUNDED):
            moved = f"moved {max(distances) / typical:.2%} from the baseline's"
            raise WrongReply(f"in its replies, {path} {moved}, past the tolerance of {tolerance:.2%}")
        if len(set(map(len, rows))) == 1 and all(map(_are_fractions, rows)):
            spread = math.sqrt(np.var(rows, axis=0).sum())
            if spread > _SAME * typical and apart > _MOST_OF_SPREAD * spread:
                raise WrongReply(f"in its replies, {path} does not follow the request as the baseline's does")
        return apart / typical


def _distinct(replies: Iterable[Reply]) -> Iterator[tuple[int, _Fields]]:
    pairs = dict.fromkeys((each.body, each.content) for each in replies if each.is_good and each.body < COMPARED)
    return ((body, _fields(content)) for body, content in pairs)
