"""Finds where a sweep stops improving, rather than its luckiest point."""

import math
import statistics
from collections.abc import Sequence

# Points within this of the best belong to the plateau even if there is no noise.
_LEVEL = 0.02
# Fewer points say more about the curve's shape than about its noise.
_FEWEST_FOR_ROUGHNESS = 8


def plateau(costs: Sequence[float], error: float = 0.0) -> tuple[int, int]:
    """The first and last index of the stretch around the best that is as good within the noise.

    `error` is the standard error of one point. A long sweep also shows its noise in its own roughness.
    """
    logs = [math.log(cost) for cost in costs]
    level = min(logs)
    best = logs.index(level)
    if len(logs) >= _FEWEST_FOR_ROUGHNESS:
        triples = list(zip(logs, logs[1:], logs[2:], strict=False))
        error = max(error, statistics.median(abs(a - 2 * b + c) for a, b, c in triples) / (0.6745 * math.sqrt(6)))
        level = min(statistics.median(triple) for triple in triples)
    bar = level + max(_LEVEL, 3 * error)
    first = last = best
    while first > 0 and logs[first - 1] <= bar:
        first -= 1
    while last + 1 < len(logs) and logs[last + 1] <= bar:
        last += 1
    return first, last
