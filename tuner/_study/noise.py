"""How far repeated measurements of the same settings lie apart."""

import math
import statistics

from tuner._core.statistics import disagree, usual

# Typical of fresh processes on a shared machine. It counts as one observation.
_PRIOR = 0.03
# A few repeats can agree by chance.
_FLOOR = 0.01


class Noise:
    def __init__(self) -> None:
        self._series: list[list[float]] = []

    def series(self) -> list[float]:
        """A list for the repeated log ratios of one comparison."""
        self._series.append([])
        return self._series[-1]

    @property
    def deviation(self) -> float:
        repeated = [usual(values) for values in self._series if len(values) > 1 and not disagree(values)]
        squares = sum(statistics.variance(values) * (len(values) - 1) for values in repeated)
        return max(_FLOOR, math.sqrt((_PRIOR**2 + squares) / (1 + sum(len(values) - 1 for values in repeated))))
