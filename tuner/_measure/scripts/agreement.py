"""Holds what a trial's first steps computed against what its reference's did, from the same seed."""

import math
from collections.abc import Sequence

from tuner._worker.hook.protocol import Answers

# Two runs of the same code differ only in the order of their sums.
_SAME = 1e-4
# However noisy the model, the whole update keeps its size within this factor, and each weight's within the next.
_WHOLE_RATIO = 1.5
_EACH_RATIO = 4
# A weight that moves less than this share of the typical one moves by rounding alone.
_NEGLIGIBLE = 1e-2


def _distance(got: Sequence[float], want: Sequence[float]) -> float:
    """A NaN agrees with a NaN, and with nothing else."""
    pairs = [(a, b) for a, b in zip(got, want, strict=False) if a != b and not (math.isnan(a) and math.isnan(b))]
    size = math.hypot(*filter(math.isfinite, want[: len(got)]))
    distance = math.hypot(*(a - b for a, b in pairs)) / (size or 1e-30)
    return math.inf if math.isnan(distance) else distance


def have_same_input(got: Answers, want: Answers) -> bool:
    return len(got.first_input) == len(want.first_input) and _distance(got.first_input, want.first_input) <= _SAME


def error_of(got: Answers, want: Answers) -> float | None:
    """The relative error of the losses or, without any, of the worst output. None if nothing was recorded."""
    if want.losses:
        return _distance(got.losses, want.losses) if got.losses else math.inf
    pairs = zip(got.outputs, want.outputs, strict=False)
    return max((_distance(a, b) if len(a) == len(b) else math.inf for a, b in pairs), default=None)


def repeats(one: Answers, other: Answers) -> bool:
    error = error_of(one, other)
    return have_same_input(one, other) and error is not None and error <= _SAME


def disagreement(got: Answers, want: Answers, tolerance: float) -> str | None:
    error = error_of(got, want)
    if error is not None and not error <= tolerance:
        what = "losses" if want.losses else "outputs"
        return f"its first {what} moved {error:.2%} from the baseline's, past the tolerance of {tolerance:.2%}"
    for moment in want.moves.keys() & got.moves.keys():
        ours, theirs = got.moves[moment], want.moves[moment]
        if size := math.hypot(*theirs):
            if not 1 / _WHOLE_RATIO < (ratio := math.hypot(*ours) / size) < _WHOLE_RATIO:
                return f"after {moment} its weights had moved {ratio:.2g} times as far as the baseline's"
            typical = size / math.sqrt(len(theirs))
            if any(b > _NEGLIGIBLE * typical and not a > b / _EACH_RATIO for a, b in zip(ours, theirs, strict=False)):
                return f"after {moment} one of its weights had hardly moved, unlike the baseline's"
    return None
