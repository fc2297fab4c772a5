"""A stand-in for the baseline, beside which the search ranks the trials of an unedited program.

Under glibc's malloc, one process of a program faults its memory in anew at every step and the next never does. So
their speeds differ, and a program's reference starts afresh for each group of trials. Under tcmalloc they agree.
"""

import math
from dataclasses import dataclass, replace

from tuner._core.statistics import SURPRISE
from tuner._measure.interface import Measurement, Request
from tuner._space.plan import LaunchPlan
from tuner._space.space import Space
from tuner._study.experiment import Experiment

# The median of this many comparisons with the baseline sets the scale of the search's figures.
_LAUNCHES = 3
# A search with fewer trials to go has too few groups to make up for those.
_FEWEST_TRIALS = 8


@dataclass(frozen=True)
class SteadyReference:
    plan: LaunchPlan
    # Its cost, as a multiple of the baseline's.
    ratio: float

    def asked_of(self, request: Request) -> Request:
        return replace(request, reference=self.plan, cutoff=request.cutoff and request.cutoff / self.ratio)

    def against_baseline(self, measurement: Measurement) -> Measurement:
        beside = measurement.reference
        return replace(measurement, reference=beside and replace(beside, cost=beside.cost / self.ratio))


def steady_reference(experiment: Experiment, space: Space, trials_to_go: float) -> SteadyReference | None:
    """None where the baseline itself is the better reference."""
    is_program = space.context.hooked and not space.context.serves
    axis = space.axes.get("allocator")
    can_differ = axis and "tcmalloc" in axis.values and space.baseline.get("allocator") == "system"
    if not (is_program and can_differ and trials_to_go >= _FEWEST_TRIALS):
        return None
    if (settings := space.vary(space.baseline, "allocator", "tcmalloc")) is None:
        return None
    experiment.observer.step("timing tcmalloc, whose steadier runs the trials are ranked beside")
    plan, log_ratios = space.plan(settings), []
    for _ in range(_LAUNCHES):
        log_ratios.append(experiment.measure(experiment.request(plan, space.baseline_plan)).log_ratio)
        if log_ratios[-1] > SURPRISE:
            return None
    return SteadyReference(plan, math.exp(sorted(log_ratios)[_LAUNCHES // 2]))
