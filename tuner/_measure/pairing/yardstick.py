"""Lets a trial that is far ahead of the baseline take its place as the reference of the later trials.

Its steps are shorter and steadier, and it is the one that they must beat. Its own error cancels among them.
"""

import math
from dataclasses import dataclass, replace

from tuner._measure.interface import Measurement, Request, Sample
from tuner._space.plan import LaunchPlan

# Noise does not put a trial this far ahead of its reference.
_FAR_AHEAD = math.log(1.5)


def is_far_ahead(measurement: Measurement) -> bool:
    return not measurement.pruned and measurement.log_ratio < -_FAR_AHEAD


@dataclass(frozen=True)
class Yardstick:
    plan: LaunchPlan
    # Its cost in its own trial, and the baseline at that time.
    cost: float
    baseline: Sample

    def in_place_of_the_baseline(self, request: Request) -> Request:
        gain = self.baseline.cost / self.cost
        cutoff, expected = (ratio and ratio * gain for ratio in (request.cutoff, request.expected))
        return replace(request, reference=self.plan, baseline=request.reference, cutoff=cutoff, expected=expected)

    def beside_the_baseline(self, measurement: Measurement) -> Measurement:
        """The baseline is taken to have slowed down as much as this has since its own trial."""
        assert measurement.reference is not None
        slowdown, baseline = measurement.reference.cost / self.cost, self.baseline
        throughput = baseline.throughput and baseline.throughput / slowdown
        return replace(measurement, reference=replace(baseline, cost=baseline.cost * slowdown, throughput=throughput))
