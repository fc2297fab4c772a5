"""When a measurement has had enough rounds."""

import math
import statistics
from dataclasses import dataclass, field

from tuner._core.statistics import standard_error
from tuner._measure.interface import Request

# Short enough that the machine's speed is the same for both sides, and long enough to hide the switch.
TURN_SECONDS = 0.1
# Long enough for a CPU quota or a falling clock rate to show.
UNSLICED_SECONDS = 1.5
# A standard error that is half of the smallest gain worth reporting.
_GOOD_ERROR = 0.015
# Fewer rounds could agree by chance, and more would cost more than a fresh process.
_LEAST_ROUNDS = 8
_MOST_ROUNDS = 20
# After this many seconds of steps, the rounds are long enough that fewer will do.
_ENOUGH_SECONDS = 5.0
_LEAST_SLOW_ROUNDS = 4
# After this many, two will.
_LONG_SECONDS = 6.0
# Rounds that were cut into slices, and agree, are enough sooner.
_LEAST_SLICED_ROUNDS = 3
_ENOUGH_SLICED_SECONDS = 2.5
# A few rounds can agree by chance, so their error is taken to be at least this, divided by their number.
_ROUND_ERROR = 0.06
# A process is slower in its first steps, until its heap has grown. A claim rests on so many steps, or long turns.
_CLAIMED_STEPS, _CLAIMED_ROUNDS = 16, 6
# A trial that is this far within its cutoff is 3% ahead of the best ones.
LEADING = 1.09


@dataclass(frozen=True)
class Round:
    """What one turn of a trial, and one of its reference, have shown."""

    log_ratio: float = -math.inf
    seconds: float = 0.0
    # How many have been timed so far.
    steps: int = 0
    # Whether the turns were cut into short slices. One such round tells as much as several of whole steps.
    is_fine: bool = False
    # Set by work that sums its turns up by itself. Until the last round, `log_ratio` is then the lowest that it may be.
    is_last: bool | None = None


@dataclass
class Rounds:
    """The rounds of one measurement, each with one turn of each side."""

    log_ratios: list[float] = field(default_factory=list)
    seconds: float = 0.0
    finely_sliced: bool = True
    steps: int = 0
    are_over: bool = False
    is_pruned: bool = False

    def add(self, new: Round, request: Request) -> None:
        """Decides whether the measurement is over, and whether that is since it cannot win."""
        cutoff = request.cutoff
        if new.is_last is not None:
            self.is_pruned = bool(cutoff and not new.is_last and new.log_ratio > math.log(cutoff))
            self.are_over = self.is_pruned or new.is_last
            return
        self.log_ratios.append(new.log_ratio)
        self.seconds, self.steps = self.seconds + new.seconds, new.steps
        self.finely_sliced &= new.is_fine
        self.is_pruned = bool(cutoff and self.clearly_above(cutoff))
        self.are_over = self.is_pruned or (new.steps >= request.least_steps and self.are_enough(request))

    def __len__(self) -> int:
        return len(self.log_ratios)

    @property
    def _error(self) -> float:
        return standard_error(self.log_ratios) if len(self) > 1 else 0.0

    def clearly_above(self, cutoff: float) -> bool:
        return (len(self) > 1 or self.finely_sliced) and self._is_above(cutoff, errors=2)

    def are_enough(self, request: Request) -> bool:
        # Whole turns come in mirrored pairs, so that a trend cancels.
        are_balanced = len(self) > 1 and (self.finely_sliced or len(self) % 2 == 0)
        if request.whole:
            return are_balanced and (self.steps >= _CLAIMED_STEPS or len(self) >= _CLAIMED_ROUNDS)
        return are_balanced and (self._are_precise or self._cannot_lead(request.cutoff))

    def _cannot_lead(self, cutoff: float | None) -> bool:
        """Most trials are about as good as the best ones, and more rounds would only rank them by chance."""
        least = 2 if self.finely_sliced else _LEAST_SLOW_ROUNDS
        return cutoff is not None and len(self) >= least and self._is_above(cutoff / LEADING, errors=1)

    def _is_above(self, ratio: float, errors: int) -> bool:
        margin = errors * max(self._error, _ROUND_ERROR / len(self))
        return statistics.fmean(self.log_ratios) - margin > math.log(ratio)

    @property
    def _are_precise(self) -> bool:
        agree = self._error < _GOOD_ERROR
        if agree and self.finely_sliced and len(self) >= _LEAST_SLICED_ROUNDS and self.seconds > _ENOUGH_SLICED_SECONDS:
            return True
        if self.seconds > _ENOUGH_SECONDS:
            is_long = self.seconds > _LONG_SECONDS
            return len(self) >= _LEAST_SLOW_ROUNDS or is_long or (agree and self.finely_sliced)
        return len(self) >= _MOST_ROUNDS or (agree and len(self) >= _LEAST_ROUNDS)
