"""Decides whether answers are the original's, for the audit, the gates, scripts and servers.

It takes float64 arrays of NumPy or of torch, and uses only what the two have in common: the controller has no torch,
and a worker may have no NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tuner._runtime.base.tolerance import Tolerance

Array = Any

# With fewer rows, a column of small numbers cannot be told from a number that is near zero by chance.
FEWEST_ROWS = 8
# Masks are written as -inf, as the dtype's lowest number, or as -1e4 or -1e9. They would drown the other entries.
_MASK = -1e4
# A lower precision turns float32's lowest number into -inf.
_LOWEST = -1e30
# In fp32, a column counts as at least this share of its output's size, since sums in another order differ that much.
_LEAST_EXACT_COLUMN = 1e-2
_LEAST_LOSSY_COLUMN = 1e-7
# Among this few columns, none stays near zero by chance once the rows differ by this share of their size.
_FEW_COLUMNS = 64
_ALIKE = 0.25
# Answers that differ by less than this between inputs do not differ beyond rounding.
_ROUNDING = 1e-5
# A constant misses all of how the original's answers differ between inputs, and rounding alone far less.
_MOST_MISSED = 0.5
# However noisy the training, the whole update keeps its size within this factor, and each weight's within the next.
_WHOLE_RATIO = 1.5
_EACH_RATIO = 4


class WrongAnswer(Exception):
    """The changed model ran, and its answer was not the original's. The message says how."""


def require_within(error: float, tolerance: Tolerance, what: str) -> float:
    """Returns the error, or raises `WrongAnswer`. `what` names the answers, as in "its outputs"."""
    if error <= tolerance.limit:
        return error
    if error == math.inf:
        raise WrongAnswer(f"{what} differed from the original's in shape, type or missing values")
    raise WrongAnswer(f"{what} moved {error:.2%} from the original's, past the tolerance of {tolerance.limit:.2%}")


def require_to_follow(got: Array, want: Array, what: str) -> None:
    """Raises `WrongAnswer` unless the answers change with the inputs as the original's do. Each row is one input's.

    A classifier with random weights gives nearly the same output for any input, so a constant would be close enough.
    """
    kept = ~masked(want).any(0)
    got, want = got[:, kept], want[:, kept]
    change = want - want.mean(0)
    if _norm(change) > _ROUNDING * _norm(want):
        missed = _norm(got - got.mean(0) - change) / _norm(change)
        if not missed <= _MOST_MISSED:
            raise WrongAnswer(f"{what} did not follow the input as in the original")


def require_same_sizes(got: Sequence[float], want: Sequence[float], matter: Sequence[bool], what: str) -> None:
    """Raises `WrongAnswer` unless the gradients or updates, given as one size for each weight, keep their size."""
    if size := math.hypot(*want):
        if not 1 / _WHOLE_RATIO < (ratio := math.hypot(*got) / size) < _WHOLE_RATIO:
            raise WrongAnswer(f"{what} were {ratio:.2g} times the size of the original's")
        if any(matters and not ours > theirs / _EACH_RATIO for ours, theirs, matters in zip(got, want, matter)):
            raise WrongAnswer(f"{what} had all but vanished for one of its weights")


def error(got: Array, want: Array, tolerance: Tolerance, *, fewest_rows: float = FEWEST_ROWS) -> float:
    """The relative L2 distance of one output or, if that is larger, of one of its columns.

    A column is a place along the last dimension, or along the second, where images and detectors keep their channels.
    """
    whole = whole_error(got, want)
    if whole in (0, math.inf) or want.ndim < 2:
        return whole
    far = masked(want)
    got, want = _zeroed(got, far), _zeroed(want, far)
    errors = [whole]
    for axis in {1, want.ndim - 1}:
        tables = [each.swapaxes(axis, -1).reshape(-1, want.shape[axis]) for each in (got, want)]
        if len(tables[0]) >= fewest_rows:
            errors.append(_column_error(tables[0], tables[1], tolerance))
    return max(errors)


def whole_error(got: Array, want: Array) -> float:
    """The relative L2 distance. NaN and infinity must be where the original has them, and masks must stay masks."""
    if tuple(got.shape) != tuple(want.shape):
        return math.inf
    got, want = got.reshape(-1), want.reshape(-1)
    far = masked(want)
    if not far.any():
        return _relative(got, want)
    is_missing = want != want
    if ((got != got) != is_missing).any() or ((got == math.inf) != (want == math.inf)).any():
        return math.inf
    is_mask = want <= _MASK
    ours, theirs = got[is_mask].clip(_LOWEST, None), want[is_mask].clip(_LOWEST, None)
    apart = float(abs(ours / theirs - 1).max()) if len(theirs) else 0.0
    return max(apart, _relative(got[~far], want[~far]))


def label_error(got: Array, want: Array) -> float:
    """Labels, indices and truth values have no distance, so the share that differs counts."""
    if tuple(got.shape) != tuple(want.shape):
        return math.inf
    return int((got != want).sum()) / max(1, math.prod(want.shape))


def masked(values: Array) -> Array:
    return ~((values > _MASK) & (values < math.inf))


def _column_error(got: Array, want: Array, tolerance: Tolerance) -> float:
    size = _mean_square(want) ** 0.5
    scales = _mean_square(want, by_column=True) ** 0.5
    least = size * (_LEAST_LOSSY_COLUMN if tolerance.is_lossy else _LEAST_EXACT_COLUMN)
    if tolerance.is_lossy and len(want) >= FEWEST_ROWS:
        scales = _among_peers(scales, want, size)
    errors = _mean_square(got - want, by_column=True) ** 0.5
    return float((errors / scales.clip(max(least, 1e-30), None)).max())


def _among_peers(scales: Array, want: Array, size: float) -> Array:
    """Where rows are much alike, some columns lie near zero in all of them by chance, as some of 1,000 logits do.

    Such a column varies as much as the others, and is held to their size. One in other units varies less.
    """
    centre = want.mean(0)
    spread = _mean_square(want - centre) ** 0.5
    if spread <= _ROUNDING * size:
        return scales.clip(size, None)
    if want.shape[1] <= _FEW_COLUMNS and spread > _ALIKE * size:
        return scales
    shares = _mean_square(want - centre, by_column=True) ** 0.5 / spread
    peers = (2 * _mean_square(centre) ** 0.5 * shares).clip(None, size)
    return scales + (peers - scales).clip(0, None)


def _mean_square(values: Array, *, by_column: bool = False) -> Any:
    return (values * values).mean(0) if by_column else float((values * values).mean())


def _zeroed(values: Array, where: Array) -> Array:
    if where.any():
        values = values + 0
        values[where] = 0
    return values


def _norm(values: Array) -> float:
    return math.sqrt(float((values * values).sum()))


def _relative(got: Array, want: Array) -> float:
    distance = _norm(got - want) / (_norm(want) or 1e-30)
    return math.inf if math.isnan(distance) else distance
