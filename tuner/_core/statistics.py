"""Statistics of repeated measurements."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

# Logarithms of times that lie this far apart, about 35%, are not noise: one of the runs stalled or was cold.
SURPRISE = 0.3
# Where the noise itself is that large, a surprise lies this many median deviations out: five standard ones.
_DEVIATIONS = 7.4


def standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values))


def surprises(values: Sequence[float]) -> list[int]:
    """For each logarithm, 1 or -1 if it lies far above or below the rest, and 0 if it does not."""
    middle = statistics.median(values)
    reach = max(SURPRISE, _DEVIATIONS * statistics.median(abs(value - middle) for value in values))
    return [(value > middle + reach) - (value < middle - reach) for value in values]


def usual(values: Sequence[float]) -> list[float]:
    return [value for value, side in zip(values, surprises(values)) if not side]


def disagree(values: Sequence[float]) -> bool:
    """Whether there is no telling yet which of the values is the surprise."""
    ordered = sorted(values)
    majority = len(ordered) // 2
    return all(high - low > SURPRISE for low, high in zip(ordered, ordered[majority:]))
