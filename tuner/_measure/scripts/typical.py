"""How far a trial must run to be typical of a job that spends much of its time between its steps or after them."""

import math
from collections.abc import Iterator

from tuner._worker.protocol import Tally

# The first steps stand for a job unless it spends this share of its work, and so many seconds, on other things.
_MUCH_ELSE = 0.25
_LEAST_SECONDS = 2.0
# A stretch is typical if its share of those other things is this near to the job's.
_NEAR = 0.15


def typical_steps(tally: Tally, began_at: float, ended_at: float | None) -> float | None:
    """None if a few warm steps will do, and infinite if only the whole job will. `began_at` is its first call."""
    stretches = list(_stretches(tally, began_at))
    _, seconds, other = stretches[-1]
    if ended_at:
        seconds, other = ended_at - began_at, other + ended_at - tally.last_at
    if other < max(_LEAST_SECONDS, _MUCH_ELSE * seconds):
        return None
    for steps, own_seconds, own_other in stretches:
        if own_seconds >= _LEAST_SECONDS and abs(own_other / own_seconds - other / seconds) < _NEAR:
            return steps
    return math.inf


def _stretches(tally: Tally, began_at: float) -> Iterator[tuple[int, float, float]]:
    """Up to each interlude, past it, and up to the last step: the steps, the seconds, and those outside the steps."""
    stepping = tally.last_at - tally.first_at - sum(seconds for _, _, seconds in tally.interludes)
    other = max(0.0, tally.first_at - began_at - stepping / max(1, tally.steps - 1))
    for steps, at, seconds in tally.interludes:
        yield steps, at - began_at, other
        other += seconds
        yield steps + 1, at + seconds - began_at, other
    yield tally.steps, tally.last_at - began_at, other
