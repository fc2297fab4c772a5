"""A first run of some settings may fill a cache. Where there is reason to think so, a second one is what counts."""

from collections.abc import Callable
from dataclasses import replace

from tuner._measure.interface import Measurement, Request, Sample
from tuner._space.plan import LaunchPlan
from tuner._space.space import key_of

RunAlone = Callable[[LaunchPlan, Request, Sample | None], Measurement]
# A run that takes this many times as long as the next one, or as the reference, may have been cold.
_SLOWER = 1.2


class FirstRuns:
    def __init__(self, run_alone: RunAlone) -> None:
        self._run_alone = run_alone
        # For each plan that has run: how many times as long its first run took, if that was seen to be slow.
        self._factors: dict[str, float | None] = {}
        self._values: set[tuple[str, str]] = set()
        self._repeated = 0

    def run_warm(self, plan: LaunchPlan, request: Callable[[], Request], reference: Sample | None) -> Measurement:
        """`request` gives the time that is left at each start."""
        key, values = repr(plan), key_of(plan.settings)
        expects_cold = key not in self._factors and 2 * sum(map(bool, self._factors.values())) >= self._repeated
        # A run that is cut off would leave its cache unfilled.
        measurement = self._run_alone(plan, request(), None if expects_cold else reference)
        first = measurement.sample
        assert first is not None
        if key not in self._factors:
            self._factors[key] = None
            # One run must not condemn a value that no other run has had.
            is_doubtful = reference and first.cost > _SLOWER * reference.cost and not values <= self._values
            self._values |= values
            if expects_cold or is_doubtful:
                self._repeated += 1
                again = self._run_alone(plan, request(), reference)
                assert again.sample is not None
                if first.cost > _SLOWER * again.sample.cost:
                    self._factors[key] = first.cost / again.sample.cost
                # If the second run stalled, the first was not cold.
                measurement = again if again.sample.cost < _SLOWER * first.cost else measurement
        assert measurement.sample is not None
        return replace(measurement, sample=replace(measurement.sample, first_run=self._factors[key]))
