"""Notices when a reference that many trials share has had a noisy stretch of its own."""

import math
import statistics
from collections import deque
from collections.abc import Sequence

from tuner._measure.interface import Measurement, Purpose, Request
from tuner._measure.pairing.stopping_rule import LEADING

# Its usual cost is the median of its latest stretches.
_FEWEST, _MOST = 2, 7
# A stretch that is within this of the usual is not doubted.
_UNUSUAL = math.log(1.1)


class SharedCosts:
    def __init__(self) -> None:
        self._costs: deque[float] = deque(maxlen=_MOST)

    def mislead(self, requests: Sequence[Request], outcomes: Sequence[object]) -> bool:
        """Whether the group has all lost, or has taken the lead, only beside an unusual stretch of the reference.

        When the whole machine changes its speed, the trials change theirs too, and the best of them stays level.
        """
        measured = [
            (outcome.sample.cost / request.cutoff, outcome.reference.cost)
            for request, outcome in zip(requests, outcomes, strict=True)
            if request.purpose is Purpose.TRIAL and request.cutoff
            if isinstance(outcome, Measurement) and outcome.sample and outcome.reference
        ]
        if not measured:
            return False
        best, beside = min(measured, key=lambda costs: costs[0] / costs[1])
        usual = statistics.median(self._costs) if len(self._costs) >= _FEWEST else beside
        self._costs.append(beside)
        if abs(math.log(beside / usual)) < _UNUSUAL:
            return False
        return usual > best > beside or usual < best * LEADING < beside
