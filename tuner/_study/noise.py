"""How far repeated measurements of the same settings lie apart."""

import math
import statistics
from collections.abc import Sequence

from tuner._core.statistics import SURPRISE, disagree, usual

# Typical of fresh processes on a shared machine. It counts as one observation.
_PRIOR = 0.03
# A few repeats can agree by chance.
_FLOOR = 0.01
# This many repeats of its own say more about a kind of comparison than those of another kind do.
_OWN_REPEATS = 3


class Noise:
    def __init__(self, nulls: Sequence[float] = (), at_first: "Noise | None" = None) -> None:
        """`nulls` are measurements whose true value is zero, such as the baseline's beside itself.

        `at_first` is the noise of other comparisons, which stands in until there are enough repeats of these.
        """
        self._at_first = at_first
        self._series: list[list[float]] = []
        self._nulls = [_PRIOR, *(value for value in nulls if abs(value) < SURPRISE)]

    def series(self) -> list[float]:
        """A list for the repeated log ratios of one comparison."""
        self._series.append([])
        return self._series[-1]

    @property
    def deviation(self) -> float:
        repeated = [usual(values) for values in self._series if len(values) > 1 and not disagree(values)]
        squares = sum(statistics.variance(values) * (len(values) - 1) for values in repeated)
        repeats = sum(len(values) - 1 for values in repeated)
        if self._at_first and repeats < _OWN_REPEATS:
            return self._at_first.deviation
        return max(_FLOOR, math.sqrt((squares + sum(value**2 for value in self._nulls)) / (len(self._nulls) + repeats)))
