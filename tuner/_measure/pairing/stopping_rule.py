"""When a measurement has had enough rounds."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

_LEAST_ROUNDS, _MOST_ROUNDS, _GOOD_ERROR = 8, 20, 0.015
_LEAST_SLOW_ROUNDS, _ENOUGH_SECONDS = 4, 5.0
# A few rounds can agree by chance, so their error is taken to be at least this, divided by their number.
_ROUND_ERROR = 0.06


def standard_error(log_ratios: Sequence[float]) -> float:
    return statistics.stdev(log_ratios) / math.sqrt(len(log_ratios))


@dataclass
class Rounds:
    log_ratios: list[float] = field(default_factory=list)
    seconds: float = 0.0
    # Whether every round was cut into slices. One such round tells as much as several of whole steps.
    finely_sliced: bool = True

    def __len__(self) -> int:
        return len(self.log_ratios)

    @property
    def _error(self) -> float:
        return standard_error(self.log_ratios) if len(self) > 1 else 0.0

    def clearly_above(self, cutoff: float) -> bool:
        margin = 2 * max(self._error, _ROUND_ERROR / len(self))
        return (len(self) > 1 or self.finely_sliced) and statistics.fmean(self.log_ratios) - margin > math.log(cutoff)

    @property
    def are_balanced(self) -> bool:
        """Whole turns come in mirrored pairs, so that a trend cancels."""
        return len(self) > 1 and (self.finely_sliced or len(self) % 2 == 0)

    @property
    def are_enough(self) -> bool:
        agree = self._error < _GOOD_ERROR
        if self.seconds > _ENOUGH_SECONDS:
            return len(self) >= _LEAST_SLOW_ROUNDS or (agree and self.finely_sliced)
        return len(self) >= _MOST_ROUNDS or (agree and len(self) >= _LEAST_ROUNDS)
