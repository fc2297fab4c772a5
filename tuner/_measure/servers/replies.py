"""Lays a server's replies and the baseline's before the judge, field by field."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tuner._measure.servers.client import COMPARED, Reply
from tuner._runtime.base import judge
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.base.tolerance import Tolerance
from tuner._space.plan import LaunchPlan

# The values of one reply by their path, such as "scores[]".
_Fields = dict[str, list[Any]]
# Two runs of the same code differ only in the order of their sums.
_SAME = 1e-4
# One reply may be this far off in any case, since servers round what they print.
_ROUNDED = 0.01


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


def _error(got: list[Any] | None, want: list[Any] | None) -> float:
    """Text, labels and counts are equal or infinitely far apart."""
    if got == want:
        return 0.0
    if got is None or want is None or not _are_fractions([*got, *want]):
        return math.inf
    return judge.whole_error(np.array(got, float), np.array(want, float))


def _are_fractions(values: list[Any]) -> bool:
    types = set(map(type, values))
    return float in types and types <= {float, int}


class ExpectedReplies:
    def __init__(self) -> None:
        self._expected: dict[int, _Fields] = {}
        # Fields in which the baseline differs from itself, such as ids and times.
        self.varying: set[str] = set()
        # Whether the baseline itself computes in 16 bits.
        self.are_rough = False
        # The plan whose next launch still teaches which fields vary between processes.
        self.teacher: LaunchPlan | None = None

    def learn_if_taught_by(self, plan: LaunchPlan, replies: Iterable[Reply]) -> None:
        if plan == self.teacher:
            self.learn(replies)
            self.teacher = None

    def learn(self, replies: Iterable[Reply]) -> None:
        for body, got in _distinct(replies):
            want = self._expected.setdefault(body, got)
            for path in got.keys() | want.keys():
                if _error(got.get(path), want.get(path)) > _SAME:
                    self.varying.add(path)

    def error_of(self, replies: Iterable[Reply], tolerance: Tolerance) -> float | None:
        """The worst field's relative error. None if no field can be compared. Raises `WrongAnswer`."""
        pairs: dict[str, list[tuple[Any, Any]]] = {}
        for body, got in _distinct(replies):
            want = self._expected.get(body, got)
            for path in sorted((got.keys() | want.keys()) - self.varying):
                if _error(got.get(path), want.get(path)) == math.inf:
                    shown = [repr(fields.get(path, "nothing"))[:60] for fields in (got, want)]
                    raise WrongAnswer(f"a reply had {shown[0]} in {path}, where the baseline's had {shown[1]}")
                pairs.setdefault(path, []).append((got[path], want[path]))
        return max((_field_error(path, own, tolerance) for path, own in pairs.items()), default=None)


def _field_error(path: str, pairs: list[tuple[Any, Any]], tolerance: Tolerance) -> float:
    """Each reply is a row, if all are as long."""
    if all(got == want for got, want in pairs):
        return 0.0
    what = f"in its replies, {path}"
    rows = [[np.array(own, float) for own in pair] for pair in pairs if _are_fractions([*pair[0], *pair[1]])]
    join = np.stack if len({len(want) for _, want in rows}) == 1 else np.concatenate
    got, want = (join(each) for each in zip(*rows, strict=True))
    error = judge.require_within(judge.error(got, want, tolerance), tolerance, what)
    # One wrong reply must not hide among many right ones. It counts against the size of them all.
    rounded = Tolerance(max(tolerance.limit, _ROUNDED), is_lossy=True)
    ends = np.cumsum([len(each) for each, _ in rows])
    for end, (ours, _) in zip(ends, rows, strict=True):
        one_changed = want.ravel().copy()
        one_changed[end - len(ours) : end] = ours
        judge.require_within(judge.whole_error(one_changed, want.ravel()) * math.sqrt(len(rows)), rounded, what)
    if want.ndim == 2:
        judge.require_to_follow(got, want, what)
    return error


def _distinct(replies: Iterable[Reply]) -> Iterator[tuple[int, _Fields]]:
    pairs = dict.fromkeys((each.body, each.content) for each in replies if each.is_good and each.body < COMPARED)
    return ((body, _fields(content)) for body, content in pairs)
