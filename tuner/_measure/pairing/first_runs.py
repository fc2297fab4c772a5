"""The one rule for a first run that may have been cold or have stalled: where there is doubt, a second one decides."""

import math

from tuner._core.statistics import SURPRISE
from tuner._space.plan import LaunchPlan
from tuner._space.space import key_of

_MUCH_SLOWER = math.exp(SURPRISE)


class FirstRuns:
    def __init__(self) -> None:
        # For each plan that has run: how many times as long its first run took, if that was seen to be slow.
        self._factors: dict[str, float | None] = {}
        self._values: set[tuple[str, str]] = set()
        self._repeated = self._cold = 0

    @property
    def are_untested(self) -> bool:
        return not self._repeated

    @property
    def most_repeats(self) -> int:
        """Where first runs are cold as a rule, one cannot stand in for a second that stalled."""
        return 2 if 2 * self._cold >= self._repeated > 0 else 1

    def expects_cold(self, plan: LaunchPlan) -> bool:
        """Whether it has not run, and at least half of the first runs that were repeated had been slow."""
        return repr(plan) not in self._factors and self.most_repeats > 1

    def doubts(self, plan: LaunchPlan, slowdown: float) -> bool:
        """Notes a run that was so many times as slow as expected. One run must not condemn a value that is new."""
        values = key_of(plan.settings)
        is_doubtful = self.expects_cold(plan) or (slowdown > _MUCH_SLOWER and not values <= self._values)
        self._factors.setdefault(repr(plan), None)
        self._values |= values
        return is_doubtful

    def second_counts(self, plan: LaunchPlan, factor: float) -> bool:
        """Notes that the first run took so many times as long as the second. False if the second stalled."""
        self._repeated += 1
        if factor > _MUCH_SLOWER:
            self._cold += 1
            self._factors[repr(plan)] = factor
        return factor > 1 / _MUCH_SLOWER

    def factor(self, plan: LaunchPlan) -> float | None:
        return self._factors.get(repr(plan))
